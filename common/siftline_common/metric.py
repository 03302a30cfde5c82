"""The project's metric: the one figure by which releases are compared."""

from typing import Annotated, Literal

import msgspec
import numpy as np

from siftline_common.config import about, suggest
from siftline_common.errors import InputError
from siftline_common.schema import Array

_DOMINANT = 0.9  # of all samples
_RARE = 0.2  # of an even share
_FEWEST = 3  # samples; fewer may be a mistyped label


class Metric(msgspec.Struct, frozen=True):
    """Classes are given by their positions in `classes`."""

    name: Annotated[
        Literal["auto", "accuracy", "balanced", "recall"],
        about(
            '"accuracy"; "balanced", the mean recall of the classes; or "recall" of one class. '
            '`init` turns "auto" into "balanced" for skewed data, and else into "accuracy".'
        ),
    ] = "auto"
    of: Annotated[str, about('For "recall": the class to find.')] = ""
    false_alarms: Annotated[
        float,
        about('For "recall": the share of other samples that may be taken for it.', gt=0, lt=1),
    ] = 0.01

    def __post_init__(self) -> None:
        if (self.name == "recall") != bool(self.of):
            raise InputError('name = "recall" and of = "CLASS" go together')

    @property
    def title(self) -> str:
        if self.name == "recall":
            return f"recall of “{self.of}” at {100 * self.false_alarms:g}% false alarms"
        return "balanced accuracy" if self.name == "balanced" else "accuracy"

    def resolved(self, counts: Array) -> "Metric":
        """With "auto" decided from how many samples each class has.

        >>> [Metric().resolved(np.array(counts)).name for counts in ([990, 10], [600, 400])]
        ['balanced', 'accuracy']
        """
        if self.name != "auto":
            return self
        rare = (counts >= _FEWEST) & (counts < _RARE * counts.mean())
        skewed = rare.any() or counts.max() >= _DOMINANT * counts.sum()
        return msgspec.structs.replace(self, name="balanced" if skewed else "accuracy")

    def check(self, classes: tuple[str, ...]) -> None:
        if self.of and self.of not in classes:
            raise InputError(f"metric.of: {self.of!r} is no class; {suggest(self.of, classes)}")

    def right(self, classes: tuple[str, ...], truth: Array, answers: Array) -> Array:
        """For one class's recall, confusing two other classes is no mistake."""
        if self.name != "recall":
            return np.asarray(truth == answers)
        target = classes.index(self.of)
        return np.asarray((truth == target) == (answers == target))

    def score(
        self, classes: tuple[str, ...], labelled: Array, wrong: Array, shares: Array | None = None
    ) -> float | None:
        """From counts by true class. None if they cannot tell.

        A few samples may lack a rare class; with the classes' usual `shares`, they still give an
        unbiased figure. Recall counts only as far as it would survive dropping alarms at random,
        until false ones are within their rate.

        >>> labelled, wrong = np.array([990, 10]), np.array([0, 10])  # always "ok"
        >>> names = "accuracy", "balanced"
        >>> [Metric(name).score(("ok", "bad"), labelled, wrong) for name in names]
        [0.99, 0.5]
        """
        if not (weights := self.weights(classes, labelled, shares)).any():
            return None
        return float(1 - weights @ wrong) * self._kept_alarms(classes, labelled, wrong)

    def weights(
        self, classes: tuple[str, ...], labelled: Array, shares: Array | None = None
    ) -> Array:
        """What one mistake on each class takes off the score, false alarms aside."""
        total = labelled.sum()
        expected = labelled if shares is None else shares * total
        counts = expected > 0
        if self.name == "recall":
            counts &= np.arange(len(labelled)) == classes.index(self.of)
        elif self.name != "balanced":
            return np.full(len(labelled), 1 / total if total else 0)
        return np.asarray(counts / np.where(counts, counts.sum() * expected, 1))

    def false_alarm_weights(self, classes: tuple[str, ...], labelled: Array, wrong: Array) -> Array:
        """The most that one more false alarm takes off the score."""
        if self.name != "recall":
            return np.zeros(len(labelled))
        others = np.arange(len(labelled)) != classes.index(self.of)
        kept = self._kept_alarms(classes, labelled, wrong)
        fewer = self._kept_alarms(classes, labelled, wrong + others / others.sum())
        return np.asarray(others * (kept - fewer))

    def _kept_alarms(self, classes: tuple[str, ...], labelled: Array, wrong: Array) -> float:
        if self.name != "recall":
            return 1.0
        target = classes.index(self.of)
        allowed = self.false_alarms * (labelled.sum() - labelled[target])
        raised = wrong.sum() - wrong[target]
        return float(allowed / raised) if raised > allowed else 1.0

    def measure(
        self, classes: tuple[str, ...], truth: Array, answers: Array, counts: Array | None = None
    ) -> float | None:
        """The score of these answers, each of which may stand for a count of samples."""
        return self.score(classes, *self.by_class(classes, truth, answers, counts))

    def by_class(
        self, classes: tuple[str, ...], truth: Array, answers: Array, counts: Array | None = None
    ) -> tuple[Array, Array]:
        """How many were labelled, and how many wrong."""
        counts = np.ones(len(truth)) if counts is None else counts
        wrong = counts * ~self.right(classes, truth, answers)
        return np.bincount(truth, counts, len(classes)), np.bincount(truth, wrong, len(classes))
