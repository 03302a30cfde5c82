"""The small network that learns on a frozen backbone's features."""

import torch
from torch import Tensor, nn

from siftline_common.learning.model_settings import AUTO, ModelSettings
from siftline_common.learning.trainable import Manner, Trainable, inherit_weights
from siftline_common.schema import Array, Column, Layout, Sequences, Table

_MANNER = Manner(
    rate=1, warm_rate=1, weight_decay=1, bfloat16=False, augment=False, refit_norms=False
)
_LENGTH = 8.0  # of a typical feature vector after scaling, whatever the backbone


def feature_layout(layout: Layout, features: int) -> Layout:
    """Training treats rows, which drift, apart from other samples. Their features are rows too."""
    if isinstance(layout, Table):
        return Table(tuple(Column(str(place)) for place in range(features)))
    return Sequences((features,))


class Head(Trainable):
    """Linear, unless `model.depth` asks for hidden layers. Its embedding is its input."""

    centre: Tensor
    gain: Tensor

    def __init__(self, layout: Layout, classes: int, settings: ModelSettings) -> None:
        super().__init__(layout, classes, _MANNER)
        (features,) = layout.shape
        self.register_buffer("centre", torch.zeros(features))
        self.register_buffer("gain", torch.zeros(()))
        self.body = nn.Sequential()
        for _ in range(0 if settings.depth == AUTO else int(settings.depth)):
            self.body.extend([nn.Linear(features, 4 * settings.width), nn.ReLU()])
            features = 4 * settings.width
        self.head = nn.Linear(features, classes)
        # Few samples span few directions, and would leave random weights in the others.
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.head(self.body((inputs - self.centre) * self.gain)), inputs

    def calibrate(self, inputs: Array) -> None:
        """Only once: the weights are learnt for it, and a change would cost a patch bytes."""
        if not self.gain:
            features = torch.tensor(inputs)
            self.centre.copy_(features.mean(dim=0))
            length = (features - self.centre).norm(dim=1).mean()
            self.gain.copy_(_LENGTH / length.clamp_min(1e-12))

    def inherit(self, state: dict[str, Tensor]) -> bool:
        return inherit_weights(self, state)
