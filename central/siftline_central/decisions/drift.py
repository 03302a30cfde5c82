"""Drift detection, from reports on all of the traffic of one site or of the fleet.

The detector follows three tracks: the inputs, a release's answers (classes and confidence), and a
release's errors. `divergence` scores each histogram. This module decides what is compared with
what, and shares the false-alarm rate among the tests.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, Literal, Protocol, runtime_checkable

import msgspec
import numpy as np

from siftline_central.decisions import drift_wording
from siftline_central.decisions.divergence import Comparison, Dispersion, Scatter, Track
from siftline_common.errors import InputError, SiftlineError
from siftline_common.schema import Array

STATE_FORMAT = 2
Signal = Literal["inputs", "predictions", "confidence", "errors"]

_SHARES: dict[Signal, float] = {
    "errors": 0.3,
    "inputs": 0.4,
    "predictions": 0.15,
    "confidence": 0.15,
}
_SPAN_TESTS = 2.5  # the six spans overlap, and err about as often as this many separate tests
_SLOTS = 20  # classes beyond these share them, which bounds the state and keeps bins filled
_BLOCK_SAMPLES = 50
_BLOCK_LABELS = 20
_SCENE_REPORTS = 32  # a scene that outlasts both of these is a condition, and its end is a shift
_SCENE_SAMPLES = 5000
_CALM = 6  # blocks
_RELEASES = 3  # late reports and labels, and a rollback, find their references


@dataclass(frozen=True)
class Window:
    """One report of one site, or the fleet's sum over a period.

    `inputs` is views × BINS, `predicted` is by class and `confidence` by tenth; trailing zeros may
    be cut. Labels may come late, so `labelled` and `wrong` need not be about the same samples.
    """

    release: int
    inputs: Array
    predicted: Array
    confidence: Array
    labelled: int
    wrong: int


class Alarm(msgspec.Struct, frozen=True):
    signal: Signal
    what: str


@runtime_checkable
class Detector(Protocol):
    """Watches one stream of windows."""

    def update(
        self, window: Window, view_names: Sequence[str], classes: Sequence[str]
    ) -> list[Alarm]:
        """What has just been found to have moved. A shift is told once."""

    def save(self) -> bytes:
        """All that `restore` needs to carry on in another process."""

    def restore(self, saved: bytes) -> None: ...


@dataclass
class _Release:
    number: int
    answers: Track
    errors: Track


@dataclass
class _State:
    inputs: Track
    releases: list[_Release]  # the last few heard of, latest first
    of_inputs: Scatter
    of_answers: Scatter
    of_errors: Scatter
    scenic: bool = True  # whether a scene may fill a report; feared until seen otherwise
    calm: int = _CALM  # blocks since the last alarm, up to _CALM
    held: int = 0  # reports in the pending block

    @classmethod
    def empty(cls, views: int, bins: int) -> "_State":
        scatters = Scatter.empty(views), Scatter.empty(2), Scatter.empty(1)
        return cls(Track.empty(views, bins), [], *scatters)

    def release(self, number: int) -> _Release:
        known = [release for release in self.releases if release.number == number]
        found = known[0] if known else _Release(number, Track.empty(2, _SLOTS), Track.empty(1, 2))
        self.releases = [found, *(other for other in self.releases if other is not found)][
            :_RELEASES
        ]
        return found


@dataclass(frozen=True)
class _Finding:
    """The histogram and span that moved most, for one signal."""

    score: float
    tests: float
    span: int
    row: int
    before: Array
    after: Array


class KlDetector:
    """KL divergence from the stream's own past, and the same test on its error rate.

    Raising `false_alarms_per_1000` (reports, over all signals) finds small shifts sooner. An update
    that finds a shift returns one alarm for each signal that shows it, the clearest first.
    """

    def __init__(self, false_alarms_per_1000: float = 1.0) -> None:
        if not 0 < false_alarms_per_1000 <= 1000:
            raise InputError("false_alarms_per_1000 must be above 0 and at most 1000")
        self._rate = false_alarms_per_1000 / 1000
        self._state = _State.empty(1, 1)

    def update(
        self, window: Window, view_names: Sequence[str], classes: Sequence[str]
    ) -> list[Alarm]:
        release = self._add(window)
        if self._within_scene():
            return []
        findings = self._examine(release)
        margins = {
            signal: found.score + NormalDist().inv_cdf(self._rate * _SHARES[signal] / found.tests)
            for signal, found in findings.items()
        }
        signals = sorted((s for s in margins if margins[s] > 0), key=lambda s: -margins[s])
        if signals:
            self._rebase(max(findings[signal].span for signal in signals))
        return [Alarm(s, _describe(s, findings[s], view_names, classes)) for s in signals]

    def save(self) -> bytes:
        packed = msgspec.msgpack.encode(self._state, enc_hook=_pack_array)
        return bytes([STATE_FORMAT]) + zlib.compress(packed, 1)

    def restore(self, saved: bytes) -> None:
        if saved[:1] != bytes([STATE_FORMAT]):
            raise SiftlineError("the drift detector's state is of another format")
        try:
            packed = zlib.decompress(saved[1:])
            self._state = msgspec.msgpack.decode(packed, type=_State, dec_hook=_unpack_array)
        except (zlib.error, msgspec.DecodeError) as error:
            raise SiftlineError(f"the drift detector's state is damaged: {error}") from error

    def _add(self, window: Window) -> _Release:
        inputs = np.asarray(window.inputs, float)
        counted = inputs.any()
        if counted and inputs.shape != self._state.inputs.pending.shape:
            self._state = _State.empty(*inputs.shape)
        state = self._state
        release = state.release(window.release)
        slots = np.arange(len(window.predicted)) % _SLOTS
        predicted = np.bincount(slots, window.predicted, _SLOTS)
        release.answers.pending[0] += predicted
        release.answers.pending[1, : len(window.confidence)] += window.confidence
        release.errors.pending[0] += max(window.labelled - window.wrong, 0), window.wrong
        if counted:
            state.inputs.pending += inputs
            state.held += 1
        return release

    def _within_scene(self) -> bool:
        """Whether to wait for more. A report that shows one scene is one sample, however long."""
        state = self._state
        samples = state.inputs.pending[0].sum()
        # On a stream without long scenes, a narrow report is news: a lens may be covered.
        if samples < _BLOCK_SAMPLES or not state.scenic:
            return False
        fullest = np.sort(state.inputs.pending.max(axis=1)) / samples
        answers = state.releases[0].answers.pending[0]
        narrow = fullest[len(fullest) // 3] > 0.8 and answers.max() >= 0.8 * answers.sum()
        outlasted = state.held >= _SCENE_REPORTS and samples >= _SCENE_SAMPLES
        return bool(narrow and not outlasted)

    def _examine(self, release: _Release) -> dict[Signal, _Finding]:
        """Close the blocks that are ready, and score them."""
        state = self._state
        findings: dict[Signal, _Finding] = {}
        ready = state.inputs.pending[0].sum() >= _BLOCK_SAMPLES
        if ready:
            state.inputs.close_block(state.of_inputs)
        dispersion = state.of_inputs.dispersion(state.inputs.blocks)
        typical = dispersion.typical()
        if ready:
            few = state.scenic and state.of_inputs.pairs < 3 and state.held < _SCENE_REPORTS
            state.scenic = few or bool(8 * typical.value[0, 0] > state.of_inputs.size > 0)
            state.held, state.calm = 0, min(state.calm + 1, _CALM)
            compared = state.inputs.compare(state.of_inputs, dispersion.borrowing(typical))
            findings["inputs"] = _strongest(compared, slice(None))
        if release.answers.pending[0].sum() >= _BLOCK_SAMPLES:
            release.answers.close_block(state.of_answers)
            dispersion = state.of_answers.dispersion(release.answers.blocks).borrowing(typical)
            compared = release.answers.compare(state.of_answers, dispersion)
            findings["predictions"] = _strongest(compared, slice(0, 1))
            findings["confidence"] = _strongest(compared, slice(1, 2))
        if release.errors.pending.sum() >= _BLOCK_LABELS:
            release.errors.close_block(state.of_errors)
            # Where few samples have labels, a run holds few of them.
            share = min(state.of_errors.size / max(state.of_inputs.size, 1), 1)
            thinned = Dispersion(1 + (typical.value - 1) * share, typical.freedom)
            dispersion = state.of_errors.dispersion(release.errors.blocks).trusting(thinned)
            compared = release.errors.compare(state.of_errors, dispersion)
            before, after = compared.before, compared.after
            compared.scores[:] *= after[..., 1] * before[..., 0] > before[..., 1] * after[..., 0]
            # Only rises count, which makes each of these half a test.
            findings["errors"] = replace(_strongest(compared, slice(None)), tests=_SPAN_TESTS / 2)
        return findings

    def _rebase(self, span: int) -> None:
        """Start every reference afresh, so that no slower signal tells of the same shift."""
        state = self._state
        # Alarms in quick succession are the stream's habit, and are learnt in full.
        if state.calm == _CALM:
            for scatter in (state.of_inputs, state.of_answers, state.of_errors):
                scatter.forgive(span)
        state.inputs = Track.empty(*state.inputs.pending.shape)
        state.releases, state.held, state.calm = [], 0, 0


def _strongest(compared: Comparison, rows: slice) -> _Finding:
    scores = compared.scores[:, rows]
    span, row = divmod(int(scores.argmax()), scores.shape[1])
    before, after = compared.before[span, rows][row], compared.after[span, rows][row]
    return _Finding(
        float(scores[span, row]), _SPAN_TESTS * scores.shape[1], span, row, before, after
    )


def _describe(
    signal: Signal, found: _Finding, view_names: Sequence[str], classes: Sequence[str]
) -> str:
    before, after = found.before / found.before.sum(), found.after / found.after.sum()
    if signal == "errors":
        return drift_wording.of_errors(before, after)
    if signal == "predictions":
        return drift_wording.of_predictions(before, after, classes)
    if signal == "confidence":
        return drift_wording.of_confidence(before, after)
    name = view_names[found.row] if found.row < len(view_names) else "the inputs"
    return drift_wording.of_view(before, after, name)


def _pack_array(array: Array) -> Any:
    return array.shape, array.astype("<f4").tobytes()


def _unpack_array(_: type, packed: Any) -> Array:
    shape, raw = packed
    return np.frombuffer(raw, "<f4").reshape(shape).astype(float)
