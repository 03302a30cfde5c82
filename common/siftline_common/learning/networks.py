"""The built-in networks. Each takes a batch of prepared samples as it is."""

import math
from dataclasses import astuple, replace

import torch
from torch import Tensor, nn

from siftline_common.learning.bodies import body_for
from siftline_common.learning.encoders import encoder_for
from siftline_common.learning.reductions import reducer_for
from siftline_common.learning.settings import Recipe
from siftline_common.learning.shapes import RECURRENT, Design, design_for, encoded_shape
from siftline_common.learning.trainable import Manner, Trainable, inherit_weights
from siftline_common.schema import (
    Array,
    Clips,
    Images,
    Layout,
    Schema,
    Sequences,
    Table,
    sample_bytes,
)

_CALIBRATION_BYTES = 4 * 2**20
_MANNERS = {
    # A shorter way from the last release learns as much, and rounds more closely. The other
    # networks are small enough to round closely at the whole rate, and tables drift.
    Images: Manner(warm_rate=0.6),
    Clips: Manner(warm_rate=0.6),
    Sequences: Manner(),
    # Augmentation does little for rows, so decay must hold them instead. The network is too small
    # to gain from bfloat16, and its numbers would lose digits.
    Table: Manner(weight_decay=1.0, bfloat16=False),
}


class Network(Trainable):
    """Prepared samples to (logits, embedding), through `encoder`, `body` and `head`."""

    def __init__(self, schema: Schema, recipe: Recipe) -> None:
        layout, classes = schema.layout, len(schema.classes)
        design = design_for(recipe, layout, classes)
        super().__init__(layout, classes, _manner(layout, design))
        self.encoder = encoder_for(layout)
        layers, features = body_for(layout, design, recipe.model.width)
        if design.reduction != "none":
            layers.insert(0, reducer_for(design, encoded_shape(layout)))
        self.body = nn.Sequential(*layers)
        self.head = nn.Linear(features, classes)
        # Two designs can have tensors of the same names and shapes, so the weights say whose they
        # are. Those that do not say are the default design's.
        if design != design_for(Recipe(), layout):
            self.register_buffer("design", torch.tensor(list(repr(astuple(design)).encode())))

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        embedding = self.body(self.encoder(inputs))
        return self.head(embedding), embedding

    def calibrate(self, inputs: Array) -> None:
        """Measure what the encoder standardises by, on an evenly spaced part of `inputs`."""
        self.encoder.calibrate(_thinned(inputs, self.layout))

    def inherit(self, state: dict[str, Tensor]) -> bool:
        """Take an earlier network's weights, if it differs only by having fewer classes."""
        own, theirs = (each.get("design", torch.empty(0)) for each in (self.state_dict(), state))
        return own.tolist() == theirs.tolist() and inherit_weights(self, state)


def _manner(layout: Layout, design: Design) -> Manner:
    manner = _MANNERS[type(layout)]
    if design.family not in RECURRENT:
        return manner
    # Muon does not step recurrent weights, and AdamW needs a higher rate to keep up. Only the
    # convolutions before a clip's recurrent layers are large enough to gain from bfloat16.
    return replace(
        manner,
        rate=2 * manner.rate,
        warm_rate=2 * manner.warm_rate,
        clip=1.0,
        bfloat16=isinstance(layout, Clips),
    )


def _thinned(inputs: Array, layout: Layout) -> Array:
    most = max(16, _CALIBRATION_BYTES // sample_bytes(layout))
    return inputs[:: math.ceil(len(inputs) / most)]
