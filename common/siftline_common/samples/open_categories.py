"""Categories that nobody listed when the project began.

A prepared row holds a hash of the category's name, so both ends agree on it without a word, and a
network learns which hashes occur. The names follow only so that people can read the rows.
"""

import hashlib
import math

import numpy as np

from siftline_common.samples.labels import fold
from siftline_common.schema import Array, Column, Layout, Table

MOST_NAMES = 4096
MAX_CATEGORY_CHARACTERS = 100
_CODES = 2**20  # whole numbers that float32 holds exactly, and a parcel in three bytes

_met: dict[int, str] = {}  # the inverse of `code_of`, for the names that this process has coded


def code_of(name: str) -> int:
    """
    >>> code_of("Eco") == code_of("eco") != code_of("boost")
    True
    """
    digest = hashlib.sha256(fold(name).encode(errors="replace")).digest()
    code = int.from_bytes(digest[:4]) % _CODES
    if code not in _met:
        if len(_met) >= MOST_NAMES:
            _met.clear()
        _met[code] = name[:MAX_CATEGORY_CHARACTERS].encode(errors="replace").decode()
    return code


def open_places(layout: Layout) -> list[int]:
    columns = layout.columns if isinstance(layout, Table) else ()
    return [place for place, column in enumerate(columns) if column.room]


def names_in(layout: Layout, rows: Array) -> dict[int, str]:
    """By code, those of the names in prepared samples that this process has met."""
    if not (places := open_places(layout)):
        return {}
    codes = np.unique(rows[:, places])
    met = ((int(code), _met.get(int(code))) for code in codes[np.isfinite(codes)])
    return {code: name for code, name in met if name}


def category_name(column: Column, value: float, names: dict[int, str]) -> str:
    """What a prepared value stands for. It is empty for a missing or unknown one."""
    if math.isnan(value):
        return ""
    if column.room:
        return names.get(int(value), f"#{int(value)}")
    listed = column.categories or ()
    return listed[int(value)] if 0 <= value < len(listed) else ""
