"""What a project's samples look like, and its classes.

A *prepared* sample is an array of the layout's `shape` and `dtype`. Models, selectors, the spool,
the link and the store all hold samples in that one form, in batches along a first axis.
Sparse rows differ in length, so a batch of them is an object array, with an array for each.
"""

import itertools
import math
from typing import Annotated, Any, ClassVar, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

MAX_CLASSES = 1000
MAX_LABEL_CHARACTERS = 200
MAX_SAMPLE_BYTES = 4 * 2**20
MAX_INDEX = 2**22 - 1  # of a sparse feature
MAX_ENTRIES = 2**16 - 1  # in a sparse row
END = np.array([-1, 0], np.float32)  # of a sparse row


class Images(msgspec.Struct, frozen=True, tag="images", omit_defaults=True):
    """Pixels from 0 to 255, H×W or H×W×C.

    A picture of other proportions is squeezed in whole, or with `cropped` cut about its centre.
    Of a 16-bit picture, the camera fills the lowest `deep_bits`, and the top 8 of those are kept.
    """

    shape: tuple[int, ...]
    cropped: bool = False
    deep_bits: Literal[8, 12, 16] = 16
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

    NaN stands for an empty cell, and for a category that is not listed. A column with `room` is
    *open*: it lists none and holds a hash of any name, and a network learns that many of them.
    """

    name: str
    categories: tuple[str, ...] | None = None
    room: int = 0


class Table(msgspec.Struct, frozen=True, tag="table"):
    """One value for each column. `label_column` is where files of this table keep the label."""

    columns: tuple[Column, ...]
    label_column: str | None = None
    dtype: ClassVar[type[np.generic]] = np.float32

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.columns),)


class Sparse(msgspec.Struct, frozen=True, tag="sparse"):
    """Each row is float32 (index, value) pairs, by rising index, and then END.

    Any index may occur at any time. `usual_entries` only sizes batches and buffers. `first_index`
    is the one for which the first column of a caller's matrix stands.
    """

    usual_entries: Annotated[int, msgspec.Meta(ge=1)]
    first_index: int = 1
    dtype: ClassVar[type[np.generic]] = np.object_
    shape: ClassVar[tuple[int, ...]] = ()


Layout = Images | Clips | Sequences | Table | Sparse


class Schema(msgspec.Struct, frozen=True):
    """The layout is fixed for the life of a project. Later releases may append classes."""

    layout: Layout
    classes: tuple[str, ...]


def plural(layout: Layout) -> str:
    """What a message calls such samples."""
    rows = {Table: "rows of a table", Sparse: "sparse rows"}
    return rows.get(type(layout), type(layout).__name__.lower())


def in_time_order(layout: Layout) -> bool:
    """Whether files of such samples are taken to be in the order in which they came."""
    return isinstance(layout, Table | Sparse)


def sample_bytes(layout: Layout) -> int:
    if isinstance(layout, Sparse):
        return END.nbytes * (layout.usual_entries + 1)
    return math.prod(layout.shape) * np.dtype(layout.dtype).itemsize


def from_bytes(layout: Layout, raw: bytes) -> Array:
    """The batch of prepared samples whose bytes are joined in `raw`. It is read-only."""
    if isinstance(layout, Sparse):
        return split_rows(raw)
    return np.frombuffer(raw, layout.dtype).reshape(-1, *layout.shape)


def split_rows(raw: bytes) -> Array:
    pairs = np.frombuffer(raw, np.float32).reshape(-1, 2)
    ends = (np.flatnonzero(pairs[:, 0] == END[0]) + 1).tolist()
    return np.fromiter((pairs[a:b] for a, b in itertools.pairwise([0, *ends])), object, len(ends))


def to_bytes(inputs: Array) -> bytes:
    return b"".join(inputs) if inputs.dtype == object else inputs.tobytes()


def batch_bytes(inputs: Array) -> int:
    return sum(row.nbytes for row in inputs) if inputs.dtype == object else inputs.nbytes
