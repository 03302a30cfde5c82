"""Answering the coordinator's calls: each gets one training, and one update in the outbox."""

import logging
import random

import msgspec

from siftline_common.protocol.messages import MAX_PARCEL_BYTES, Call
from siftline_common.protocol.parcels import Update, encode_parcel
from siftline_common.release.runtime import Model
from siftline_edge.outbox import Kind, Outbox
from siftline_edge.settings import AgentSettings
from siftline_edge.state import SiteState
from siftline_edge.uplink import Sender

log = logging.getLogger(__name__)
# An update may take what the budget earns in the time between calls, as far as that is known.
_SHORTEST_S, _LONGEST_S = 3600.0, 86_400.0
_LEAST_BYTES = 600


class LocalJob(msgspec.Struct, frozen=True):
    """Train the release with this `digest` for `call`, into an update of at most `size_bytes`."""

    call: Call
    digest: bytes
    size_bytes: int
    seed: int
    settings: AgentSettings


class LocalResult(msgspec.Struct, frozen=True):
    """An encoded `update` and what was `trained`, or else a `failure`, which stays at the site."""

    update: bytes = b""
    trained: str = ""
    failure: str = ""


class Duty:
    def __init__(
        self,
        state: SiteState,
        settings: AgentSettings,
        outbox: Outbox,
        sender: Sender,
        now: float,
        rng: random.Random,
    ) -> None:
        self._state = state
        self._settings = settings
        self._outbox = outbox
        self._sender = sender
        self._rng = rng
        self._began_at = now
        self._job: LocalJob | None = None  # the one that runs

    def poll(self, model: Model | None, now: float) -> list[LocalJob]:
        """A job to start, once the site serves its release and its last update has left."""
        state, desired = self._state, self._state.desired
        if not (state.private and model and desired and desired.call) or self._job:
            return []
        if (
            desired.call.number == state.answered_call
            or model.digest != desired.release.digest
            or self._outbox.parcels(Kind.UPDATES)
        ):
            return []
        spare = self._sender.spare_bytes(min(max(now - self._began_at, _SHORTEST_S), _LONGEST_S))
        size_bytes = int(min(max(spare, _LEAST_BYTES), MAX_PARCEL_BYTES))
        seed, self._began_at = self._rng.getrandbits(31), now
        self._job = LocalJob(desired.call, model.digest, size_bytes, seed, self._settings)
        return [self._job]

    def finish(self, result: LocalResult) -> None:
        job, self._job, state = self._job, None, self._state
        if job is None:
            return
        problem = result.failure and f"local training failed: {result.failure}"
        if problem:
            log.error(problem)
        state.note_problem("training", problem)
        state.answered_call, state.private_trained = job.call.number, result.trained
        state.counters.updates += bool(result.trained)
        excuse = Update(job.call.number, state.release or 0, "its training failed")
        self._outbox.add(Kind.UPDATES, result.update or encode_parcel(excuse), 1)
