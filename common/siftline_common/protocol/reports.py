"""Reports: small summaries of all of a site's traffic, which merge by addition.

A class is its position, which is the same in every release of a project that has it.
"""

import itertools
from collections import Counter
from typing import Annotated

import numpy as np
from msgspec import Meta, field

from siftline_common.protocol.messages import Backlog, Count, Message
from siftline_common.samples.labels import UNKNOWN_CLASS, UNLABELLED
from siftline_common.schema import MAX_CLASSES, Array

CONFIDENCE_BINS = 10
OTHER = MAX_CLASSES  # as a true class, one that the model lacks; as an answer, any wrong one
BOTH_WRONG, ONLY_RIVAL, ONLY_SERVING, BOTH_RIGHT = range(4)
_PAIRS = OTHER + 1
_MOST_PAIRS = 2000
_MOST_TALLIES = 1000  # one for each release since the last report
_LARGEST = 2**40  # sums of these still fit SQLite's integers

Small = Annotated[int, Meta(ge=0, le=_LARGEST)]
Counts = Annotated[list[Small], Meta(max_length=MAX_CLASSES)]


class Tally(Message, frozen=True):
    """All of the traffic that one release answered.

    `inputs` holds the histograms of the release's views, one after another. `correct` is by class,
    and `mistakes` by true class × 1001 + answer.
    """

    release: Count
    predicted: Counts = field(default_factory=list)
    confidence: Annotated[list[Small], Meta(max_length=CONFIDENCE_BINS)] = field(
        default_factory=list
    )
    inputs: Counts = field(default_factory=list)
    correct: Counts = field(default_factory=list)
    mistakes: dict[Annotated[int, Meta(ge=0, lt=_PAIRS**2)], Small] = field(default_factory=dict)

    @classmethod
    def of_answers(cls, release: int, probabilities: Array, inputs: list[int]) -> "Tally":
        """
        >>> tally = Tally.of_answers(1, np.array([[0.75, 0.25], [0.0, 1.0], [0.05, 0.95]]), [])
        >>> tally.predicted, tally.confidence
        ([1, 2], [0, 0, 0, 0, 0, 0, 0, 1, 0, 2])
        """
        confidence = np.nan_to_num(probabilities.max(axis=1))
        bins = np.minimum(confidence * CONFIDENCE_BINS, CONFIDENCE_BINS - 1).astype(int)
        return cls(release, _counts(probabilities.argmax(axis=1)), _counts(bins), inputs)

    @classmethod
    def of_labels(cls, release: int, answers: Array, labels: Array) -> "Tally":
        """
        >>> tally = Tally.of_labels(1, np.array([0, 1, 1, 0, 0]), np.array([1, 1, 0, -1, -2]))
        >>> tally.correct, tally.mistakes
        ([0, 1], {1001: 1, 1: 1, 1001000: 1})
        """
        pairs = np.where(labels == UNKNOWN_CLASS, OTHER, labels) * _PAIRS + answers
        mistakes = Counter(pairs[(labels != answers) & (labels != UNLABELLED)].tolist())
        return cls(release, correct=_counts(labels[labels == answers]), mistakes=dict(mistakes))

    @property
    def seen(self) -> int:
        return sum(self.predicted)

    @property
    def wrong(self) -> int:
        return sum(self.mistakes.values())

    @property
    def labelled(self) -> int:
        return sum(self.correct) + self.wrong

    @property
    def lopsided(self) -> bool:
        """Whether labels clearly favour some answers, as when people check only what is flagged.

        >>> [Tally(1, [900, 100], correct=each).lopsided for each in ([0, 10], [85, 15])]
        [True, False]
        """
        _, answers, counts = self.confusion()
        checked = np.bincount(answers, counts, OTHER + 1)[: len(self.predicted)]
        shares = np.array(self.predicted) / max(1, self.seen)
        expected = shares * checked.sum()
        more, fewer = np.maximum(checked, expected), np.minimum(checked, expected)
        chance = 4 * np.sqrt(expected * (1 - shares))
        return bool(((more >= 5) & (more > 3 * fewer) & (more - fewer > chance)).any())

    def confusion(self) -> tuple[Array, Array, Array]:
        """True classes, answers, and how often each pair came."""
        classes = np.arange(len(self.correct))
        truth, answers = np.divmod(np.array(list(self.mistakes), np.int64), _PAIRS)
        counts = np.array([*self.correct, *self.mistakes.values()], float)
        return np.r_[classes, truth], np.r_[classes, answers], counts

    def __add__(self, other: "Tally") -> "Tally":
        def add(ours: list[int], theirs: list[int]) -> list[int]:
            pairs = itertools.zip_longest(ours, theirs, fillvalue=0)
            return [min(a + b, _LARGEST) for a, b in pairs]

        mistakes = dict(self.mistakes)
        for pair, count in other.mistakes.items():
            if pair not in mistakes and len(mistakes) >= _MOST_PAIRS:
                pair += OTHER - pair % _PAIRS
            mistakes[pair] = min(mistakes.get(pair, 0) + count, _LARGEST)
        return Tally(
            self.release,
            add(self.predicted, other.predicted),
            add(self.confidence, other.confidence),
            add(self.inputs, other.inputs),
            add(self.correct, other.correct),
            mistakes,
        )


