"""Which network a recipe means for a layout, and its sizes. This module does not import torch.

A *shape* here is that of one encoded sample, channels first: C×H×W for an image, C×T×H×W for a
clip, 2C×T for a sequence, and features for a row.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice

from siftline_common.errors import InputError
from siftline_common.learning.model_settings import FAMILIES
from siftline_common.learning.settings import Recipe
from siftline_common.schema import Clips, Images, Layout, Sequences, Table, plural

Shape = tuple[int, ...]

RECURRENT = ("rnn", "lstm", "gru")
MOST_WEIGHTS = 4_000_000  # in a first layer that grows with the sample
HIDDEN = 4  # units of a dense or recurrent layer, in widths
LARGE_SIDE = 56

_FINAL_SIDE = 4  # convolutions halve a picture's side until it is this short
_FINAL_LENGTH = 16  # and a signal until this
_PICTURE_LAYERS = 4  # at least
_MOST_STEPS = 10  # a recurrent layer's cost on a CPU is in its steps, far more than in their size
_SPECTRUM_BLOCK = 32
_PROJECTION_BLOCK = 64
_REDUCTIONS: dict[type, tuple[str, ...]] = {
    Images: ("shrink",),
    Clips: ("shrink",),
    Sequences: ("spectrum",),
    Table: ("projection", "hashing"),
}


@dataclass(frozen=True)
class Design:
    """Equal for two recipes that build the same network: what has no effect has its default."""

    family: str
    depth: int
    pooling: str
    reduction: str
    shape: Shape  # after the reduction


@dataclass(frozen=True)
class Convolution:
    """One layer. `outputs` is in widths, and `sides` are those of its output."""

    outputs: int
    kernel: Shape
    stride: Shape
    sides: Shape


def families_for(layout: Layout) -> tuple[str, ...]:
    """The families that are worth a search, the default first. Any other builds too."""
    match layout:
        case Images():
            return ("conv",) if max(layout.shape[:2]) >= LARGE_SIDE else ("conv", "dense", "gru")
        case Clips():
            return "conv", "gru", "lstm"
        case Sequences():
            return "conv", "gru", "lstm", "rnn"
        case Table():
            return ("dense",)
    raise no_network(layout)


def no_network(layout: Layout) -> InputError:
    return InputError(f"no network takes {plural(layout)}")


def reduction_for(layout: Layout) -> str:
    """The reduction that suits the layout, or "none" if its samples are too small to gain."""
    shape = encoded_shape(layout)
    match layout:
        case Images() | Clips():
            gains = min(shape[-2:]) >= 24
        case Sequences():
            gains = shape[1] >= 64
        case Table():
            gains = shape[0] >= 512
    return _REDUCTIONS[type(layout)][0] if gains else "none"


def auto_depth(layout: Layout, family: str) -> int:
    """What `depth = "auto"` is without a reduction. With one it can be less.

    >>> [auto_depth(Images((side, side)), "conv") for side in (28, 224)]
    [4, 6]
    """
    return _auto_depth(layout, _family(layout, family), encoded_shape(layout))


def check_design(recipe: Recipe, layout: Layout) -> None:
    """Raise an InputError if the recipe's network cannot be built for this layout."""
    if recipe.model.built_in:
        design_for(recipe, layout)
    elif recipe.synopsis.reduction != "none":
        raise InputError("synopsis.reduction is for built-in networks only")


def design_for(recipe: Recipe, layout: Layout, classes: int = 2) -> Design:
    model, reduction = recipe.model, recipe.synopsis.reduction
    family = _family(layout, model.name)
    shape = _reduced_shape(layout, reduction, recipe.synopsis.keep)
    depth = _auto_depth(layout, family, shape) if model.depth == "auto" else model.depth
    if depth == 0:
        family = "dense"
    convolves = family == "conv" or (family in RECURRENT and isinstance(layout, Clips))
    design = Design(
        family,
        depth,
        model.pooling if convolves else "stride",
        "none" if shape == encoded_shape(layout) else reduction,
        shape,
    )
    # A table has no cheaper family to turn to, and its weights grow only with its columns.
    if not convolves and not isinstance(layout, Table):
        _check_weights(design, HIDDEN * model.width if depth else classes)
    return design


def encoded_shape(layout: Layout) -> Shape:
    shape = layout.shape
    match layout:
        case Images():
            return math.prod(shape[2:]), *shape[:2]
        case Clips():
            return shape[3], *shape[:3]
        case Sequences():
            return 2 * math.prod(shape[1:]), shape[0]
        case Table():
            columns = layout.columns
            return (
                sum(2 if c.categories is None else len(c.categories) + c.room for c in columns),
            )
    raise no_network(layout)


def blocks(reduction: str, size: int, kept: int) -> int:
    """Into how many blocks a reduction cuts `size` values, to make `kept` of them."""
    if reduction == "hashing":
        return kept
    return math.ceil(size / (_SPECTRUM_BLOCK if reduction == "spectrum" else _PROJECTION_BLOCK))


