"""A small network for each layout. Each takes a batch of prepared samples as it is."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from siftline_common.learning.settings import Recipe
from siftline_common.learning.trainable import Manner, Trainable
from siftline_common.schema import Array, Images, Layout, Schema, Sequences, Table, sample_bytes

_CALIBRATION_BYTES = 4 * 2**20
_FINAL_SIDE = 4  # convolutions halve an axis until it is this short
_LARGE_SIDE = 56
_FARTHEST = 1e4  # in spreads from the centre; it keeps infinities out of the network
_MANNERS = {
    # A shorter way from the last release learns as much, and rounds more closely. The other
    # networks are small enough to round closely at the whole rate, and tables drift.
    Images: Manner(warm_rate=0.6),
    Sequences: Manner(),
    # Augmentation does little for rows, so decay must hold them instead. The network is too small
    # to gain from bfloat16, and its numbers would lose digits.
    Table: Manner(weight_decay=1.0, bfloat16=False),
}


class Network(Trainable):
    """Prepared samples to (logits, embedding), through `encoder`, `body` and `head`."""

    def __init__(self, schema: Schema, recipe: Recipe) -> None:
        layout, width = schema.layout, recipe.model.width
        super().__init__(layout, len(schema.classes), _MANNERS[type(layout)])
        self.encoder: _Pixels | _Cells | _Signals
        match layout:
            case Images():
                self.encoder = _Pixels(math.prod(layout.shape[2:]))
                self.body, features = _image_body(layout, width)
            case Sequences():
                self.encoder = _Signals(math.prod(layout.shape[1:]))
                self.body, features = _sequence_body(layout, width)
            case Table():
                self.encoder = _Cells(layout)
                self.body, features = _table_body(self.encoder.features, width)
        self.head = nn.Linear(features, len(schema.classes))

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        embedding = self.body(self.encoder(inputs))
        return self.head(embedding), embedding

    def calibrate(self, inputs: Array) -> None:
        """Measure what the encoder standardises by, on an evenly spaced part of `inputs`."""
        self.encoder.calibrate(_thinned(inputs, self.layout))

    def inherit(self, state: dict[str, Tensor]) -> bool:
        """Take an earlier network's weights, if it differs only by having fewer classes."""
        own = self.state_dict()
        if own.keys() != state.keys():
            return False
        state = dict(state)
        for name in ("head.weight", "head.bias"):
            if state[name].shape[1:] == own[name].shape[1:]:
                state[name] = torch.cat([state[name], own[name][len(state[name]) :]])
        if any(state[name].shape != own[name].shape for name in own):
            return False
        self.load_state_dict(state)
        return True


def _thinned(inputs: Array, layout: Layout) -> Array:
    most = max(16, _CALIBRATION_BYTES // sample_bytes(layout))
    return inputs[:: math.ceil(len(inputs) / most)]


class _Pixels(nn.Module):
    """N×H×W[×C] to centred N×C×H×W, which stays channels-last in memory."""

    centre: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(channels))

    def calibrate(self, inputs: Array) -> None:
        means = inputs.reshape(-1, len(self.centre)).mean(axis=0)
        self.centre.copy_(torch.from_numpy(means.round()))  # whole, so it seldom needs a patch

    def forward(self, inputs: Tensor) -> Tensor:
        pixels = inputs.float() if inputs.dim() == 4 else inputs.float().unsqueeze(3)
        return ((pixels - self.centre) / 64).permute(0, 3, 1, 2)


class _Numbers(nn.Module):
    """Standardises the last axis, and appends a flag for each value that is missing.

    Medians keep a few wild values from flattening the rest. The logarithm keeps values far outside
    the calibrated range in order, without letting them swamp the other columns.
    """

    centre: Tensor
    spread: Tensor

    def __init__(self, columns: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(columns))
        self.register_buffer("spread", torch.ones(columns))

    def calibrate(self, values: Array) -> None:
        for index in range(len(self.centre)):
            column = values[..., index]
            self.centre[index], self.spread[index] = _centre_and_spread(column[np.isfinite(column)])

    def forward(self, values: Tensor) -> Tensor:
        missing = values.isnan()
        scores = (torch.where(missing, self.centre, values) - self.centre) / self.spread
        scores = scores.clamp(-_FARTHEST, _FARTHEST)
        return torch.cat([2 * scores.sign() * (scores.abs() / 2).log1p(), missing.float()], dim=-1)


