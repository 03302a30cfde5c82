"""Whether the latest histograms of a stream lie further from its past than its own scatter allows.

    block       enough reports to say something, summed: H histograms of B bins
    span        the latest 1, 2, 4, 8, about 14 or about 26 blocks, compared with those before
    G           twice the samples times the KL divergence, of each side from the two pooled
    freedom     the occupied bins less one. For independent samples, G is χ² with this freedom
    dispersion  G ÷ freedom on a still stream: 1 for independent samples, and about the length of
                a run where samples come in runs

Dispersion is learnt from pairs of blocks. Neighbours give the part that a longer span averages
away. What distant pairs add to that lasts from block to block, and grows with the span. G over the
dispersion then follows Fisher's F, which allows for how little may have been learnt so far.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from siftline_common.schema import Array

_SINGLES = 8  # the latest blocks are kept singly, and those before them in two bundles
_BUNDLE = 12
_SPAN_ENDS = np.array([0, 1, 3, 7, 8, 9])  # in `History.rows`
_MEMORY = 200  # blocks, of the dispersion and of the reference
_LASTING = 16  # blocks over which the reference's own wandering is taken not to average away
_BORROWED = 20.0  # the freedom at which a histogram's own dispersion counts as much as the typical
_LENT = 100.0  # the most freedom that the typical dispersion lends
_HEAVY = 35.0  # the most freedom where samples come in runs, since a few runs are very long
_EARLY = 1.5  # and the most for each pair of blocks seen so far
_UNSEEN = 0.04  # the lasting dispersion feared for each sample of a block, times the pairs seen
_TINY = 1e-9


def divergence(first: Array, second: Array) -> tuple[Array, Array]:
    """G and its freedom, between counts along the last axis."""
    both = first + second
    bins = _x_log_x(first) + _x_log_x(second) - _x_log_x(both)
    a, b = first.sum(axis=-1), second.sum(axis=-1)
    g = 2 * (bins.sum(axis=-1) + _x_log_x(a + b) - _x_log_x(a) - _x_log_x(b))
    return np.maximum(g, 0), np.maximum((both > 0).sum(axis=-1) - 1, 0)


def _x_log_x(x: Array) -> Array:
    product: Array = x * np.log(np.maximum(x, _TINY))
    return product


def normal_score(ratio: Array, above: Array, below: Array) -> Array:
    """The z whose upper tail is that of F(above, below) at `ratio`, by the saddlepoint method.

    Ratios near or below 1 are of no interest, and score about 0.
    """
    ratio = np.maximum(ratio, 1.01)
    total, weighted = above + below, above * ratio + below
    root = np.sqrt(total * np.log(weighted / total) - above * np.log(ratio))
    slope = (ratio - 1) * np.sqrt(above * below * total / 2) / weighted
    score: Array = root + np.log(slope / root) / root
    return score


@dataclass
class History:
    """Arrays to be summed over spans, newest first: single ones, two bundles, and all the rest."""

    rows: Array
    count: int = 0

    @classmethod
    def empty(cls, *shape: int) -> Self:
        return cls(np.zeros((_SINGLES + 3, *shape)))

    def push(self, newest: Array) -> None:
        rows = self.rows
        if self.count > _SINGLES and (self.count - _SINGLES) % _BUNDLE == 0:
            rows[-1] += rows[-2]
            rows[-2], rows[-3] = rows[-3], 0
        rows[-3] += rows[_SINGLES - 1]
        rows[1:_SINGLES] = rows[: _SINGLES - 1]
        rows[0] = newest
        self.count += 1

    def spans(self) -> Array:
        bundled = _SINGLES + (self.count - _SINGLES - 1) % _BUNDLE + 1
        return np.array([1, 2, 4, _SINGLES, bundled, bundled + _BUNDLE])

    def split(self) -> tuple[Array, Array]:
        """For each span, the sum of what came before it and its own sum."""
        sums = self.rows.cumsum(axis=0)
        return sums[-1] - sums[_SPAN_ENDS], sums[_SPAN_ENDS]


@dataclass(frozen=True)
class Dispersion:
    """Spans × H, with the freedom that it was learnt from."""

    value: Array
    freedom: Array
    error: Array | float = 0  # of the value by chance, where the true one is 1
    unseen: Array | float = 0  # what a slow wandering could add, and not yet have shown

    def typical(self) -> "Dispersion":
        """The middle one of the histograms that vary, to lend to those with little to go on."""
        varied = self.freedom[0] > 0
        ranked = np.sort(self.value[:, varied] if varied.any() else self.value, axis=1)
        # Histograms of the same samples are far from independent.
        freedom = np.minimum(self.freedom.sum(axis=1, keepdims=True) / 3, _LENT)
        return Dispersion(ranked[:, ranked.shape[1] // 2, None], freedom)

    def trusting(self, typical: "Dispersion") -> "Dispersion":
        """Take the typical value unless the evidence says otherwise, and fear nothing unseen.

        An error rate gives one number a block, too few to learn its own dispersion soon.
        """
        excess = self.value - 2 * self.error * typical.value
        value = np.maximum(excess, np.minimum(self.value, typical.value))
        return Dispersion(value, self.freedom).borrowing(typical)

    def borrowing(self, typical: "Dispersion") -> "Dispersion":
        """Rise towards the typical value while little is known, and gain its freedom if alike."""
        ratio = typical.value / self.value
        weight = _BORROWED / (_BORROWED + self.freedom)
        return Dispersion(
            self.value * np.maximum(ratio, 1) ** weight,
            self.freedom + typical.freedom * np.minimum(ratio, 1),
            unseen=self.unseen,
        )


@dataclass
class Scatter:
    """What pairs of blocks have shown. It belongs to the stream, and outlives a reference.

    A block's evidence is 4×H: G and freedom against its neighbour, then against distant blocks. A
    span is judged only by the evidence from before it.
    """

    evidence: History
    size: float = 0  # the samples in a typical block, which is the size that the evidence holds for

    @classmethod
    def empty(cls, histograms: int) -> Self:
        return cls(History.empty(4, histograms))

    @property
    def pairs(self) -> int:
        return self.evidence.count

    def learn(self, block: Array, earlier: Array) -> None:
        """`earlier` are the blocks before it, newest first."""
        g, freedom = divergence(block, earlier)
        weights = (np.arange(len(earlier))[:, None] / _SINGLES) ** 2
        distant = (weights * g).sum(axis=0), (weights * freedom).sum(axis=0)
        self.evidence.rows[-1] *= 1 - 1 / _MEMORY
        self.evidence.push(np.array([g[0], freedom[0], *distant]))
        size = 2 / (1 / block[0].sum() + 1 / earlier[0, 0].sum())
        self.size += float(size - self.size) / min(self.pairs, _MEMORY)

    def seen(self) -> Array:
        """Spans × 1: the pairs from before each span."""
        seen: Array = np.maximum(self.pairs - self.evidence.spans(), _TINY)[:, None]
        return seen

    def dispersion(self, blocks: History) -> Dispersion:
        """For each span of `blocks` against the rest of them."""
        before, _ = self.evidence.split()
        near = np.maximum(before[:, 0] / (before[:, 1] + _TINY), 1)
        lasting = np.maximum(before[:, 2] / (before[:, 3] + _TINY) - near, 0)
        spans = blocks.spans()[:, None]
        rest = np.maximum(blocks.count - spans, 1)
        growth = spans * (rest + np.minimum(rest, _LASTING)) / (rest + spans)
        freedom = before[:, 1] * 2 / 3  # successive pairs share a block
        chance = 1 / np.sqrt(freedom + _TINY)
        # Growth would magnify mere chance. A real wandering is wider than pairs this close show.
        lasting = 2 * np.maximum(lasting - 0.4 * chance * near, 0)
        unseen = _UNSEEN * self.size / np.maximum(self.seen(), 1) * (growth - 1)
        return Dispersion(near + lasting * growth, freedom, chance * (1 + growth), unseen)

    def forgive(self, span: int) -> None:
        """Keep a shift in this span from passing for the stream's ordinary scatter."""
        before = self.evidence.split()[0][span]
        usual = np.maximum(before[::2] / (before[1::2] + _TINY), 1)
        shifted = self.evidence.rows[: _SPAN_ENDS[span] + 1]
        shifted[:, ::2] = np.minimum(shifted[:, ::2], 2 * usual * shifted[:, 1::2])


