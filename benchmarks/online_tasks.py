"""Binary tasks on sparse text, with the values as the files have them."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.datasets import load_svmlight_file, load_svmlight_files

# By the groups' numbers, which follow their names' alphabetical order.
NEWS = {
    "news20 1-5 v 11-14": (range(1, 6), range(11, 15)),
    "news20 7-10 v 16-19": (range(7, 11), range(16, 20)),
    "news20 0-9 v 10-19": (range(10), range(10, 20)),
}
TASKS = ("spam", *NEWS)
_HELD_OUT = 0.3


@dataclass(frozen=True)
class Rows:
    x: csr_matrix
    y: np.ndarray

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: np.ndarray | slice) -> "Rows":
        return Rows(self.x[rows], self.y[rows])

    def shuffled(self, seed: int) -> "Rows":
        return self.take(np.random.default_rng(seed).permutation(len(self)))

    def split(self) -> tuple["Rows", "Rows"]:
        """Always the same way."""
        rows, count = self.shuffled(1000), round(_HELD_OUT * len(self))
        return rows.take(slice(count, None)), rows.take(slice(count))


@functools.cache
def read_task(folder: Path, name: str) -> tuple[Rows, Rows]:
    """Training and test rows."""
    if name == "spam":
        x, y = load_svmlight_file(str(folder / "spam.svm.gz"))
        return Rows(x, y == y.max()).split()
    (first, second), files = NEWS[name], _news(folder)
    train, test = (
        Rows(x, np.isin(y, second)).take(np.isin(y, [*first, *second]))
        for x, y in (files[:2], files[2:])
    )
    return train, test


@functools.cache
def _news(folder: Path) -> list:
    return load_svmlight_files(
        [str(folder / f"news20-{part}.svm.gz") for part in ("train", "test")]
    )
