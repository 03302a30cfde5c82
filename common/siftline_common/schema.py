"""What a project's samples look like, and its classes.

A *prepared* sample is an array of the layout's `shape` and `dtype`. Models, selectors, the spool,
the link and the store all hold samples in that one form, in batches along a first axis.
"""

import math
from typing import Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

MAX_CLASSES = 1000
MAX_LABEL_CHARACTERS = 200
MAX_SAMPLE_BYTES = 4 * 2**20


class Images(msgspec.Struct, frozen=True, tag="images", omit_defaults=True):
    """Pixels from 0 to 255, H×W or H×W×C.

    A picture of other proportions is squeezed in whole, or with `cropped` cut about its centre.
    """

    shape: tuple[int, ...]
    cropped: bool = False
    dtype: ClassVar[type[np.generic]] = np.uint8


class Clips(msgspec.Struct, frozen=True, tag="clips"):
    """T frames of pixels from 0 to 255, T×H×W×C."""

    shape: tuple[int, ...]
    dtype: ClassVar[type[np.generic]] = np.uint8

    @property
    def frame(self) -> Images:
        return Images(self.shape[1:])


class Sequences(msgspec.Struct, frozen=True, tag="sequences"):
    """T steps of C channels. NaN is a missing value."""

    shape: tuple[int, ...]
    dtype: ClassVar[type[np.generic]] = np.float32


class Column(msgspec.Struct, frozen=True, omit_defaults=True):
    """A number, or with `categories` the position of a category among them.

    NaN stands for an empty cell, and for a category that is not listed.
    """

    name: str
    categories: tuple[str, ...] | None = None


class Table(msgspec.Struct, frozen=True, tag="table"):
    """One value for each column. `label_column` is where files of this table keep the label."""

    columns: tuple[Column, ...]
    label_column: str | None = None
    dtype: ClassVar[type[np.generic]] = np.float32

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.columns),)


Layout = Images | Clips | Sequences | Table


class Schema(msgspec.Struct, frozen=True):
    """The layout is fixed for the life of a project. Later releases may append classes."""

    layout: Layout
    classes: tuple[str, ...]


def plural(layout: Layout) -> str:
    """What a message calls such samples."""
    return "rows of a table" if isinstance(layout, Table) else type(layout).__name__.lower()


def sample_bytes(layout: Layout) -> int:
    return math.prod(layout.shape) * np.dtype(layout.dtype).itemsize


def from_bytes(layout: Layout, raw: bytes) -> Array:
    """The batch of prepared samples whose bytes are joined in `raw`. It is read-only."""
    return np.frombuffer(raw, layout.dtype).reshape(-1, *layout.shape)
