"""Packing the best of the spool into a parcel of a given size."""

from itertools import compress

import numpy as np

from siftline_common.protocol.parcels import MAX_SAMPLES, Coded, Sample, Samples, encode_parcel
from siftline_common.release.runtime import Model
from siftline_common.samples.codec import decode, largest_batch, spoiled
from siftline_common.samples.open_categories import MOST_NAMES, names_in, open_places
from siftline_common.schema import Layout, from_bytes, sample_bytes
from siftline_common.site_settings import LOSSLESS
from siftline_edge.audit import Auditor
from siftline_edge.outbox import Outbox, Outgoing
from siftline_edge.spool import Spool
from siftline_edge.state import SiteState

_TRIAL_SAMPLES = 16
# A large parcel that turns out too large is slow to code again, and gains nothing by being full.
_LARGE_BYTES, _LARGE_FILL = 16_000, 0.9
_NAME_AGAIN_PARCELS = 64  # the coordinator forgets a name when its last sample is deleted


class Packer:
    def __init__(self, state: SiteState, spool: Spool, auditor: Auditor, outbox: Outbox) -> None:
        self._state = state
        self._spool = spool
        self._auditor = auditor
        self._outbox = outbox
        self._bytes_each: dict[str, float] = {}
        self._named: set[int] = set()  # open categories
        self._parcels = 0

    @property
    def ready(self) -> int:
        """How many samples wait that the share allows."""
        return min(len(self._spool), int(self._state.share_credit + 1e-6))

    def fidelity(self, model: Model, affordable_bytes: float) -> str:
        """Lossless while all that waits is affordable so, and else the coordinator's choice."""
        self._state.short_of_bytes = self.ready * self.bytes_each(model) > affordable_bytes
        if not (self._state.short_of_bytes and self._state.desired):
            return LOSSLESS
        chosen = self._state.desired.fidelity
        return chosen if largest_batch(model.schema.layout, chosen) else LOSSLESS

    def bytes_each(self, model: Model, fidelity: str = LOSSLESS) -> float:
        """What a sample took in the last parcel at this fidelity, or at first in a trial."""
        if fidelity not in self._bytes_each:
            layout = model.schema.layout
            count = min(_TRIAL_SAMPLES, largest_batch(layout, fidelity))
            samples = self._spool.best(count)
            if not samples:
                return sample_bytes(layout)
            self._bytes_each[fidelity] = Coded.pack(samples, layout, fidelity).size_bytes / len(
                samples
            )
        return self._bytes_each[fidelity]

    def pack(self, model: Model, room_bytes: float, fidelity: str) -> Outgoing:
        """As many samples as fit `room_bytes`, and at least one."""
        layout = model.schema.layout
        each = self.bytes_each(model, fidelity)
        audit_places = max(1, self.bytes_each(model) / each)  # audit samples are always lossless
        most = min(self.ready, MAX_SAMPLES, largest_batch(layout, fidelity))
        aim_bytes = min(room_bytes, max(_LARGE_BYTES, _LARGE_FILL * room_bytes))
        count = max(1, min(most, int(aim_bytes / each)))
        spare = not self._state.short_of_bytes
        while True:
            audits = self._auditor.due(count, audit_places)
            selected = self._spool.best(count - len(audits))
            batches, each = _coded(audits, selected, layout, fidelity, spare=spare)
            categories = self._unnamed(audits + selected, layout)
            content = encode_parcel(Samples(model.number, batches, categories))
            if len(content) <= room_bytes or count == 1:
                break
            count = max(1, int(count * aim_bytes / len(content)))
        if selected:
            self._bytes_each[fidelity] = each
        self._named.update(categories)
        self._parcels += 1
        if self._parcels % _NAME_AGAIN_PARCELS == 0:
            self._named.clear()
        self._state.share_credit -= count
        names = self._spool.remove(audits + selected)
        self._auditor.note_sent(len(audits), count, audit_places)
        audit_part = len(audits) * audit_places / (len(audits) * audit_places + len(selected))
        return self._outbox.add_samples(content, audits + selected, names, audit_part)

    def _unnamed(self, samples: list[Sample], layout: Layout) -> dict[int, str]:
        if not open_places(layout) or len(self._named) >= MOST_NAMES:
            return {}
        names = names_in(layout, from_bytes(layout, b"".join(sample.raw for sample in samples)))
        return {code: name for code, name in names.items() if code not in self._named}


def _coded(
    audits: list[Sample], selected: list[Sample], layout: Layout, fidelity: str, *, spare: bool
) -> tuple[list[Coded], float]:
    """A lossless batch, a lossy one or both, and what a selected sample takes in them."""
    coarse, exact = [], selected
    if selected and fidelity != LOSSLESS:
        selected = sorted(selected, key=lambda sample: sample.id)
        coarse, exact = [Coded.pack(selected, layout, fidelity)], []
    if coarse and layout.dtype is np.uint8:  # only pixels can be spoiled, and decoding is slow
        decoded, _ = decode(coarse[0].codec, coarse[0].data, layout, len(selected))
        ruined = spoiled(from_bytes(layout, b"".join(sample.raw for sample in selected)), decoded)
        exact = list(compress(selected, ruined))
        if exact:
            rest = list(compress(selected, ~ruined))
            coarse = [Coded.pack(rest, layout, fidelity)] if rest else []
    fine = [Coded.pack(audits + exact, layout, spare=spare)] if audits or exact else []
    size_bytes = sum(b.size_bytes for b in coarse) + sum(
        b.size_bytes * len(exact) / b.count for b in fine
    )
    return fine + coarse, size_bytes / max(1, len(selected))