def as_steps(shape: Shape) -> tuple[int, int, int]:
    """For a recurrent layer: the values in a step, the steps, and how many it takes at once.

    The steps of an image are its rows, and those of a table's row are its features.
    """
    steps = shape[1] if len(shape) > 1 else shape[0]
    return math.prod(shape) // steps, steps, math.ceil(steps / _MOST_STEPS)


def convolutions(layout: Layout, shape: Shape, depth: int, frames: int = 2) -> list[Convolution]:
    """`depth` layers on `shape`. Those of a clip halve time until at most `frames` are left."""
    if isinstance(layout, Sequences | Table):
        return list(_signal_layers(shape[-1], depth))
    layers = islice(_picture_layers(encoded_shape(layout)[-2:], shape[-2:]), depth)
    return list(_through_time(layers, shape[1], frames) if isinstance(layout, Clips) else layers)


def _family(layout: Layout, name: str) -> str:
    if name not in ("auto", *FAMILIES):
        raise InputError(f"model.name: {name!r} is not one of {', '.join(FAMILIES)}")
    return families_for(layout)[0] if name == "auto" else name


def _auto_depth(layout: Layout, family: str, shape: Shape) -> int:
    if family != "conv":
        return 2 if family == "dense" else 1
    if isinstance(layout, Sequences | Table):
        return max(2, math.ceil(math.log2(shape[-1] / _FINAL_LENGTH)))
    layers = enumerate(_picture_layers(encoded_shape(layout)[-2:], shape[-2:]), 1)
    return next(n for n, each in layers if n >= _PICTURE_LAYERS and max(each.sides) <= _FINAL_SIDE)


def _reduced_shape(layout: Layout, reduction: str, keep: float) -> Shape:
    shape, fitting = encoded_shape(layout), _REDUCTIONS[type(layout)]
    if reduction not in ("none", *fitting):
        choices = " or ".join(f'"{name}"' for name in (*fitting, "none"))
        raise InputError(
            f'synopsis.reduction: "{reduction}" does not fit {plural(layout)}; use {choices}'
        )
    if reduction == "none" or keep == 1:
        return shape
    if reduction == "shrink":
        return *shape[:-2], *(_part(side, keep) for side in shape[-2:])
    size = shape[-1]
    parts = blocks(reduction, size, _part(size, keep))
    return *shape[:-1], min(size, parts * _part(size / parts, keep))


def _part(size: float, keep: float) -> int:
    return max(1, math.floor(size * keep + 0.5))


def _check_weights(design: Design, outputs: int) -> None:
    values, _, fold = as_steps(design.shape)
    weights = outputs * (math.prod(design.shape) if design.family == "dense" else values * fold)
    if weights > MOST_WEIGHTS:
        raise InputError(
            f"model: the first layer of this {design.family} network would have {weights:,} "
            f'weights, and the limit is {MOST_WEIGHTS:,}; use name = "conv" with a depth above 0, '
            "a smaller width, or a synopsis.reduction"
        )


def _strided(sides: Shape, stride: Shape) -> Shape:
    return tuple(math.ceil(side / step) for side, step in zip(sides, stride, strict=True))


def _halving(sides: Shape, above: float) -> Shape:
    return tuple(1 + (side > above) for side in sides)


def _picture_layers(whole: Shape, sides: Shape) -> Iterator[Convolution]:
    """Without end. The first strides are those of the `whole` picture, or they would make up for
    a shrunk one, and it would save nothing."""
    for level in count():
        if level == 0:
            # Layers at full resolution cost most and add least, so the first one strides.
            stride = tuple(1 if side < 16 else 2 if side < LARGE_SIDE else 4 for side in whole)
        elif level < _PICTURE_LAYERS:
            stride = _halving(whole, (2 * _FINAL_SIDE, math.inf, _FINAL_SIDE)[level - 1])
        else:
            stride = _halving(sides, _FINAL_SIDE)
        stride = tuple(s if side >= 2 * s else 1 for side, s in zip(sides, stride, strict=True))
        whole, sides = _strided(whole, stride), _strided(sides, stride)
        yield Convolution(2 if level < 2 else 3, (3, 3) if level else (5, 5), stride, sides)


def _through_time(layers: Iterator[Convolution], frames: int, last: int) -> Iterator[Convolution]:
    """A kernel that spans frames has thrice the weights, so few do: the first, and where time
    halves."""
    for level, layer in enumerate(layers):
        step = 1 + (frames > last)
        span = 3 if step > 1 or level == 0 else 1
        frames = math.ceil(frames / step)
        yield Convolution(
            layer.outputs, (span, *layer.kernel), (step, *layer.stride), (frames, *layer.sides)
        )


def _signal_layers(length: int, depth: int) -> Iterator[Convolution]:
    sides: Shape = (length,)
    for level in range(depth):
        stride = _halving(sides, _FINAL_LENGTH)
        sides = _strided(sides, stride)
        yield Convolution(4 if level == depth - 1 else 2, (5,), stride, sides)