class Duel(Message, frozen=True):
    """The serving `release` and a `rival`, on the same `seen` samples, drawn blindly.

    `outcomes` counts those with a label, by true class × 4 + which of the two were right.
    """

    release: Count
    rival: Count
    seen: Small = 0
    outcomes: dict[Annotated[int, Meta(ge=0, lt=4 * MAX_CLASSES)], Small] = field(
        default_factory=dict
    )

    @classmethod
    def of(cls, release: int, rival: int, truth: Array, serving: Array, rivals: Array) -> "Duel":
        """`serving` and `rivals` say which answers were right. A negative `truth` is left out.

        >>> Duel.of(2, 1, np.array([0, 1, -1]), np.array([1, 0, 0]), np.array([1, 1, 0])).table(2)
        array([[0, 0, 0, 1],
               [0, 1, 0, 0]])
        """
        outcomes = Counter((4 * truth + 2 * serving + rivals)[truth >= 0].tolist())
        return cls(release, rival, len(truth), dict(outcomes))

    @property
    def labelled(self) -> int:
        return sum(self.outcomes.values())

    @property
    def reversed(self) -> "Duel":
        """As if the rival had served."""
        swap = BOTH_WRONG, ONLY_SERVING, ONLY_RIVAL, BOTH_RIGHT
        outcomes = {key - key % 4 + swap[key % 4]: n for key, n in self.outcomes.items()}
        return Duel(self.rival, self.release, self.seen, outcomes)

    def table(self, classes: int) -> Array:
        """Classes × the four outcomes."""
        table = np.zeros(4 * MAX_CLASSES, np.int64)
        table[list(self.outcomes)] = list(self.outcomes.values())
        return table.reshape(-1, 4)[:classes]

    def __add__(self, other: "Duel") -> "Duel":
        sums = Counter(self.outcomes) + Counter(other.outcomes)
        outcomes = {key: min(count, _LARGEST) for key, count in sums.items()}
        return Duel(self.release, self.rival, min(self.seen + other.seen, _LARGEST), outcomes)


class Report(Message, frozen=True, omit_defaults=True, tag=2):
    id: Count
    tallies: Annotated[list[Tally], Meta(max_length=_MOST_TALLIES)]
    duels: Annotated[list[Duel], Meta(max_length=_MOST_TALLIES)] = field(default_factory=list)
    backlog: Backlog | None = None

    def shortened(self, release: int) -> "Report":
        """For a thin link. Of other releases it keeps the inputs, and a count under release 0."""
        ours = sum((each for each in self.tallies if each.release == release), Tally(release))
        others = sum((each for each in self.tallies if each.release != release), Tally(0))
        tallies = [Tally(0, [others.seen]), ours + Tally(release, inputs=others.inputs)]
        return Report(self.id, tallies, [each for each in self.duels if each.release == release])


def _counts(values: Array) -> list[int]:
    counts: list[int] = np.bincount(values).tolist()
    return counts
