"""Releases of the user's own torch module: first as it is, and then fine-tuned."""

import logging
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from siftline_central.training.class_files import read_classes
from siftline_central.training.export import export
from siftline_central.training.master import Master
from siftline_central.training.own_doubts import find_doubt
from siftline_central.training.retrain import TrainedNetwork, train
from siftline_common.errors import InputError, ReleaseError
from siftline_common.learning.course import Course, Watcher
from siftline_common.learning.fit import repeatable
from siftline_common.learning.own_code import load_weights, make_module
from siftline_common.learning.own_network import OWN_CLASSES, PRETRAINED, OwnNetwork
from siftline_common.learning.settings import Recipe
from siftline_common.learning.trainable import Trainable
from siftline_common.release.manifest import PLAIN, Conduct
from siftline_common.release.runtime import Model
from siftline_common.schema import Array, Schema

logger = logging.getLogger(__name__)


class Adopted(TrainedNetwork):
    """The user's model as it came: not trained, not rounded, and with no thresholds moved."""

    @property
    def served(self) -> Trainable:
        return self.network

    def release(self, number: int, conduct: Conduct = PLAIN) -> bytes:
        try:
            return super().release(number, replace(conduct, offsets=()))
        except ReleaseError as error:
            raise InputError(_unfit(error)) from error


@dataclass(frozen=True)
class OwnLearner:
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
        settings, samples, master = self.recipe.training, course.first, Master.load(weights)
        if self.recipe.model.weights and weights is None and len(samples):
            with repeatable(0, settings.threads):
                network = self._first(schema)
                network.calibrate(samples.inputs)
                if doubt := find_doubt(network, schema.classes, samples):
                    logger.warning("Warning: %s", doubt)
            network.classes = len(schema.classes)
            return Adopted(network, schema, samples.inputs, settings, 0, False, {})

        def start() -> tuple[Trainable, bool]:
            network = self._next(schema, master)
            warm = network is not None
            if network is None:
                network = self._first(schema)
                try:  # now, and not after a training that would be wasted
                    own = Schema(schema.layout, schema.classes[: network.classes])
                    export(network, own, samples.inputs, number=0)
                except ReleaseError as error:
                    raise InputError(_unfit(error)) from error
            network.grow(len(schema.classes), samples)
            return network, warm

        return train(start, master, course, schema, settings, seed, watcher)

    def untrained(self, schema: Schema, examples: Array) -> Adopted:
        """The module as it comes, for a project without labels."""
        settings = self.recipe.training
        with repeatable(0, settings.threads):
            network = self._first(schema)
            network.calibrate(examples)
        return Adopted(network, schema, examples, settings, 0, False, {})

    def _first(self, schema: Schema) -> OwnNetwork:
        settings, classes = self.recipe.model, schema.classes
        if settings.classes:
            classes = read_classes(Path(settings.classes))
            if classes != schema.classes[: len(classes)]:
                raise InputError(
                    f"{settings.classes} lists other classes than this project's releases have, "
                    "or in another order; make a new project for this model"
                )
        module = make_module(settings.name, len(classes))
        network = OwnNetwork(module, schema.layout, len(classes), settings)
        if settings.weights:
            load_weights(module, Path(settings.weights))
        network.settle(trained=bool(settings.weights))
        return network

    def _next(self, schema: Schema, master: Master) -> OwnNetwork | None:
        """None if the last release is of another model, or the code has changed its tensors."""
        if OWN_CLASSES not in master.trained:
            return None
        settings, classes = self.recipe.model, int(master.trained[OWN_CLASSES])
        try:
            module = make_module(settings.name, classes)
        except InputError as error:
            raise InputError(
                f"{error}. Retraining needs the model's code: put it back, or give its new place "
                "as model.name. Sites keep serving meanwhile"
            ) from error
        network = OwnNetwork(module, schema.layout, classes, settings)
        network.settle(trained=bool(master.trained[PRETRAINED]))
        if network.inherit(master.trained):
            return network
        logger.warning("Warning: %s no longer fits the last release; it starts anew", settings.name)
        return None


def _unfit(error: ReleaseError) -> str:
    return (
        f"{error}. A release is a trace of the model's forward, which must use only operations "
        "that ONNX has, and must not branch on the samples' values"
    )
