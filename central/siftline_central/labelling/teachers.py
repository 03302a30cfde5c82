"""Loading the user's teacher, giving it samples, and reading its answers."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from siftline_central.labelling.settings import is_onnx
from siftline_central.training.class_files import read_classes
from siftline_common.errors import InputError
from siftline_common.plugins import instance_of, load_object
from siftline_common.release.manifest import Manifest
from siftline_common.release.runtime import Model
from siftline_common.samples.labels import label_text
from siftline_common.samples.open_categories import category_name
from siftline_common.schema import Array, Column, Layout, Sparse, Table

Opinion = tuple[str | None, float]  # a label, and the confidence in it
_ONNX_TYPES: dict[type, str] = {np.uint8: "tensor(uint8)", np.float32: "tensor(float)"}


class Teacher:
    """`names` gives those of a table's open categories."""

    def __init__(
        self, name: str, layout: Layout, names: Callable[[], dict[int, str]] = dict
    ) -> None:
        self._ask: Callable[[Array], Any]
        self._classes: Sequence[object] | None
        if is_onnx(name):
            self._ask, self._classes = _load_onnx(Path(name), layout)
            return
        found = instance_of(load_object(name), name)
        if not callable(found):
            raise InputError(f"{name} is no teacher: it must be called with a batch of samples")
        self._ask = lambda inputs: found(_as_given(layout, inputs, names()))
        self._classes = getattr(found, "classes", None)

    def opinions(self, inputs: Array) -> list[Opinion]:
        answers = self._ask(inputs)
        if hasattr(answers, "tolist"):  # arrays and tensors
            answers = answers.tolist()
        if not isinstance(answers, list | tuple) or len(answers) != len(inputs):
            size = f" of {len(answers)}" if isinstance(answers, list | tuple) else ""
            raise InputError(
                f"it must return a list with an answer for each of the {len(inputs)} samples that "
                f"it is given, not a {type(answers).__name__}{size}"
            )
        return [self._opinion(answer) for answer in answers]

    def _opinion(self, answer: Any) -> Opinion:
        if hasattr(answer, "tolist"):
            answer = answer.tolist()
        if isinstance(answer, Mapping):
            answer = max(answer.items(), key=lambda item: item[1], default=None)
        elif isinstance(answer, list) and not any(isinstance(each, str) for each in answer):
            answer = self._likeliest(np.array(answer, float))
        if not isinstance(answer, tuple | list):
            return label_text(answer), 1.0
        if len(answer) != 2 or not 0 <= float(answer[1]) <= 1 + 1e-6:
            raise InputError(f"{str(answer)[:60]} is not a label and a confidence from 0 to 1")
        return label_text(answer[0]), float(answer[1])

    def _likeliest(self, scores: Array) -> tuple[object, float]:
        """To guess the order of the columns could mislabel everything without a sign."""
        if self._classes is None:
            raise InputError(
                "it gives scores, so it needs the classes' names in that order: as its attribute "
                "or metadata `classes`, or for NAME.onnx in a file NAME.classes"
            )
        if scores.shape != (len(self._classes),):
            raise InputError(f"it gives {scores.size} scores for {len(self._classes)} classes")
        if scores.min() < 0 or abs(scores.sum() - 1) > 0.01:  # logits
            scores = np.exp(scores - scores.max())
        return self._classes[int(scores.argmax())], float(scores.max() / scores.sum())


def cell_of(column: Column, value: float, names: dict[int, str]) -> float | str | None:
    """A table's cell as its user knows it."""
    if not np.isfinite(value):
        return None
    if column.categories is None:
        return float(str(np.float32(value)))  # 0.1, and not 0.10000000149
    return category_name(column, value, names) or None


def _as_given(layout: Layout, inputs: Array, names: dict[int, str]) -> Any:
    if isinstance(layout, Table):
        return [
            {c.name: cell_of(c, value, names) for c, value in zip(layout.columns, row, strict=True)}
            for row in inputs.tolist()
        ]
    if isinstance(layout, Sparse):
        return [{int(index): value for index, value in row[:-1].tolist()} for row in inputs]
    return inputs


def _load_onnx(
    path: Path, layout: Layout
) -> tuple[Callable[[Array], Any], Sequence[object] | None]:
    if not path.is_file():
        raise InputError(f"cannot load {path}: there is no such file")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    metadata = session.get_modelmeta().custom_metadata_map
    advice = "wrap it in a Python function that prepares its input"
    if "siftline" in metadata:
        if Manifest.from_metadata(metadata).schema.layout != layout:
            raise InputError(f"{path} is a release for other samples than this project's; {advice}")
        model = Model(path.read_bytes())
        return lambda inputs: model.run(inputs)[0], model.schema.classes
    (source, *others), kind = session.get_inputs(), _ONNX_TYPES.get(layout.dtype)
    sides = zip(source.shape[1:], layout.shape, strict=False)
    if (others or source.type != kind or len(source.shape) != 1 + len(layout.shape)) or any(
        isinstance(side, int) and side != ours for side, ours in sides
    ):
        raise InputError(
            f"{path} takes {source.type} of the shape {source.shape}, and a batch of this "
            f"project's samples is {kind or 'sparse'} of {['N', *layout.shape]}; {advice}"
        )
    names = [output.name for output in session.get_outputs()]
    output = next((name for name in names if "prob" in name.lower()), names[0])

    def ask(inputs: Array) -> list[Any]:
        pages = np.split(inputs, len(inputs)) if source.shape[0] == 1 else [inputs]
        return [row for page in pages for row in session.run([output], {source.name: page})[0]]

    return ask, json.loads(metadata["classes"]) if "classes" in metadata else _beside(path)


def _beside(path: Path) -> Sequence[object] | None:
    listed = path.with_suffix(".classes")
    return read_classes(listed) if listed.is_file() else None
