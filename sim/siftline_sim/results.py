"""What a run measured."""

from dataclasses import dataclass

import msgspec

from siftline_common.schema import Array, Layout


class Round(msgspec.Struct, frozen=True):
    """The fleet once the outcome of a retrain had reached every site. Round 0 is the first release.

    Counts run from the start. `accuracy` is on the test data, and `stream_accuracy` is over the
    stream so far (None before it starts). The scores are the same by the project's metric.
    """

    round: int
    release: int
    time_s: float
    accuracy: float | None
    stream_accuracy: float | None
    samples_sent: int
    uplink_bytes: int
    downlink_bytes: int
    train_seconds: float = 0
    score: float | None = None
    stream_score: float | None = None


class Decision(msgspec.Struct, frozen=True):
    """An entry of the coordinator's log. `oracle` is the best choice at that time, in hindsight."""

    time_s: float
    kind: str
    release: int
    reason: str
    oracle: str = ""


class Stretch(msgspec.Struct, frozen=True):
    """How sites answered one stretch of the stream, and how the first release would have."""

    end_s: float
    score: float
    initial_score: float


class SiteResult(msgspec.Struct, frozen=True):
    name: str
    release: int
    samples_seen: int
    samples_sent: int
    stream_accuracy: float | None
    uplink_bytes: int
    downlink_bytes: int


class Result(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of result.json; docs/simulator.md defines each key."""

    format: int = 1
    selector: str
    limit: str
    seed: int
    live: bool
    accuracy: float | None
    initial_accuracy: float | None
    stream_accuracy: float | None
    initial_stream_accuracy: float | None
    metric: str
    score: float | None
    initial_score: float | None
    stream_score: float | None
    initial_stream_score: float | None
    samples_seen: int
    samples_sent: int
    uplink_bytes: int
    downlink_bytes: int
    first_release_bytes: int
    everything_bytes: int
    releases: int
    retrains: int
    train_seconds: float
    release: int
    samples_by_class: dict[str, int]
    samples_by_fidelity: dict[str, int]
    uplink_by_kind: dict[str, int]
    downlink_by_kind: dict[str, int]
    rounds: list[Round]
    timeline: list[Stretch]
    sites: list[SiteResult]
    skipped: list[str]
    changes: list[tuple[float, str]] = []
    decisions: list[Decision] = []
    oracle_retrains_s: list[float] = []

    def count(self, kind: str) -> int:
        return sum(decision.kind == kind for decision in self.decisions)


@dataclass(frozen=True)
class Exhibit:
    """A sample that was sent, and what the release that chose it made of it."""

    sample: Array
    site: str
    release: int
    label: str | None  # as stored, so label noise shows
    true_label: str | None
    predicted: str
    confidence: float
    runner_up: str
    runner_up_confidence: float
    fidelity: str
    audit_rate: float | None  # the chance with which it was drawn, if it is an audit sample


@dataclass(frozen=True)
class Outcome:
    title: str
    result: Result
    model: bytes
    layout: Layout
    gallery: list[Exhibit]
