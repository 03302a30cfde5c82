"""Changes in the world that a scenario asks for. docs/scenarios.md describes them.

A drift has a *level* for each sample, from 0 to 1. It scales a shift of the inputs, and for the
other kinds it is the chance that the sample is affected.
"""

import bisect
import math
from collections import Counter
from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from siftline_common.config import check_quantity, suggest
from siftline_common.errors import InputError
from siftline_common.samples.cells import list_names
from siftline_common.samples.dataset import Dataset
from siftline_common.samples.labels import class_names, scalar_text
from siftline_common.schema import Array
from siftline_common.units import format_duration, parse_duration
from siftline_sim.shifts import shifted

INPUTS, CONCEPT, NEW_CLASS, WRONG_LABELS = KINDS = "inputs", "concept", "new-class", "wrong-labels"

_LISTED_RETURNS = 50


class Drift(msgspec.Struct, frozen=True):
    """`site` is a site's name. Left empty, it means every site."""

    kind: str
    start: str
    ramp: str = "0s"
    length: str | None = None
    every: str | None = None
    site: str = ""
    strength: Annotated[float, Meta(gt=0, le=10)] | None = None
    classes: tuple[str | int, ...] = ()

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise InputError(f"unknown kind {self.kind!r}; {suggest(self.kind, KINDS)}")
        for key in ("start", "ramp", "length", "every"):
            check_quantity(self, key, parse_duration)
        _, ramp_s, length_s, every_s = self._times_s
        if not length_s:
            raise InputError("the length must be above zero")
        if ramp_s > length_s:
            raise InputError("the ramp is part of the length, and cannot exceed it")
        if self.every is not None and length_s >= every_s:
            raise InputError(f"a drift that returns every {self.every} needs a shorter length")
        if self.kind != INPUTS and self.strength is not None:
            raise InputError(f'strength goes with kind = "{INPUTS}" only')
        if self.kind == INPUTS and self.classes:
            raise InputError(f'kind = "{INPUTS}" shifts every class; leave out classes')
        if len(set(self.names)) < len(self.names):
            raise InputError("classes names a class twice")
        if self.kind != NEW_CLASS and len(self.classes) == 1:
            raise InputError("a swap needs two classes or more")

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(map(scalar_text, self.classes))

    @property
    def _times_s(self) -> list[float]:
        texts = self.start, self.ramp, self.length, self.every
        return [math.inf if text is None else parse_duration(text) for text in texts]

    def level(self, times_s: Array) -> Array:
        start_s, ramp_s, length_s, every_s = self._times_s
        since_s = np.maximum(times_s - start_s, 0) % every_s
        risen = np.minimum(since_s / ramp_s, 1) if ramp_s else 1.0
        return np.where((times_s >= start_s) & (since_s < length_s), risen, 0)

    def reaches(self, sites: Array) -> Array:
        """`sites` has the name of each sample's site."""
        return np.asarray(sites == self.site) if self.site else np.ones(len(sites), bool)

    def changes(self, duration_s: float) -> list[tuple[float, str]]:
        """When it begins and ends, in seconds, and what happens in plain words."""
        start_s, ramp_s, length_s, every_s = self._times_s
        names = list_names(self.names, 6)
        begins, ends = {
            INPUTS: ("The inputs shift", "The inputs shift back"),
            CONCEPT: (f"Classes {names} are swapped", f"Classes {names} are swapped back"),
            NEW_CLASS: (f"Samples of {names} appear", f"Samples of {names} disappear"),
            WRONG_LABELS: (f"Labels of {names} are given wrongly", "Labels are right again"),
        }[self.kind]
        where = f" at {self.site}" if self.site else ""
        pace = f", gradually over {format_duration(ramp_s)}" if ramp_s else ""
        listed = []
        for _ in range(_LISTED_RETURNS):
            listed += [(start_s, begins + where + pace), (start_s + length_s, ends + where)]
            start_s += every_s
        return [change for change in listed if change[0] < duration_s]