def _centre_and_spread(values: Array) -> tuple[float, float]:
    if len(values) == 0:
        return 0.0, 1.0
    values = values.astype(np.float64)
    centre = float(np.median(values))
    # Ties are left out, or a column that is mostly zero would have no spread.
    distances = np.abs(values[values != centre] - centre)
    spread = 1.5 * float(np.median(distances)) if len(distances) else max(abs(centre), 1.0)
    limits = np.finfo(np.float32)
    return centre, min(max(spread, float(limits.tiny)), float(limits.max))


class _Signals(_Numbers):
    """N×T×C to N×2C×T."""

    def calibrate(self, values: Array) -> None:
        super().calibrate(values.reshape(-1, len(self.centre)))

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values if values.dim() == 3 else values.unsqueeze(2)).transpose(1, 2)


class _Cells(nn.Module):
    """Rows to standardised numbers and one-hot categories. An unknown category is all zeros."""

    numeric: Tensor
    owners: Tensor
    codes: Tensor

    def __init__(self, layout: Table) -> None:
        super().__init__()
        columns = list(enumerate(layout.columns))
        numeric = [i for i, column in columns if column.categories is None]
        pairs = [(i, code) for i, column in columns for code in range(len(column.categories or ()))]
        self.numbers = _Numbers(len(numeric))
        self.features = 2 * len(numeric) + len(pairs)
        self.register_buffer("numeric", torch.tensor(numeric, dtype=torch.long))
        self.register_buffer("owners", torch.tensor([i for i, _ in pairs], dtype=torch.long))
        self.register_buffer("codes", torch.tensor([code for _, code in pairs], dtype=torch.float))

    def calibrate(self, rows: Array) -> None:
        self.numbers.calibrate(rows[:, self.numeric.numpy()])

    def forward(self, rows: Tensor) -> Tensor:
        parts = []
        if self.numeric.shape != (0,):
            parts.append(self.numbers(rows.index_select(1, self.numeric)))
        if self.owners.shape != (0,):
            parts.append((rows.index_select(1, self.owners) == self.codes).float())
        return torch.cat(parts, dim=1)


class _Mean(nn.Module):
    """The mean over every position, N×C×... to N×C."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.mean(dim=tuple(range(2, maps.dim())))


def _image_body(layout: Images, width: int) -> tuple[nn.Sequential, int]:
    layers: list[nn.Module] = []
    rows, columns = layout.shape[:2]
    channels = math.prod(layout.shape[2:])

    def convolve(outputs: int, kernel: int, stride: tuple[int, int]) -> None:
        nonlocal rows, columns, channels
        convolution = nn.Conv2d(channels, outputs, kernel, stride, kernel // 2, bias=False)
        layers.extend([convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)])
        rows, columns = math.ceil(rows / stride[0]), math.ceil(columns / stride[1])
        channels = outputs

    def halving(above: int) -> tuple[int, int]:
        return 1 + (rows > above), 1 + (columns > above)

    # Layers at full resolution cost most and add least, so the first one strides.
    stem = [1 if side < 16 else 2 if side < _LARGE_SIDE else 4 for side in (rows, columns)]
    convolve(2 * width, 5, (stem[0], stem[1]))
    convolve(2 * width, 3, halving(2 * _FINAL_SIDE))
    convolve(3 * width, 3, (1, 1))
    convolve(3 * width, 3, halving(_FINAL_SIDE))
    while max(rows, columns) > _FINAL_SIDE:
        convolve(3 * width, 3, halving(_FINAL_SIDE))
    # A small image is usually a crop, where the place of a feature says much. In a large one it
    # says little, and weights for each place would overfit.
    if max(layout.shape[:2]) >= _LARGE_SIDE:
        return nn.Sequential(*layers, _Mean()), channels
    return nn.Sequential(*layers, nn.Flatten()), channels * rows * columns


def _sequence_body(layout: Sequences, width: int) -> tuple[nn.Sequential, int]:
    layers: list[nn.Module] = []
    length, channels = layout.shape[0], 2 * math.prod(layout.shape[1:])
    depth = max(2, math.ceil(math.log2(length / (4 * _FINAL_SIDE))))
    for level in range(depth):
        outputs = (4 if level == depth - 1 else 2) * width
        convolution = nn.Conv1d(channels, outputs, 5, 2 if length > 16 else 1, 2, bias=False)
        layers += [convolution, nn.BatchNorm1d(outputs), nn.ReLU(inplace=True)]
        length, channels = math.ceil(length / 2), outputs
    return nn.Sequential(*layers, _Mean()), channels


def _table_body(features: int, width: int) -> tuple[nn.Sequential, int]:
    hidden = 4 * width
    layers = [nn.Linear(features, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU()]
    return nn.Sequential(*layers), hidden
