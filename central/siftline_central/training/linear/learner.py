"""The family as a job or a trial sees it."""

from dataclasses import dataclass

from siftline_central.training.linear.passes import Task
from siftline_central.training.linear.sparse import TrainedSparse, learn_sparse
from siftline_central.training.linear.tables import learn_table
from siftline_central.training.master import Master
from siftline_central.training.retrain import TrainedNetwork
from siftline_common.errors import InputError
from siftline_common.learning.course import Course, Watcher
from siftline_common.learning.settings import Recipe
from siftline_common.release.runtime import Model
from siftline_common.schema import Schema, Sparse


@dataclass(frozen=True)
class LinearLearner:
    recipe: Recipe

    def load(self, onnx: bytes) -> Model:
        return Model(onnx)

    def learn(
        self,
        course: Course,
        schema: Schema,
        *,
        seed: int,
        weights: bytes | None,
        watcher: Watcher | None = None,
    ) -> TrainedSparse | TrainedNetwork:
        if len(course.first) == 0:
            raise InputError("there are no labelled samples to train on")
        learn = learn_sparse if isinstance(schema.layout, Sparse) else learn_table
        return learn(Task(self.recipe, course, schema, seed % 2**63, watcher), Master.load(weights))
