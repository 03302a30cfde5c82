"""The choices that a study may try, as rows of numbers.

A *point* is one row, with the columns below. A family or a pooling is its position among all of
them. STEPS and WARM follow from the rest, or are what a trial measured.
"""

import math
from typing import cast

import numpy as np
from msgspec.structs import replace

from siftline_central.tuning.records import Choice, Family, Pooling, Reduction, Trial
from siftline_central.tuning.settings import Range, TuningSettings
from siftline_central.tuning.trials import Ground
from siftline_common.learning.model_settings import FAMILIES, POOLINGS
from siftline_common.learning.settings import Recipe
from siftline_common.learning.shapes import auto_depth, design_for, families_for, reduction_for
from siftline_common.schema import Array

SIZE, EPOCHS, FAMILY, DEPTH, WIDTH, POOLING, KEEP, STEPS, WARM = range(9)
ARCHITECTURE = slice(FAMILY, STEPS)

_CONV = FAMILIES.index("conv")
_KEEP_STEP = 0.125
_WIDTH_STEP = 4  # vector units waste the rest
_USUAL_STEPS = 450  # of a recipe that decides its own, until a trial has counted them
_JITTER = {SIZE: 0.5, EPOCHS: 0.5, DEPTH: 0.4, WIDTH: 0.4, KEEP: 0.3}  # of the logarithm


