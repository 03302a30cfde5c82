"""The `[model]` section of the config. This module does not import torch."""

from typing import Annotated, Literal

from msgspec import Struct

from siftline_common.config import about

FAMILIES = ("conv", "dense", "rnn", "lstm", "gru")
POOLINGS = ("stride", "max", "average")


class ModelSettings(Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[
        str,
        about(
            f'{", ".join(FAMILIES)}; your own as module:factory; or a pretrained backbone. "auto" '
            "is dense for tables, and conv for the rest."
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
    weights: Annotated[str, about("For module:factory: a file of its trained weights.")] = ""
    classes: Annotated[str, about("A file of its classes, in the order of its outputs.")] = ""

    @property
    def built_in(self) -> bool:
        return self.name in ("auto", *FAMILIES)
