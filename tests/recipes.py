"""Recipes from flat options, and one training from arrays to a release."""

from siftline_central.training.learners import learner_for
from siftline_common.learning.course import Course
from siftline_common.learning.model_settings import ModelSettings
from siftline_common.learning.settings import Recipe, SynopsisSettings, TrainingSettings


def recipe(**options):
    """Each option goes to the first of [model], [synopsis] and [training] that has it."""
    sections = [
        kind(**{key: options.pop(key) for key in kind.__struct_fields__ if key in options})
        for kind in (ModelSettings, SynopsisSettings)
    ]
    return Recipe(*sections, TrainingSettings(**options))


def train_release(inputs, targets, schema, recipe, *, number=1, seed=0, weights=None):
    """The ONNX file, and the master weights."""
    course = Course.whole(inputs, targets)
    learnt = learner_for(recipe).learn(course, schema, seed=seed, weights=weights)
    return learnt.release(number), learnt.weights()
