"""Any run of frames as a clip of one shape."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from siftline_common.errors import InputError
from siftline_common.samples.images import prepare_image
from siftline_common.schema import Array, Images

_ONE_THING = str, bytes, bytearray, memoryview, os.PathLike, Image.Image, Mapping
_MOST_CHANNELS = 4


def prepare_clip(sample: object, shape: tuple[int, ...]) -> Array:
    """Frames are left out or repeated evenly, never blended, and only those kept are decoded."""
    frames = _frames(sample, shape)
    if len(frames) == 0:
        raise InputError("this clip has no frames")
    places = evenly(len(frames), shape[0])
    clip = np.empty(shape, np.uint8)
    for place in np.unique(places).tolist():
        try:
            clip[places == place] = prepare_image(frames[place], Images(shape[1:]))
        except InputError as error:
            raise InputError(f"frame {place}: {error}") from None
    return clip


def evenly(frames: int, wanted: int) -> Array:
    """The frame at the middle of each of `wanted` equal spans.

    >>> evenly(9, 3).tolist(), evenly(2, 4).tolist()
    ([1, 4, 7], [0, 0, 1, 1])
    """
    return (2 * np.arange(wanted) + 1) * frames // (2 * wanted)


def _frames(sample: object, shape: tuple[int, ...]) -> Any:
    expected = "a clip is a T×H×W×C array or a list of frames"
    if isinstance(sample, _ONE_THING) or not isinstance(sample, Iterable):
        raise InputError(f"{expected}, not this {type(sample).__name__}")
    if not hasattr(sample, "__array__"):
        return list(sample)
    frames = np.asarray(sample)
    if frames.ndim == 1 and frames.dtype.kind not in "biuf":
        return frames.tolist()
    # Each line of one colour image would pass for a grey frame that is three pixels wide.
    one_image = frames.ndim == 3 and frames.shape[2] <= _MOST_CHANNELS < shape[2]
    if one_image or frames.ndim not in (3, 4):
        raise InputError(f"{expected}; this one has the shape {frames.shape}")
    return frames
