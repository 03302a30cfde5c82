"""Training jobs: what the core asks for, and what it hears back."""

import msgspec

from siftline_central.store.history import Trained
from siftline_common.learning.settings import TrainingSettings


class TrainJob(msgspec.Struct, frozen=True):
    """Make release `number` from the stored samples, starting from release `base`, if any."""

    number: int
    base: int | None
    settings: TrainingSettings
    seed: int


class JobFailed(msgspec.Struct, frozen=True, tag=True):
    reason: str


JobResult = Trained | JobFailed
