"""Training jobs: what the core asks for, and what it hears back."""

from collections.abc import Sequence

import msgspec

from siftline_central.config import ProjectSettings
from siftline_central.store.history import Trained
from siftline_common.learning.settings import TrainingSettings
from siftline_common.site_settings import UNLIMITED

_MOST_PATCHES = 4


class TrainJob(msgspec.Struct, frozen=True):
    """Make release `number` from the stored samples, starting from release `base`, if any.

    It also makes patches from the releases in `patch_from`. With `bytes_per_seen`, the fleet's
    uplink over its traffic, it chooses a fidelity.
    """

    number: int
    base: int | None
    patch_from: list[int]
    bytes_per_seen: float | None
    settings: TrainingSettings
    seed: int


def plan_job(
    settings: ProjectSettings, number: int, held: Sequence[int] = (), bytes_per_seen: float = 0
) -> TrainJob:
    """`held` are the releases to patch from, the latest first."""
    site = settings.site
    lossy = site.fidelity == "auto" and (site.budget, site.data_cap) != (UNLIMITED, UNLIMITED)
    return TrainJob(
        number,
        held[0] if held else None,
        list(held[:_MOST_PATCHES]),
        bytes_per_seen if lossy else None,
        settings.training,
        settings.retraining.seed,
    )


class JobFailed(msgspec.Struct, frozen=True, tag=True):
    reason: str


JobResult = Trained | JobFailed
