"""What the history holds."""

import enum

import msgspec

from siftline_central.store.files import Files
from siftline_central.tuning.records import Choice
from siftline_common.metric import Metric
from siftline_common.protocol.messages import Offer
from siftline_common.protocol.reports import Duel


class Standing(enum.StrEnum):
    WAITING = "waiting"  # it passed the gate, and is not worth its bytes yet
    CANARY = "canary"
    ISSUED = "issued"
    REJECTED = "rejected"
    WITHDRAWN = "withdrawn"
    DROPPED = "dropped"  # something newer came before it was issued


class Flips(msgspec.Struct, frozen=True):
    """Whether training mirrored images, and on how many samples and classes that was judged."""

    used: bool
    judged_on: int = 0
    classes: int = 0


class Concept(msgspec.Struct, frozen=True):
    """The release that first learnt it, or 0, and the store's last position at that time."""

    release: int = 0
    known_at: int = 0


class Tuned(msgspec.Struct, frozen=True):
    """A recipe from the tuner. It holds for later retrains, while the settings stay as `over`.

    `most_loss` is of the metric, for the one release that deploys it without an operator's choice.
    """

    choice: Choice
    study: int
    over: str
    most_loss: float | None = None


class Evidence(msgspec.Struct, frozen=True):
    """Duels of the release that served against this one, its rival.

    `fresh` is on the audit samples that came under the former, and `older` on earlier ones and
    those that `init` held out. `by_site` divides the audit samples another way. `taught` is on
    training samples, and so shows only gross harm. `confusion` is of this release alone, on `older`
    and `fresh`: a true class, an answer, and how often that pair came.
    """

    older: Duel
    fresh: Duel
    by_site: dict[int, Duel]
    taught: Duel
    canary: Duel
    confusion: tuple[tuple[int, int, int], ...] = ()


class Point(msgspec.Struct, frozen=True, array_like=True):
    """Of a training. `loss` and `accuracy` are on the batches since the point before."""

    done: float  # from 0 to 1
    epochs: float
    seconds: float
    loss: float | None  # None if it has diverged
    accuracy: float


class Merged(msgspec.Struct, frozen=True):
    """What private `sites` gave a release.

    The store has next to no samples of `private_classes`, so its evidence shows what learning them
    costs, and never what it gains. There the release may give up `allowance` of its metric.
    `private_error` is its base's on those classes. It is `unfinished` while that keeps falling.
    """

    sites: tuple[int, ...] = ()
    private_classes: tuple[int, ...] = ()
    allowance: float = 0
    private_error: float = 0
    unfinished: bool = False
    ignored: dict[int, str] = {}  # by site, why its update was of no use


class Release(msgspec.Struct, kw_only=True):
    """`score` is on `scored_on` held-out and audit samples, weighted by their chances."""

    offer: Offer
    base: int | None
    classes: tuple[str, ...]
    metric: Metric
    fidelity: str
    flips: Flips
    concept: Concept
    training_samples: int
    outdated_samples: int  # left out after a change of concept
    labels_taken: int  # by the store, when it was trained
    train_seconds: float
    learn_seconds: float = 0  # the part of that in the training loop
    curve: tuple[Point, ...] = ()
    uplink_bytes: int = 0  # of the fleet, until its training began
    downlink_bytes: int = 0
    tuned: Tuned | None = None
    score: float | None
    scored_on: int
    evidence: Evidence
    merged: Merged | None = None
    blank: bool = False  # it has learnt nothing, and gives every class the same chance
    period: int = 0  # the last that had ended when it was trained
    trained_at: float = 0
    standing: Standing = Standing.WAITING
    reason: str = ""

    @property
    def number(self) -> int:
        return self.offer.number

    @property
    def allowance(self) -> float:
        return self.merged.allowance if self.merged else 0

    @property
    def size_bytes(self) -> int:
        """Its smallest package: usually the patch from the release before."""
        return min(package.size_bytes for package in self.offer.packages)


class Trained(msgspec.Struct, frozen=True, tag=True):
    """`weights` are the master copy. `moments` are FedAdam's, if it was used."""

    release: Release
    weights: bytes
    files: Files
    moments: bytes = b""


class JobRecord(msgspec.Struct, frozen=True):
    """`labels_taken` is the store's count when the job began."""

    began_at: float
    labels_taken: int
    failure: str = ""
    drifted: bool = False  # conditions had changed since the job before


class Canary(msgspec.Struct, frozen=True):
    site: int
    release: int


class Rollout(msgspec.Struct):
    """Which release serves, which served before, and which may be next."""

    current: int = 1
    since: float = 0  # when it began to serve
    seen: int = 0  # by the fleet, until then
    pinned: bool = False
    cycle: int = 0  # the last period before it began to serve, or a retrain began
    drifted: bool = False  # conditions have changed in this cycle
    outlived: bool = False  # or at any time while it has served
    proven: bool = False  # it has served a period about as well as a fresh release
    trail: list[int] = []  # those that served before it and were not withdrawn, the latest last
    library: list[int] = []  # those whose conditions may return, the latest last
    probation: Duel | None = None  # against the last of the trail, while that may roll it back
    withdrawn: int = 0  # the highest number that was
    candidate: int = 0  # one that waits, or is with the canary
    canary: Canary | None = None
    wary_for: int = 0  # releases, which are trained without the samples of suspect sites

    @property
    def rivals(self) -> list[int]:
        return [n for n in dict.fromkeys([*self.trail[-1:], *self.library]) if n != self.current]

    @property
    def directive(self) -> tuple[object, ...]:
        """All of this that sites are told."""
        return self.current, self.rivals, self.canary, self.withdrawn

    @property
    def needed(self) -> set[int]:
        return {self.current, self.candidate, *self.trail, *self.library}