class Space:
    """`ranges` and `options` are by column. `incumbent` may lie outside them."""

    def __init__(self, ground: Ground, recipe: Recipe, settings: TuningSettings) -> None:
        layout, model = ground.schema.layout, recipe.model
        self._pooled, self._batch = len(ground.pool), recipe.training.batch_size
        self._fewest_steps = settings.fewest_steps
        self.incumbent = incumbent = _choice_of(recipe, ground)
        self.may_warm = ground.weights is not None
        self._reduction: Reduction = "none"
        if model.built_in:
            own = recipe.synopsis.reduction
            self._reduction = cast(Reduction, reduction_for(layout)) if own == "none" else own
        sizes = settings.range("synopsis", ground.stored)
        self.ranges = {
            SIZE: Range(*(min(end, max(2, self._pooled)) for end in sizes)),
            EPOCHS: settings.range("epochs"),
            DEPTH: settings.range("depth") if model.built_in else Range(0, 0),
            WIDTH: settings.range("width") if model.built_in else Range(1, 1),
            KEEP: Range(1, 1) if self._reduction == "none" else settings.range("keep"),
        }
        families = (settings.named_families or families_for(layout)) if model.built_in else ()
        poolings = settings.named_poolings if "conv" in families else ()
        self.options = {
            FAMILY: [FAMILIES.index(name) for name in families] or [-1],
            POOLING: [POOLINGS.index(name) for name in poolings] or [0],
        }
        # By family; the last is for the user's own model.
        depths = (auto_depth(layout, name) if model.built_in else 0 for name in FAMILIES)
        self.usual_depths = np.array([*depths, 0])
        self._serving = self._row(incumbent)[ARCHITECTURE]

    def sample(self, rng: np.random.Generator, count: int) -> Array:
        points = np.zeros((count, WARM + 1))
        for column, (least, most) in self.ranges.items():
            shift = 1 if column == DEPTH else 0  # which may be zero
            ends = np.log([least + shift, most + shift])
            points[:, column] = np.exp(rng.uniform(ends[0], ends[1], count)) - shift
        for column, options in self.options.items():
            points[:, column] = rng.choice(options, count)
        return self.snapped(points)

    def near(self, rng: np.random.Generator, centres: Array, count: int) -> Array:
        """Each is one of `centres` with a few of its columns changed."""
        points = centres[rng.integers(len(centres), size=count)]
        for column, spread in _JITTER.items():
            moves = rng.random(count) < (0.7 if column in (SIZE, EPOCHS) else 0.35)
            shift = 1 if column == DEPTH else 0
            factors = np.exp(moves * rng.normal(0, spread, count))
            points[:, column] = (points[:, column] + shift) * factors - shift
        for column, options in self.options.items():
            moves = rng.random(count) < 0.2
            points[moves, column] = rng.choice(options, moves.sum())
        return self.snapped(points)

    def serving(self, rng: np.random.Generator, count: int) -> Array:
        """The incumbent's architecture, as far as the ranges allow, at any size and epochs."""
        points = self.sample(rng, count)
        points[:, ARCHITECTURE] = self._serving
        return self.snapped(points)

    def snapped(self, points: Array) -> Array:
        """The nearest points that may be tried. Choices that train alike get the same point."""
        points = points.copy()
        for column, step in ((SIZE, 1), (EPOCHS, 1), (DEPTH, 1), (WIDTH, 1), (KEEP, _KEEP_STEP)):
            values = points[:, column]
            coarse = np.where(values > _WIDTH_STEP, _WIDTH_STEP, 1) if column == WIDTH else step
            rounded = np.round(values / coarse) * coarse
            if column in (WIDTH, KEEP):  # the serving value stays, or nothing could start warm
                rounded = np.where(values == self._serving[column - FAMILY], values, rounded)
            points[:, column] = np.clip(rounded, *self.ranges[column])
        for column, options in self.options.items():
            points[~np.isin(points[:, column], options), column] = options[0]
        if 0 in points[:, DEPTH] and self.incumbent.family:  # every family is then the same model
            linear = points[:, DEPTH] == 0
            points[linear, FAMILY], points[linear, WIDTH] = FAMILIES.index("dense"), 1
        others = points[:, FAMILY] != _CONV
        serves = points[:, FAMILY] == self._serving[0]
        points[others, POOLING] = serves[others] * self._serving[POOLING - FAMILY]
        for column, other in ((EPOCHS, SIZE), (SIZE, EPOCHS)):
            enough = np.ceil(((self._fewest_steps - 1) * self._batch + 1) / points[:, other])
            enough = np.minimum(enough, self.ranges[column].most)
            points[:, column] = np.maximum(points[:, column], enough)
        points[:, STEPS] = np.ceil(points[:, SIZE] * points[:, EPOCHS] / self._batch)
        points[:, WARM] = self.may_warm & (points[:, ARCHITECTURE] == self._serving).all(axis=1)
        return points

    def choice(self, point: Array) -> Choice:
        size, epochs, family, depth, width, pooling = map(int, point[:KEEP])
        if family < 0:
            return Choice(size, epochs)
        keep = float(point[KEEP])
        return Choice(
            size,
            epochs,
            cast(Family, FAMILIES[family]),
            depth,
            width,
            cast(Pooling, POOLINGS[pooling]),
            self._reduction if keep < 1 else "none",
            keep,
        )

    def point(self, choice: Choice) -> Array:
        point = self._row(choice)
        point[WARM] = self.may_warm and choice.architecture == self.incumbent.architecture
        return point

    def measured(self, trial: Trial) -> Array:
        point = self.point(trial.choice)
        point[STEPS] = trial.steps or point[STEPS]
        if trial.state == "done":
            point[WARM] = trial.warm
        return point

    def _row(self, choice: Choice) -> Array:
        size = min(choice.size, max(2, self._pooled))
        steps = math.ceil(size * choice.epochs / self._batch)
        if choice.steps is not None:
            steps = min(steps, _USUAL_STEPS if isinstance(choice.steps, str) else choice.steps)
        family = FAMILIES.index(choice.family) if choice.family else -1
        shape = family, choice.depth, choice.width, POOLINGS.index(choice.pooling), choice.keep
        return np.array([size, choice.epochs, *shape, steps, 0], float)


def alike(points: Array, others: Array, within: float) -> Array:
    """M×N: whether two points are the same network, with the logarithms of their steps `within`."""
    same = (points[:, None, ARCHITECTURE] == others[:, ARCHITECTURE]).all(axis=2)
    return np.asarray(same & (abs(np.log(points[:, None, STEPS] / others[:, STEPS])) < within))


def _choice_of(recipe: Recipe, ground: Ground) -> Choice:
    """The choice that trains as `recipe` does."""
    choice = Choice(recipe.synopsis.size, recipe.training.epochs)
    if choice.apply(recipe).training.steps != recipe.training.steps:
        choice = replace(choice, steps=recipe.training.steps)
    if not recipe.model.built_in:
        return choice
    design = design_for(recipe, ground.schema.layout, len(ground.schema.classes))
    return replace(
        choice,
        family=design.family,
        depth=design.depth,
        width=recipe.model.width if design.depth else 1,
        pooling=design.pooling,
        reduction=design.reduction,
        keep=1.0 if design.reduction == "none" else recipe.synopsis.keep,
    )
