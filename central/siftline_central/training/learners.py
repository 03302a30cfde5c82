"""What a job or a trial needs of any kind of model, and the learner for a recipe."""

from pathlib import Path
from typing import Protocol

from siftline_central.training.backbones import BackboneLearner
from siftline_central.training.linear.learner import LinearLearner
from siftline_central.training.own_model import OwnLearner
from siftline_central.training.retrain import NetworkLearner
from siftline_common.learning.course import Course, Watcher
from siftline_common.learning.settings import Recipe
from siftline_common.release.manifest import PLAIN, Conduct
from siftline_common.release.runtime import Model
from siftline_common.schema import Array, Schema


class Learnt(Protocol):
    @property
    def warm(self) -> bool:
        """Whether it went on from the weights that it was given."""

    def probabilities(self, inputs: Array) -> Array:
        """N×classes, before any rounding."""

    def release(self, number: int, conduct: Conduct = PLAIN) -> bytes:
        """A checked ONNX file."""

    def weights(self) -> bytes:
        """The master copy, for the next training."""


class Learner(Protocol):
    def load(self, onnx: bytes) -> Model:
        """One of the project's releases, ready to run on many samples."""

    def learn(
        self,
        course: Course,
        schema: Schema,
        *,
        seed: int,
        weights: bytes | None,
        watcher: Watcher | None = None,
    ) -> Learnt:
        """Go on from `weights`, unless they are of another model. The same arguments give the same
        result on one machine, if the time limit is not reached."""


def learner_for(recipe: Recipe, folder: Path | None = None) -> Learner:
    """`folder` is the project's, where a learner may keep what saves it work."""
    if recipe.model.is_linear:
        return LinearLearner(recipe)
    if recipe.model.built_in:
        return NetworkLearner(recipe)
    return OwnLearner(recipe) if recipe.model.is_own else BackboneLearner(recipe, folder)
