"""Training a torch network into a release, from the last release's weights."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from siftline_central.training.export import export
from siftline_central.training.master import Master
from siftline_common.errors import InputError
from siftline_common.learning.course import Course, Watcher
from siftline_common.learning.fit import fit, practice_batch, repeatable
from siftline_common.learning.lattice import rounded
from siftline_common.learning.networks import Network
from siftline_common.learning.settings import Recipe, TrainingSettings
from siftline_common.learning.trainable import Trainable, probabilities
from siftline_common.release.manifest import PLAIN, Conduct
from siftline_common.release.runtime import Model
from siftline_common.schema import Array, Schema


@dataclass
class TrainedNetwork:
    network: Trainable
    schema: Schema
    examples: Array
    settings: TrainingSettings
    seed: int
    warm: bool
    base: dict[str, Tensor]  # what the last release served, if `warm`

    def probabilities(self, inputs: Array) -> Array:
        with repeatable(self.seed, self.settings.threads):
            return probabilities(self.network, inputs)

    def release(self, number: int, conduct: Conduct = PLAIN) -> bytes:
        with repeatable(self.seed, self.settings.threads):
            return export(self.served, self.schema, self.examples, number=number, conduct=conduct)

    def weights(self) -> bytes:
        return self.master().save()

    def master(self) -> Master:
        return Master(self.network.state_dict(), self.served.state_dict())

    @functools.cached_property
    def served(self) -> Trainable:
        with repeatable(self.seed, self.settings.threads):
            samples = practice_batch(self.network, self.examples, self.settings, seed=self.seed)
            return rounded(self.network, self.base, samples, self.settings.patch_bits)


@dataclass(frozen=True)
class NetworkLearner:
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
    ) -> TrainedNetwork:
        master = Master.load(weights)

        def start() -> tuple[Trainable, bool]:
            network = Network(schema, self.recipe)
            return network, network.inherit(master.trained)

        return train(start, master, course, schema, self.recipe.training, seed, watcher)


def train(
    start: Callable[[], tuple[Trainable, bool]],
    master: Master,
    course: Course,
    schema: Schema,
    settings: TrainingSettings,
    seed: int,
    watcher: Watcher | None,
) -> TrainedNetwork:
    """`start` gives the network, and whether it took its weights from `master`."""
    if len(course.first) == 0:
        raise InputError("there are no labelled samples to train on")
    seed %= 2**63
    with repeatable(seed, settings.threads):
        network, warm = start()
        if not (warm and course.instead and course.instead(network, course)):
            fit(network, course, settings, seed=seed, warm=warm, watcher=watcher)
    base = master.served if warm else {}
    return TrainedNetwork(network, schema, course.first.inputs, settings, seed, warm, base)
