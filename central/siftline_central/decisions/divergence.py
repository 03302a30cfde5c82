"""Whether the latest histograms of a stream lie further from its past than its own scatter allows.

    block       enough reports to say something, summed: H histograms of B bins
    span        the latest 1, 2, 4 or 8 blocks, which are compared with all that came before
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

SPANS = np.array([1, 2, 4, 8])
_RECENT = 8
_MEMORY = 200  # blocks, of the dispersion and of the reference
_LASTING = 16  # blocks over which the reference's own wandering is taken not to average away
_BORROWED = 20.0  # the freedom that the other histograms' dispersion is worth
_HEAVY = 40.0  # the most freedom granted where samples come in runs, since some runs are very long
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
class Dispersion:
    """By span and histogram, with the freedom that it was learnt from."""

    value: Array
    freedom: Array

    def typical(self) -> "Dispersion":
        """The middle one of the histograms that vary, to lend to those with little to go on."""
        varied = self.freedom[0] > 0
        ranked = np.sort(self.value[:, varied] if varied.any() else self.value, axis=1)
        # Histograms of the same samples are far from independent.
        freedom = np.minimum(self.freedom.sum(axis=1, keepdims=True) / 3, _BORROWED)
        return Dispersion(ranked[:, ranked.shape[1] // 2, None], freedom)

    def borrowing(self, typical: "Dispersion") -> "Dispersion":
        """The typical value may raise a dispersion or vouch for it, and never lowers it."""
        ratio = typical.value / self.value
        weight = _BORROWED / (_BORROWED + self.freedom)
        return Dispersion(
            self.value * np.maximum(ratio, 1) ** weight,
            self.freedom + typical.freedom * np.minimum(ratio, 1),
        )


@dataclass
class Scatter:
    """What pairs of blocks have shown. It belongs to the stream, and outlives a reference.

    Evidence is 4×H: G and freedom from neighbours, then from distant pairs. That of the latest
    blocks is kept apart, so that a span is never judged by a scatter that includes it.
    """

    settled: Array
    latest: Array  # _RECENT × 4 × H, newest first
    size: float = 0  # the samples in a typical block, which is the size that the evidence holds for
    pairs: int = 0

    @classmethod
    def empty(cls, histograms: int) -> Self:
        return cls(np.zeros((4, histograms)), np.zeros((_RECENT, 4, histograms)))

    def learn(self, block: Array, earlier: Array) -> None:
        """`earlier` are the blocks before it, newest first."""
        evidence = np.zeros_like(self.settled)
        if len(earlier):
            g, freedom = divergence(block, earlier[[0, -1]])
            reach = len(earlier) / _RECENT  # the nearer a distant pair, the less it says
            evidence[:] = g[0], freedom[0], reach * g[1], reach * freedom[1]
            size = 2 / (1 / block[0].sum() + 1 / earlier[0, 0].sum())
            self.pairs = min(self.pairs + 1, _MEMORY)
            self.size += float(size - self.size) / self.pairs
        self.settled = self.settled * (1 - 1 / _MEMORY) + self.latest[-1]
        self.latest = np.concatenate([evidence[None], self.latest[:-1]])

    def dispersion(self, blocks: int) -> Dispersion:
        """For each span against the rest of `blocks`."""
        since = self.latest.cumsum(axis=0)
        before = self.settled + (since[-1] - since[SPANS - 1])
        near = before[:, 0] / (before[:, 1] + _TINY)
        lasting = np.maximum(before[:, 2] / (before[:, 3] + _TINY) - np.maximum(near, 1), 0)
        rest = np.maximum(blocks - SPANS, 1)
        growth = SPANS * (rest + np.minimum(rest, _LASTING)) / (rest + SPANS)
        # Successive pairs share a block, which leaves two thirds of their freedom.
        return Dispersion(np.maximum(near, 1) + lasting * growth[:, None], before[:, 1] * 2 / 3)

    def forgive(self, span: int) -> None:
        """Keep a shift in the latest blocks from passing for the stream's ordinary scatter."""
        before = self.settled + self.latest[span:].sum(axis=0)
        usual = np.maximum(before[::2] / (before[1::2] + _TINY), 1)
        shifted = self.latest[:span]
        shifted[:, ::2] = np.minimum(shifted[:, ::2], 2 * usual * shifted[:, 1::2])


@dataclass
class Comparison:
    """Spans × H normal scores, and the spans × H × B counts that they compare."""

    scores: Array
    before: Array
    after: Array


@dataclass
class Track:
    """The blocks of one set of histograms since conditions last changed."""

    pending: Array  # H × B, too little for a block so far
    older: Array  # H × B
    recent: Array  # up to _RECENT × H × B, newest first
    blocks: int = 0

    @classmethod
    def empty(cls, histograms: int, bins: int) -> Self:
        shape = (histograms, bins)
        return cls(np.zeros(shape), np.zeros(shape), np.zeros((0, *shape)))

    def restart(self) -> None:
        self.pending, self.older = np.zeros_like(self.pending), np.zeros_like(self.older)
        self.recent, self.blocks = self.recent[:0], 0

    def close_block(self, scatter: Scatter) -> None:
        scatter.learn(self.pending, self.recent)
        # A full reference stands still, or it would follow a gradual drift.
        if len(self.recent) == _RECENT and self.blocks < _MEMORY:
            self.older = self.older + _capped(self.recent[-1], scatter.size)
        self.recent = np.concatenate([self.pending[None], self.recent[: _RECENT - 1]])
        self.pending = np.zeros_like(self.pending)
        self.blocks = min(self.blocks + 1, _MEMORY)

    def compare(self, dispersion: Dispersion, size: float) -> Comparison:
        sums = _capped(self.recent, size).cumsum(axis=0)
        after = sums[np.minimum(SPANS, len(sums)) - 1]
        before = self.older + (sums[-1] - after)
        g, freedom = divergence(before, after)
        above = np.maximum(freedom, 1)
        below = 1 / (1 / (dispersion.freedom + _TINY) + (1 - 1 / dispersion.value) / _HEAVY)
        scores = normal_score(g / above / dispersion.value, above, np.maximum(below, 1))
        return Comparison(scores * (below >= 1), before, after)


def _capped(blocks: Array, size: float) -> Array:
    """A block above the typical size may hold no more news than a typical one, only longer runs."""
    capped: Array = blocks * np.minimum(size / (blocks.sum(axis=-1, keepdims=True) + _TINY), 1)
    return capped
