"""From pieces of parcels to the store."""

import logging
from collections.abc import Callable

from siftline_central.store.categories import note_categories
from siftline_central.store.database import Store
from siftline_central.store.sites import Site
from siftline_common.errors import ProtocolError
from siftline_common.protocol.messages import MAX_PROBLEM_CHARACTERS, Ack, Piece, tag_of
from siftline_common.protocol.parcels import Labels, Samples, Update, decode_parcel
from siftline_common.protocol.reports import Report

log = logging.getLogger(__name__)
_TELLING_LABELS = 6
Listener = Callable[[Report | Update], None]


def take_piece(store: Store, site: Site, piece: Piece, wall: float, hear: Listener) -> Ack:
    """The caller sends the acknowledgement only after it has committed.

    It may `hear` a report or an update.
    """
    content = piece.data
    if len(piece.data) < piece.total:
        held = store.sites.held_bytes(site.number, piece.parcel)
        if piece.offset != held or held >= piece.total:
            return Ack(piece.parcel, held)
        store.sites.add_piece(site.number, piece)
        if held + len(piece.data) < piece.total:
            return Ack(piece.parcel, held + len(piece.data))
        content = store.sites.join_pieces(site.number, piece.parcel)
    try:
        if tag_of(content) != piece.parcel:
            raise ProtocolError("the parcel does not match its hash")
        _take_parcel(store, site, content, wall, hear)
    except ProtocolError as error:
        log.warning("refused a parcel from %r: %s", site.name, error)
        store.sites.forget_pieces(site.number, piece.parcel)  # or a repeat would seem stored
        site.refused += 1
        return Ack(piece.parcel, 0, str(error)[:MAX_PROBLEM_CHARACTERS])
    return Ack(piece.parcel, piece.total)


def _take_parcel(store: Store, site: Site, content: bytes, wall: float, hear: Listener) -> None:
    match decode_parcel(content):
        case Samples(release, batches, categories):
            samples = [
                sample for batch in batches for sample in batch.unpack(store.identity.layout)
            ]
            site.samples += store.samples.add(site.number, release, samples, wall)
            note_categories(store, categories)
        case Labels(labels):
            store.samples.take_late_labels(site.number, labels)
        case Update() as update:
            hear(update)
        case Report() as report if store.sites.add_report(site.number, report, wall):
            for tally in report.tallies:
                site.seen += tally.seen
                if site.private:  # its labels stay there, and are as much a reason to retrain
                    store.samples.count_labels(tally.labelled)
                if not tally.release:
                    continue
                if site.latest is None or (tally.seen and tally.release != site.latest.release):
                    site.latest = tally
                elif tally.release == site.latest.release:
                    site.latest += tally
            if site.latest and site.latest.labelled >= _TELLING_LABELS:
                site.lopsided = site.latest.lopsided
            hear(report)
