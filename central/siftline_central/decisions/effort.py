"""A retrain for the labels that people have given.

A policy goes by measured mistakes, and is asked only while sites have traffic. But a person's time
is far dearer than a retrain, and each retrain makes the next guesses better. So enough labels from
the Labelling page or an import bring one, once the labelling pauses.
"""

import math

from siftline_central.config import ProjectSettings
from siftline_central.store.database import Store
from siftline_central.store.records import JobRecord

_SHARE = 0.1  # of the labels in the store
_PAUSE_S, _LONGEST_WAIT_S = 30.0, 600.0


class Effort:
    def __init__(self, store: Store, settings: ProjectSettings, *, deciding: bool) -> None:
        self._store = store
        free = deciding and settings.retraining.policy == "auto"
        self._most = settings.labelling.retrain_after if free else 0
        self._least = max(1, settings.retraining.min_new_labels)

    def due_in_s(self, last_job: JobRecord, wall: float) -> float:
        effort = self._store.edits.effort(last_job.labels_taken)
        if not self._most or effort.lessons < min(self._least, self._most):
            return math.inf
        if effort.lessons < min(self._most, _SHARE * self._store.samples.labelled_count()):
            return math.inf
        # A failed job leaves its labels unlearnt, and is tried again only after more have come.
        if last_job.failure and effort.last_at <= last_job.began_at:
            return math.inf
        first_at = max(effort.first_at, last_job.began_at)
        return min(_PAUSE_S - abs(wall - effort.last_at), _LONGEST_WAIT_S - abs(wall - first_at))

    def reason(self, last_job: JobRecord) -> str:
        lessons = self._store.edits.effort(last_job.labels_taken).lessons
        return f"people have given or changed {lessons:,} labels"
