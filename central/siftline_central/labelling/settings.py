"""The `[labelling]` section."""

from pathlib import Path
from typing import Annotated

import msgspec

from siftline_common.config import about, check_quantity
from siftline_common.errors import InputError
from siftline_common.plugins import relative_to
from siftline_common.units import parse_duration


def is_onnx(teacher: str) -> bool:
    return teacher.lower().endswith(".onnx")


class LabellingSettings(msgspec.Struct, frozen=True):
    teacher: Annotated[
        str,
        about("A model that labels what arrives: file.py:object, module:object or an ONNX file."),
    ] = ""
    teacher_confidence: Annotated[
        float, about("What the teacher is less sure of is left to people.", ge=0, le=1)
    ] = 0.9
    teacher_timeout: Annotated[
        str, about("A teacher that takes longer to answer is ended, and started again.")
    ] = "1min"
    retrain_after: Annotated[
        int,
        about(
            'Under the policy "auto", so many labels from the Labelling page or an import bring a '
            "retrain. A small store needs fewer, and 0 leaves it to the policy.",
            ge=0,
        ),
    ] = 100

    def __post_init__(self) -> None:
        check_quantity(self, "teacher_timeout", parse_duration)
        if self.teacher_timeout_s <= 0:
            raise InputError("teacher_timeout: give a time above zero")
        if self.teacher and not (is_onnx(self.teacher) or ":" in self.teacher):
            raise InputError(
                f"teacher: give file.py:object, module:object or a .onnx file, not {self.teacher!r}"
            )

    @property
    def teacher_timeout_s(self) -> float:
        return parse_duration(self.teacher_timeout)

    def anchored(self, folder: Path) -> "LabellingSettings":
        name = self.teacher
        name = str(folder / Path(name).expanduser()) if is_onnx(name) else relative_to(folder, name)
        return msgspec.structs.replace(self, teacher=name)
