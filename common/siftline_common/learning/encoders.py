"""The first part of a network: prepared samples to standardised floats, channels first."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from siftline_common.learning.shapes import no_network
from siftline_common.schema import Array, Clips, Images, Layout, Sequences, Table

_PIXEL_SPREAD = 64
_VACANT, _FEWEST = -1, 2  # a code that no category has, and the rows that make a category
_FARTHEST = 1e4  # in spreads from the centre; it keeps infinities out of the network


def encoder_for(layout: Layout) -> "Pixels | Signals | Cells":
    """Its output for one sample has the shape that `shapes.encoded_shape` gives."""
    match layout:
        case Images():
            return Pixels(math.prod(layout.shape[2:]))
        case Clips():
            return Frames(layout.shape[3])
        case Sequences():
            return Signals(math.prod(layout.shape[1:]))
        case Table():
            return Cells(layout)
    raise no_network(layout)


class Pixels(nn.Module):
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
        # onnxruntime starts a loop for each run of the last axis, so channels must not be last.
        return (pixels.permute(0, 3, 1, 2) - self.centre[:, None, None]) / _PIXEL_SPREAD


class Frames(Pixels):
    """N×T×H×W×C to centred N×C×T×H×W, also channels-last."""

    def forward(self, inputs: Tensor) -> Tensor:
        pixels = inputs.float().permute(0, 4, 1, 2, 3)
        return (pixels - self.centre[:, None, None, None]) / _PIXEL_SPREAD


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


class Signals(_Numbers):
    """N×T×C to N×2C×T."""

    def calibrate(self, values: Array) -> None:
        super().calibrate(values.reshape(-1, len(self.centre)))

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values if values.dim() == 3 else values.unsqueeze(2)).transpose(1, 2)


class Cells(nn.Module):
    """Rows to standardised numbers and one-hot categories. An unknown category is all zeros."""

    numeric: Tensor
    owners: Tensor
    codes: Tensor

    def __init__(self, layout: Table) -> None:
        super().__init__()
        columns = list(enumerate(layout.columns))
        numeric = [i for i, column in columns if column.categories is None]
        pairs = [(i, code) for i, column in columns for code in range(len(column.categories or ()))]
        pairs += [(i, _VACANT) for i, column in columns for _ in range(column.room)]
        self.numbers = _Numbers(len(numeric))
        self.register_buffer("numeric", torch.tensor(numeric, dtype=torch.long))
        self.register_buffer("owners", torch.tensor([i for i, _ in pairs], dtype=torch.long))
        self.register_buffer("codes", torch.tensor([code for _, code in pairs], dtype=torch.float))

    def calibrate(self, rows: Array) -> None:
        self.numbers.calibrate(rows[:, self.numeric.numpy()])
        # An open column's commonest new categories take its vacant inputs, and keep them.
        for place in self.owners[self.codes == _VACANT].unique().tolist():
            cells, own = rows[:, place], self.owners == place
            new = cells[~np.isnan(cells) & ~np.isin(cells, self.codes[own].numpy())]
            codes, counts = np.unique(new, return_counts=True)
            codes = codes[np.argsort(-counts, kind="stable")[: (counts >= _FEWEST).sum()]]
            vacant = (own & (self.codes == _VACANT)).nonzero()[: len(codes), 0]
            self.codes[vacant] = torch.from_numpy(codes[: len(vacant)])

    def forward(self, rows: Tensor) -> Tensor:
        parts = []
        if self.numeric.shape != (0,):
            parts.append(self.numbers(rows.index_select(1, self.numeric)))
        if self.owners.shape != (0,):
            parts.append((rows.index_select(1, self.owners) == self.codes).float())
        return torch.cat(parts, dim=1)
