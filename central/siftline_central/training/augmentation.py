"""Whether to train on mirrored images or clips, decided on held-out samples.

Comparing a training with flips against one without would cost two trainings, and the point or two
between them would drown in the noise of a short one. So this tests what makes flips help: that a
mirror image looks like a sample of the same class. One network learns briefly without flips. If it
knows held-out images nearly as well in a mirror, flips are free samples.
"""

import numpy as np
from msgspec.structs import replace

from siftline_central.training.retrain import NetworkLearner
from siftline_common.learning.course import Course
from siftline_common.learning.model_settings import ModelSettings
from siftline_common.learning.settings import Recipe
from siftline_common.schema import Array, Clips, Images, Schema

_STEPS = 120
_MOST_SAMPLES = 3000
_FEWEST_HELD_OUT = 20
_TOLERANCE = 1 / 3  # the part of what was learnt that a mirror may undo


def flips_help(inputs: Array, targets: Array, schema: Schema, recipe: Recipe, seed: int) -> bool:
    """Whether mirroring left to right keeps the class of these samples. False if in doubt."""
    seed %= 2**63
    rows = np.random.default_rng(seed).permutation(len(inputs))[:_MOST_SAMPLES]
    held, taught = np.split(rows, [len(rows) // 3])
    if not isinstance(schema.layout, Images | Clips) or len(held) < _FEWEST_HELD_OUT:
        return False
    brief = Recipe(
        ModelSettings(width=recipe.model.width),
        training=replace(recipe.training, steps=_STEPS, flips=False),
    )
    course = Course.whole(inputs[taught], targets[taught])
    learnt = NetworkLearner(brief).learn(course, schema, seed=seed, weights=None)
    across = 3 if isinstance(schema.layout, Clips) else 2
    plain, mirrored = map(learnt.probabilities, (inputs[held], np.flip(inputs[held], across)))
    return _mirror_is_harmless(plain, mirrored, targets[held])


def _mirror_is_harmless(plain: Array, mirrored: Array, targets: Array) -> bool:
    own = np.arange(len(targets)), targets
    learnt = plain[own] - plain.mean(axis=0)[targets]  # beyond a guess that ignores the image
    undone = plain[own] - mirrored[own]
    spare = _TOLERANCE * learnt - undone
    if not (_surely_positive(learnt, 3) and _surely_positive(spare, 2)):
        return False
    # A left and a right arrow among forty other signs hardly move the mean, so any class may veto.
    return not any(_surely_positive(-spare[targets == k], 3) for k in np.unique(targets))


def _surely_positive(values: Array, errors: float) -> bool:
    """Whether the mean is this many standard errors above zero."""
    count = len(values)
    return count >= 5 and bool(values.mean() > errors * values.std(ddof=1) / np.sqrt(count))
