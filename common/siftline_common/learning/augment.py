"""Random changes that keep a sample's class. Each sample of a batch gets its own."""

import math

import torch
from torch import Generator, Tensor
from torch.nn import functional

from siftline_common.schema import Clips, Images, Layout, Sequences, Sparse, Table

_SHIFT = 0.06  # of each side
_TURN_RADIANS = math.radians(10)
_ZOOM = 0.1
_GAIN = 0.15
_BLANKS = 0.02


def augment(batch: Tensor, layout: Layout, generator: Generator, *, flips: bool) -> Tensor:
    """A changed float copy of a batch of prepared samples, of the same shape."""
    match layout:
        case Images():
            return _warp(batch, generator, flips)
        case Clips():
            # As channels of one image, all frames get the same warp, which adds no motion.
            return _warp(batch.movedim(1, 3), generator, flips).movedim(3, 1)
        case Sequences():
            return _blank(_amplify(batch, generator), generator)
        case Table() | Sparse():
            return _blank(batch, generator)


def _uniform(limit: float, generator: Generator, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(-limit, limit, generator=generator)


def _blank(batch: Tensor, generator: Generator) -> Tensor:
    """Sites will meet missing values even where the stored samples have none."""
    return batch.masked_fill(torch.rand(batch.shape, generator=generator) < _BLANKS, math.nan)


def _amplify(batch: Tensor, generator: Generator) -> Tensor:
    """Scale each channel about its own mean, as scaling a large offset would drown the signal."""
    means = batch.nanmean(dim=1, keepdim=True)
    return batch + (batch - means) * _uniform(_GAIN, generator, *means.shape)


def _warp(batch: Tensor, generator: Generator, flips: bool) -> Tensor:
    count, rows, columns = batch.shape[:3]
    turn = _uniform(_TURN_RADIANS, generator, count)
    zoom = 1 + _uniform(_ZOOM, generator, count, 1, 2)
    if flips:
        zoom[:, :, 0] *= 2 * torch.randint(2, (count, 1), generator=generator) - 1
    # The grid runs from -1 to 1 along both sides, so a true rotation needs their ratio.
    cos, sin, ratio = turn.cos(), turn.sin(), rows / columns
    linear = torch.stack([cos, sin / ratio, -sin * ratio, cos], dim=1).view(count, 2, 2) * zoom
    shift = _uniform(2 * _SHIFT, generator, count, 1, 2)
    centres = torch.cartesian_prod(_pixel_centres(rows), _pixel_centres(columns)).flip(1)
    grid = (centres @ linear + shift).view(count, rows, columns, 2)
    pixels = batch.reshape(count, rows, columns, -1).permute(0, 3, 1, 2).float()
    warped = functional.grid_sample(pixels, grid, padding_mode="border", align_corners=False)
    return warped.permute(0, 2, 3, 1).reshape(batch.shape)


def _pixel_centres(side: int) -> Tensor:
    return (2 * torch.arange(side) + 1) / side - 1
