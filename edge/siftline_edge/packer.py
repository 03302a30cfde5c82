"""Packing the best of the spool into a parcel of a given size."""

from siftline_common.protocol.parcels import MAX_SAMPLES, Samples, encode_parcel
from siftline_common.release.runtime import Model
from siftline_common.samples.codec import MAX_BATCH_BYTES
from siftline_common.schema import sample_bytes
from siftline_edge.audit import Auditor
from siftline_edge.outbox import Outbox, Outgoing
from siftline_edge.spool import Spool
from siftline_edge.state import SiteState


class Packer:
    def __init__(self, state: SiteState, spool: Spool, auditor: Auditor, outbox: Outbox) -> None:
        self._state = state
        self._spool = spool
        self._auditor = auditor
        self._outbox = outbox
        self._bytes_each = 0.0

    @property
    def ready(self) -> int:
        """How many samples wait that the share allows."""
        return min(len(self._spool), int(self._state.share_credit + 1e-6))

    def bytes_each(self, model: Model) -> float:
        """What a sample took in the last parcel."""
        return self._bytes_each or sample_bytes(model.schema.layout)

    def pack(self, model: Model, room_bytes: float) -> Outgoing:
        """As many samples as fit `room_bytes`, and at least one."""
        layout = model.schema.layout
        most = min(self.ready, MAX_SAMPLES, MAX_BATCH_BYTES // sample_bytes(layout))
        count = max(1, min(most, int(room_bytes / self.bytes_each(model))))
        while True:
            audits = self._auditor.due(count)
            samples = audits + self._spool.best(count - len(audits))
            content = encode_parcel(Samples.pack(samples, layout, model.number))
            if len(content) <= room_bytes or count == 1:
                break
            count = max(1, int(count * room_bytes / len(content)))
        self._bytes_each = len(content) / count
        self._state.share_credit -= count
        names = self._spool.remove(samples)
        self._auditor.note_sent(len(audits), count)
        return self._outbox.add_samples(content, samples, names)
