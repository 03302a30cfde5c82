"""Training a torch network into a release, from the last release's weights."""

import functools
import json
from dataclasses import dataclass

import safetensors.torch
from torch import Tensor

from siftline_central.training.export import export
from siftline_common.errors import InputError, SiftlineError
from siftline_common.learning.course import Course, Watcher
from siftline_common.learning.fit import fit, practice_batch, repeatable
from siftline_common.learning.lattice import rounded
from siftline_common.learning.networks import Network
from siftline_common.learning.settings import Recipe, TrainingSettings
from siftline_common.learning.trainable import Trainable, probabilities
from siftline_common.release.manifest import PLAIN, Conduct
from siftline_common.release.runtime import Model
from siftline_common.schema import Array, Schema

WEIGHTS_FORMAT = "2"
_FORMAT_KEY = "siftline_format"
_SERVED = "served."  # before the names of the rounded tensors, which the release holds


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
        return _save(self.network, self.served)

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

    def build(self, schema: Schema) -> Trainable:
        return Network(schema, self.recipe)

    def learn(
        self,
        course: Course,
        schema: Schema,
        *,
        seed: int,
        weights: bytes | None,
        watcher: Watcher | None = None,
    ) -> TrainedNetwork:
        if len(course.first) == 0:
            raise InputError("there are no labelled samples to train on")
        seed, settings = seed % 2**63, self.recipe.training
        with repeatable(seed, settings.threads):
            network = self.build(schema)
            trained, base = ({}, {}) if weights is None else _load(weights)
            # Training goes on from the unrounded weights, so the errors of rounding do not add up.
            warm = network.inherit(trained)
            fit(network, course, settings, seed=seed, warm=warm, watcher=watcher)
        examples = course.first.inputs
        return TrainedNetwork(network, schema, examples, settings, seed, warm, base if warm else {})


def _save(trained: Trainable, served: Trainable) -> bytes:
    both = trained.state_dict() | served.state_dict(prefix=_SERVED)
    state = {name: tensor.contiguous() for name, tensor in both.items()}
    # One key only: safetensors writes several in an order that changes from run to run.
    return safetensors.torch.save(state, metadata={_FORMAT_KEY: WEIGHTS_FORMAT})


def _load(weights: bytes) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The state of the trained network, and of the served one."""
    try:
        state = safetensors.torch.load(weights)
    except safetensors.SafetensorError as error:
        raise SiftlineError(f"the stored weights are damaged: {error}") from error
    # The library reads metadata only from files. It is in the JSON that follows an 8-byte length.
    header = json.loads(weights[8 : 8 + int.from_bytes(weights[:8], "little")])
    found = (header.get("__metadata__") or {}).get(_FORMAT_KEY)
    if found != WEIGHTS_FORMAT:
        raise SiftlineError(
            f"the stored weights have format {found}, and this Siftline reads {WEIGHTS_FORMAT}"
        )
    served = {n.removeprefix(_SERVED): state.pop(n) for n in list(state) if n.startswith(_SERVED)}
    return state, served