@dataclass(frozen=True)
class Comparison:
    """Spans × H normal scores, and the spans × H × B counts that they compare."""

    scores: Array
    before: Array
    after: Array


@dataclass
class Track:
    """The blocks of one set of histograms since conditions last changed."""

    pending: Array  # H × B, too little for a block so far
    blocks: History

    @classmethod
    def empty(cls, histograms: int, bins: int) -> Self:
        return cls(np.zeros((histograms, bins)), History.empty(histograms, bins))

    def close_block(self, scatter: Scatter) -> None:
        rows, count = self.blocks.rows, self.blocks.count
        if count:
            scatter.learn(self.pending, rows[: min(count, _SINGLES)])
        # A full reference stands still, or it would follow a gradual drift.
        oldest = rows[-1].copy()
        rows[_SINGLES - 1] = _capped(rows[_SINGLES - 1], scatter.size)
        self.blocks.push(self.pending)
        if count > _MEMORY:
            rows[-1] = oldest
        self.pending = np.zeros_like(self.pending)

    def compare(self, scatter: Scatter, dispersion: Dispersion) -> Comparison:
        rows = self.blocks.rows.copy()
        rows[:_SINGLES] = _capped(rows[:_SINGLES], scatter.size)
        before, after = History(rows).split()
        g, freedom = divergence(before, after)
        freedom = np.maximum(freedom, 1)
        # Runs may move a histogram along just one direction, which has a longer tail.
        above = freedom ** (0.4 + 0.6 / dispersion.value)
        # A stream that is correlated at all may not yet have shown its slower moves.
        seen = scatter.seen()
        doubt = (1 - 1 / dispersion.value) ** 2 * (1 / _HEAVY + 1 / (_EARLY * seen))
        # Histograms that never varied have no freedom, yet their stillness is evidence too.
        below = 1 / (1 / np.maximum(dispersion.freedom, seen / 2) + doubt)
        ratio = g / freedom / (dispersion.value + dispersion.unseen)
        scores = normal_score(ratio, above, np.maximum(below, 1))
        return Comparison(scores * (below >= 1), before, after)


def _capped(blocks: Array, size: float) -> Array:
    """A block above the typical size may hold no more news than a typical one, only longer runs."""
    capped: Array = blocks * np.minimum(size / (blocks.sum(axis=-1, keepdims=True) + _TINY), 1)
    return capped
