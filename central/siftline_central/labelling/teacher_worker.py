"""The teacher's process. The user's code may raise, hang or crash here, and harm nothing else."""

import sys
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np

from siftline_central.store.categories import category_names
from siftline_central.store.database import Store
from siftline_common.children import Parent
from siftline_common.errors import InputError

_PROBLEM_CHARACTERS = 400


class Reply(msgspec.Struct, frozen=True):
    """The first says that the teacher has loaded. Each later one is for a list of positions."""

    opinions: list[tuple[int, str | None, float]] = []
    problem: str = ""


def main(path: Path, name: str) -> None:
    parent: Parent[list[int]] = Parent(list[int])
    from siftline_central.labelling.teachers import Teacher

    with closing(Store(path)) as store:
        try:
            teacher = Teacher(name, store.identity.layout, lambda: category_names(store))
        except Exception as error:  # the user's code may raise anything
            parent.reply(_failure(error))
            return
        parent.reply(Reply())
        for wanted in parent.requests():
            try:
                with store.samples.snapshot():
                    positions = store.samples.index(np.array(wanted)).positions.tolist()
                    inputs = store.samples.inputs(positions)
                opinions = teacher.opinions(inputs) if positions else []
                reply = Reply([(p, *each) for p, each in zip(positions, opinions, strict=True)])
            except Exception as error:
                reply = _failure(error)
            parent.reply(reply)


def _failure(error: Exception) -> Reply:
    text = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
    words = " ".join(text[:_PROBLEM_CHARACTERS].split())
    return Reply(problem="".join(filter(str.isprintable, words)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
