"""Training jobs: what the core asks for, and what it hears back."""

import msgspec

from siftline_central.config import ProjectSettings
from siftline_central.store.records import Trained
from siftline_central.store.sites import Span
from siftline_common.learning.settings import Recipe
from siftline_common.metric import Metric
from siftline_common.site_settings import UNLIMITED


class TrainJob(msgspec.Struct, frozen=True):
    """Make release `number` from the stored samples, starting from release `base`, if any.

    With `bytes_per_seen`, the fleet's uplink over its traffic, it also chooses a fidelity.
    """

    number: int
    base: int | None
    bytes_per_seen: float | None
    recipe: Recipe
    seed: int
    metric: Metric
    left_out: tuple[Span, ...] = ()
    lopsided: tuple[int, ...] = ()  # sites whose labels favour some answers
    sites: int = 0  # that have seen traffic
    site_weights: tuple[tuple[int, float], ...] = ()
    classes: tuple[str, ...] = ()  # for a first release: those that its model has already


def plan_job(
    settings: ProjectSettings,
    number: int,
    base: int | None = None,
    bytes_per_seen: float = 0,
) -> TrainJob:
    site = settings.site
    lossy = site.fidelity == "auto" and (site.budget, site.data_cap) != (UNLIMITED, UNLIMITED)
    return TrainJob(
        number,
        base,
        bytes_per_seen if lossy else None,
        settings.recipe,
        settings.retraining.seed,
        settings.metric,
    )


class JobFailed(msgspec.Struct, frozen=True, tag=True):
    """If `unfit`, training ended with a model that must not serve."""

    reason: str
    unfit: bool = False


JobResult = Trained | JobFailed