def for_data(drifts: Sequence[Drift], labels: Array, duration_s: float) -> tuple[Drift, ...]:
    """The same drifts, checked against the data, and each with its classes named."""
    classes = class_names(labels)
    for drift in drifts:
        if parse_duration(drift.start) >= duration_s:
            raise InputError(
                f"a drift starts at {drift.start}, and the stream ends at "
                f"{format_duration(duration_s)}; start it earlier, or raise --duration"
            )
        for name in drift.names:
            if name not in classes:
                hint = suggest(name, classes)
                raise InputError(f"a drift names the unknown class {name!r}; {hint}")
    new = {n for d in drifts if d.kind == NEW_CLASS for n in d.names or classes[-1:]}
    known = tuple(name for name in classes if name not in new)
    if new and len(known) < 2:
        raise InputError(f"a new class needs two others to start from; the data has {len(known)}")
    for drift in drifts:
        if drift.kind != NEW_CLASS and (both := new.intersection(drift.names)):
            raise InputError(f"the class {min(both)!r} cannot be both new and swapped")
    counts = Counter(labels.tolist())
    commonest = class_names(sorted(known, key=lambda name: -counts[name])[:2])
    defaults = {INPUTS: (), CONCEPT: commonest, NEW_CLASS: classes[-1:], WRONG_LABELS: known}
    return tuple(replace(drift, classes=drift.names or defaults[drift.kind]) for drift in drifts)


def new_classes(drifts: Sequence[Drift]) -> set[str]:
    return {name for drift in drifts if drift.kind == NEW_CLASS for name in drift.names}


def among(labels: Array, names: Sequence[str] | set[str]) -> Array:
    return np.array([label in names for label in labels], bool)


def stream_times_s(count: int, duration_s: float) -> Array:
    return duration_s * (np.arange(count) + 0.5) / count


def occurring(
    drifts: Sequence[Drift], labels: Array, sites: Array, times_s: Array, draws: Array
) -> Array:
    """Which samples are of a class that occurs at their site and time. `draws` are uniform."""
    occurs = ~among(labels, new_classes(drifts))
    for drift in drifts:
        if drift.kind == NEW_CLASS:
            brought = among(labels, drift.names) & drift.reaches(sites)
            occurs |= brought & (draws < drift.level(times_s))
    return occurs


def streamed_rows(
    drifts: Sequence[Drift], labels: Array, sites: Array, duration_s: float, draws: Array
) -> Array:
    """The rows that remain when new classes are held back until their time.

    Leaving out a row moves all the others in time. So this seeks the longest stream that the rows
    can fill in their order, which may leave a few over at the end.
    """
    is_new = among(labels, new_classes(drifts))
    if not is_new.any():
        return np.arange(len(labels))
    bringers = [drift for drift in drifts if drift.kind == NEW_CLASS]
    brought = np.stack([among(labels, d.names) & d.reaches(sites) for d in bringers], axis=1)
    groups, group_of = np.unique(brought[is_new], axis=0, return_inverse=True)
    new_rows = np.flatnonzero(is_new).tolist()
    waiting = list(zip(new_rows, group_of.ravel().tolist(), draws[is_new].tolist(), strict=True))

    def fill(count: int) -> Array:
        levels = np.array([drift.level(stream_times_s(count, duration_s)) for drift in bringers])
        chances = [levels[group].max(axis=0, initial=0) for group in groups]
        left_out: list[int] = []
        for row, group, draw in waiting:
            slot = row - len(left_out)
            if slot < count and draw >= chances[group][slot]:
                left_out.append(row)
        return np.delete(np.arange(len(labels)), left_out)[:count]

    counts = range(1, len(labels) + 1)
    return fill(bisect.bisect(counts, False, key=lambda count: len(fill(count)) < count))


def drifted(
    drifts: Sequence[Drift],
    data: Dataset,
    given: Array,
    sites: Array,
    times_s: Array,
    *,
    usual: Array,
    seed: Sequence[int],
) -> tuple[Dataset, Array]:
    """The samples and their given labels under the drifts, which apply in order.

    The `usual` inputs set the scale of an offset, and `seed` its direction.
    """
    inputs, labels = data.inputs, data.labels
    for number, drift in enumerate(drifts):
        rng = np.random.default_rng([*seed, number])
        level = drift.level(times_s) * drift.reaches(sites)
        if drift.kind == INPUTS:
            inputs = shifted(inputs, data.layout, level, drift.strength or 1, usual, rng)
        elif drift.kind != NEW_CLASS:
            rows = np.flatnonzero(rng.random(len(level)) < level)
            given = _swapped(given, rows, drift.names)
            if drift.kind == CONCEPT:
                labels = _swapped(labels, rows, drift.names)
    return Dataset(data.layout, inputs, labels, data.sites), given


def _swapped(labels: Array, rows: Array, names: tuple[str, ...]) -> Array:
    following = dict(zip(names, names[1:] + names[:1], strict=True))
    swapped = labels.copy()
    swapped[rows] = [following.get(label, label) for label in labels[rows]]
    return swapped
