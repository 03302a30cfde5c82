"""The `[model]` section of the config. This module does not import torch."""

import math
import re
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Struct
from msgspec.structs import replace

from siftline_common.config import about, suggest
from siftline_common.errors import InputError
from siftline_common.learning.linear.settings import RULES
from siftline_common.plugins import relative_to
from siftline_common.schema import Layout, Sparse, in_time_order, plural

FAMILIES = ("conv", "dense", "rnn", "lstm", "gru")
POOLINGS = ("stride", "max", "average")
AUTO = "auto"
_LARGEST_SIDE = 1024

# Text too, as `--set` gives nothing else: "0.485, 0.456, 0.406" or "1/255".
Numbers = str | float | tuple[float, ...]


class ModelSettings(Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[
        str,
        about(
            f"{', '.join(FAMILIES)}; the linear pac or fsol; your own as module:factory; or a "
            'pretrained backbone. "auto" is dense for tables, pac for sparse rows, and else conv.'
        ),
    ] = "auto"
    depth: Annotated[
        Literal["auto"] | Annotated[int, about("", ge=0, le=16)],
        about('Layers before the last. "auto" fits the samples\' size.'),
    ] = "auto"
    width: Annotated[
        int, about("Network size. More can learn more, and makes releases larger.", gt=0, le=1024)
    ] = 16
    pooling: Annotated[
        Literal["stride", "max", "average"],
        about('How convolutions shrink their maps: "stride", "max" or "average".'),
    ] = "stride"
    weights: Annotated[
        str, about("For module:factory: a file of its trained weights, to start from.")
    ] = ""
    classes: Annotated[str, about("A file of its classes, in the order of its outputs.")] = ""
    outputs: Annotated[
        Literal["auto", "logits", "log-probabilities", "probabilities"],
        about('What it gives: "logits", "log-probabilities" or "probabilities".'),
    ] = "auto"
    scale: Annotated[
        Numbers,
        about(
            'Your model or a backbone takes (value × scale − mean) / std. "auto" is what a '
            "Hugging Face model declares, or else 1/255 for pixels and 1 for other values."
        ),
    ] = AUTO
    mean: Annotated[Numbers, about("One number, or one for each channel or column.")] = AUTO
    std: Annotated[Numbers, about("One number, or one for each channel or column.")] = AUTO
    channels: Annotated[
        Literal["auto", "first", "last"],
        about('Where it takes the channels: "first" or "last". "auto" is first for pixels.'),
    ] = "auto"
    colour: Annotated[
        Literal["auto", "rgb", "bgr", "grey"],
        about('The pixels that it takes: "rgb", "bgr" or "grey".'),
    ] = "auto"
    size: Annotated[
        int | str, about('The side of the images that it takes, or "HEIGHTxWIDTH".')
    ] = AUTO
    crop: Annotated[
        float,
        about(
            "0 squeezes the whole frame to that size. More keeps that part of the shorter side, "
            "about the centre: 0.875 is a resize to 256 and a crop to 224.",
            ge=0,
            le=1,
        ),
    ] = 0.0
    precision: Annotated[
        Literal["int8", "float32"],
        about('How a backbone\'s weights travel: "int8", or "float32" at four times the size.'),
    ] = "int8"

    def __post_init__(self) -> None:
        self.numbers("mean")
        if 0 in self.numbers("scale") + self.numbers("std"):
            raise InputError("neither scale nor std can be zero")
        if not self.sides and self.crop and self.is_own:
            raise InputError("crop needs size, the side of the images that the model takes")
        if self.weights and not self.is_own:
            raise InputError("weights are for a model of your own, named as module:factory")
        if self.built_in or self.is_linear:
            for key in ("outputs", "scale", "mean", "std", "channels", "colour", "size", "crop"):
                if getattr(self, key) not in (AUTO, 0) and not (self.is_linear and key == "scale"):
                    raise InputError(f"{key} is for a model of your own or a backbone")

    @property
    def built_in(self) -> bool:
        return self.name in (AUTO, *FAMILIES)

    @property
    def is_linear(self) -> bool:
        return self.name in RULES

    def suited(self, layout: Layout) -> "ModelSettings":
        """With "auto" decided for sparse rows. Refuses a model that cannot take such samples."""
        sparse = isinstance(layout, Sparse)
        if sparse and self.name == AUTO:
            return replace(self, name=RULES[0])
        if sparse and not self.is_linear:
            raise InputError(f"sparse rows need the model pac or fsol, not {self.name}")
        if self.is_linear and not in_time_order(layout):
            raise InputError(f"{self.name} is for tables and sparse rows, not {plural(layout)}")
        if self.is_linear and len(self.numbers("scale")) > sparse:
            raise InputError(f"for {self.name}, model.scale is one number, for sparse rows only")
        return self

    @property
    def is_own(self) -> bool:
        """Whether the name is module:factory. What is neither this nor built in is a backbone."""
        return bool(re.fullmatch(r".+:\w+(\.\w+)*", self.name)) and not self.is_onnx

    @property
    def is_onnx(self) -> bool:
        return self.name.lower().endswith(".onnx")

    @property
    def sides(self) -> tuple[int, int] | None:
        """The declared height and width.

        >>> ModelSettings("net.py:Net", size="96x128").sides
        (96, 128)
        """
        if self.size == AUTO:
            return None
        match = re.fullmatch(r"(\d{1,9})(?: *[x×,] *(\d{1,9}))?", str(self.size))
        sides = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        if not all(0 < side <= _LARGEST_SIDE for side in sides):
            raise InputError(f"size: give a side up to {_LARGEST_SIDE}, such as 224 or 96x128")
        return sides

    def before_crop(self, sides: tuple[int, int]) -> tuple[int, int]:
        """The height and width of which `crop` keeps `sides`."""
        return round(sides[0] / (self.crop or 1)), round(sides[1] / (self.crop or 1))

    def numbers(self, key: Literal["scale", "mean", "std"]) -> tuple[float, ...]:
        """Empty for "auto".

        >>> ModelSettings("net.py:Net", mean="[0.5, 1/4]").numbers("mean")
        (0.5, 0.25)
        """
        if (value := getattr(self, key)) == AUTO:
            return ()
        parts = (part.partition("/") for part in re.findall(r"[^\s,()\[\]]+", str(value)))
        try:
            numbers = tuple(float(above) / float(below or 1) for above, _, below in parts)
        except (ValueError, ZeroDivisionError):
            numbers = ()
        if not numbers or not all(map(math.isfinite, numbers)):
            raise InputError(f'{key}: give numbers, such as 1/255 or "0.485, 0.456, 0.406"')
        return numbers

    def anchored(self, folder: Path) -> "ModelSettings":
        """With its files named as they are meant from `folder`."""
        folder = folder.absolute()

        def absolute(name: str) -> str:
            return name and str(folder / Path(name).expanduser())

        name = self.name
        if self.is_own:
            name = relative_to(folder, name)
        elif not (self.built_in or self.is_linear):
            if self.is_onnx or name.startswith((".", "~")) or (folder / name).exists():
                name = absolute(name)
            if not Path(name).is_absolute() and name.count("/") != 1:
                raise InputError(
                    f"unknown model {name!r}; {suggest(name, FAMILIES + RULES)} (or give "
                    "file.py:factory, an ONNX file, or a Hugging Face folder or name such as "
                    "facebook/dinov2-small)"
                )
        return replace(
            self, name=name, weights=absolute(self.weights), classes=absolute(self.classes)
        )
