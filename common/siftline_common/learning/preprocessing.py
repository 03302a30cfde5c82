"""From prepared samples to what a user's model or a backbone takes, as `[model]` declares it."""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.nn import functional

from siftline_common.errors import InputError
from siftline_common.learning.model_settings import AUTO, ModelSettings
from siftline_common.samples.images import covering
from siftline_common.schema import Array, Layout, Table

_LUMA = (0.299, 0.587, 0.114)  # as Pillow makes grey


def has_pixels(layout: Layout) -> bool:
    return layout.dtype == np.uint8


def readings(settings: ModelSettings, layout: Layout) -> Iterator[ModelSettings]:
    """What "auto" may mean for the channels' place and the colour, the likeliest first."""
    pixels = has_pixels(layout)
    if not pixels and (settings.sides or settings.crop or settings.colour != AUTO):
        raise InputError("model.size, model.crop and model.colour are for images only")
    places = ("first", "last") if pixels else ("last", "first")
    for place in places if settings.channels == AUTO else (settings.channels,):
        for colour in (AUTO, "rgb", "grey") if pixels else (AUTO,):
            if colour == AUTO or settings.colour == AUTO:
                chosen = settings.colour if colour == AUTO else colour
                yield replace(settings, channels=place, colour=chosen)


class Preprocessing(nn.Module):
    """Colour, crop and size, then (value × scale − mean) / std, then the channels' place.

    Without declarations, that is torchvision's ToTensor for pixels, and nothing for other values.
    """

    fills: Tensor
    scale: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, layout: Layout, settings: ModelSettings) -> None:
        super().__init__()
        pixels = has_pixels(layout)
        self.fills_missing = not pixels
        self._lacks_channels = len(layout.shape) == 2 and pixels
        self._first = settings.channels == "first" or (settings.channels == AUTO and pixels)
        shape = (*layout.shape, 1) if self._lacks_channels else layout.shape
        self.picture = _Picture(shape[-3:], settings) if pixels else None
        channels = self.picture.channels if self.picture else shape[-1]
        self.register_buffer("fills", torch.zeros(channels))

        def declare(key: Literal["scale", "mean", "std"], usual: float) -> None:
            numbers = settings.numbers(key) or (usual,)
            if len(numbers) not in (1, channels):
                kind = "column" if isinstance(layout, Table) else "channel"
                raise InputError(
                    f"model.{key} has {len(numbers)} numbers; give one, or one for each {kind} "
                    f"({channels})"
                )
            self.register_buffer(key, torch.tensor(numbers), persistent=False)

        declare("scale", 1 / 255 if pixels else 1.0)
        declare("mean", 0.0)
        declare("std", 1.0)

    def calibrate(self, inputs: Array) -> None:
        """A missing value will stand as a median that occurs, and so as a valid category."""
        if self.fills_missing:
            values = torch.tensor(inputs.reshape(-1, len(self.fills)))
            self.fills.copy_(values.nanmedian(dim=0).values.nan_to_num())

    def forward(self, inputs: Tensor) -> Tensor:
        values = inputs.float()
        if self.picture:
            values = self.picture(values.unsqueeze(3) if self._lacks_channels else values)
        elif self.fills_missing:
            values = torch.where(values.isnan(), self.fills, values)
        values = (values * self.scale - self.mean) / self.std
        last = values.dim() - 1
        return values.permute(0, last, *range(1, last)) if self._first else values


class _Picture(nn.Module):
    """…×H×W×C pixels in another colour and size, rounded at each step as Pillow rounds them."""

    mix: Tensor | None

    def __init__(self, shape: tuple[int, ...], settings: ModelSettings) -> None:
        super().__init__()
        height, width, channels = shape
        mix = _colour_mix(channels, settings.colour)
        self.channels = channels if mix is None else mix.shape[1]
        self.register_buffer("mix", mix, persistent=False)
        rows, columns = settings.sides or (height, width)
        whole = rows, columns
        if settings.crop:
            whole = covering((height, width), settings.before_crop(whole))
        self.across = _Axis(-2, width, whole[1], columns)
        self.down = _Axis(-3, height, whole[0], rows)

    def forward(self, pixels: Tensor) -> Tensor:
        if self.mix is not None:
            pixels = (pixels @ self.mix + 0.5).floor()
        sized: Tensor = self.down(self.across(pixels))
        return sized


def _colour_mix(channels: int, colour: str) -> Tensor | None:
    """Channels × those that the model takes, or None if they are the same. Alpha is left out."""
    if colour == AUTO or (colour, channels) in (("grey", 1), ("rgb", 3)):
        return None
    mix = torch.zeros(channels, 1 if colour == "grey" else 3)
    if channels < 3:
        mix[0] = 1
    elif colour == "grey":
        mix[:3, 0] = torch.tensor(_LUMA)
    else:
        mix[:3] = torch.eye(3) if colour == "rgb" else torch.eye(3).flip(0)
    return mix


class _Axis(nn.Module):
    """Scales an axis from `length` to `scaled`, and keeps `kept` in the middle.

    By a matrix, as the exporter has no resize that smooths like Pillow's.
    """

    matrix: Tensor | None

    def __init__(self, axis: int, length: int, scaled: int, kept: int) -> None:
        super().__init__()
        self._axis, self._start, self._kept = axis, round((scaled - kept) / 2), kept
        self._is_cropped = scaled != kept
        matrix = None
        if scaled != length:
            matrix = functional.interpolate(
                torch.eye(length)[None, None], (length, scaled), mode="bilinear", antialias=True
            )[0, 0, :, self._start : self._start + kept].contiguous()
        self.register_buffer("matrix", matrix, persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        axis = pixels.dim() + self._axis
        if self.matrix is not None:
            return (pixels.transpose(axis, -1) @ self.matrix + 0.5).floor().transpose(axis, -1)
        return pixels.narrow(axis, self._start, self._kept) if self._is_cropped else pixels
