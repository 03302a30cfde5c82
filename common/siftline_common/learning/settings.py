"""How a release is trained: the config's sections for that. This module does not import torch."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from siftline_common.config import about, check_quantity, suggest
from siftline_common.errors import InputError
from siftline_common.learning.linear.settings import LinearSettings
from siftline_common.learning.model_settings import ModelSettings
from siftline_common.units import parse_duration

SYNOPSES = ("stratified", "uniform", "weighted", "recent")


class SynopsisSettings(Struct, frozen=True, forbid_unknown_fields=True):
    size: Annotated[
        int, about("The most samples in an epoch. More take more memory.", ge=2, le=10**8)
    ] = 20_000
    kind: Annotated[
        str,
        about(f"How they are drawn from a larger store: {', '.join(SYNOPSES)}, or file.py:object."),
    ] = "stratified"
    fresh: Annotated[bool, about("Whether each epoch draws them anew.")] = True
    half_life: Annotated[
        int, about('For "recent": a sample\'s chance halves as this many more arrive.', gt=0)
    ] = 20_000
    weights: Annotated[
        str, about('For "weighted": the chances of classes or sites, such as "dent=5, gate-3=0.5".')
    ] = ""
    reduction: Annotated[
        Literal["none", "shrink", "spectrum", "projection", "hashing"],
        about(
            'What the model first does to a sample: "shrink" an image, keep a sequence\'s low '
            '"spectrum", or narrow a row by "projection" or "hashing".'
        ),
    ] = "none"
    keep: Annotated[
        float, about("The part of each side, or of the values, that a reduction keeps.", gt=0, le=1)
    ] = 0.5

    def __post_init__(self) -> None:
        if self.kind not in SYNOPSES and ":" not in self.kind:
            raise InputError(f"unknown kind {self.kind!r}; {suggest(self.kind, SYNOPSES)}")
        if (self.kind == "weighted") != bool(self.named_weights):
            raise InputError('kind = "weighted" and weights go together')

    @property
    def named_weights(self) -> dict[str, float]:
        """
        >>> SynopsisSettings(kind="weighted", weights="dent=5, gate 3 = .5").named_weights
        {'dent': 5.0, 'gate 3': 0.5}
        """
        pairs = (pair.rpartition("=") for pair in self.weights.split(",") if pair.strip())
        try:
            weights = {name.strip(): float(weight) for name, _, weight in pairs}
        except ValueError:
            weights = {"": 0}
        if not all(name and 1e-9 <= weight <= 1e9 for name, weight in weights.items()):
            raise InputError('weights: give names and numbers above zero, such as "dent=5, ok=0.5"')
        return weights


class TrainingSettings(Struct, frozen=True, forbid_unknown_fields=True):
    steps: Annotated[
        Literal["auto", "converge"] | Annotated[int, Meta(gt=0)],
        about(
            'The most optimiser steps in a retrain. "auto" fits what is left to learn, and '
            '"converge" goes on until more epochs gain nothing.'
        ),
    ] = "auto"
    epochs: Annotated[
        int, about("The most passes over the synopsis. More fit small sets closer.", gt=0)
    ] = 40
    time_limit: Annotated[
        str, about("A training that would take longer shortens its schedule to fit.")
    ] = "10min"
    batch_size: Annotated[
        int, about("Samples in a step. More make steps steadier and slower.", gt=1)
    ] = 64
    learning_rate: Annotated[
        float, about("The peak step size. More moves further from the last model.", gt=0)
    ] = 0.003
    recency: Annotated[
        Literal["auto"] | Annotated[float, Meta(ge=0, le=0.9)],
        about(
            'The part of each batch that leans to new samples. "auto" is 0.5 for tables, else 0.'
        ),
    ] = "auto"
    sift: Annotated[
        Literal["auto"] | Annotated[int, Meta(ge=1, le=100)],
        about(
            "An epoch keeps the samples that the model is unsure of, from this many synopses. "
            '"auto" is 5 with steps = "converge", else 1.'
        ),
    ] = "auto"
    patch_bits: Annotated[
        float,
        about(
            "Bits a weight in a release's patch. More follow training more closely.", gt=0, le=16
        ),
    ] = 1.6
    flips: Annotated[
        Literal["auto"] | bool,
        about("Also train on mirrored images. It helps photos and harms writing."),
    ] = "auto"
    threads: Annotated[
        int, about("Threads for training. More help only while cores are idle.", gt=0)
    ] = 1
    device: Annotated[
        str, about('"cpu", or a GPU such as "cuda:1". "auto" takes a CUDA GPU if there is one.')
    ] = "auto"

    def __post_init__(self) -> None:
        check_quantity(self, "time_limit", parse_duration)
        if not self.time_limit_s:
            raise InputError("time_limit must be above zero")

    @property
    def time_limit_s(self) -> float:
        return parse_duration(self.time_limit)


class Recipe(Struct, frozen=True):
    """All that decides a training, besides its samples, its seed and the weights it starts from."""

    model: ModelSettings = msgspec.field(default_factory=ModelSettings)
    synopsis: SynopsisSettings = msgspec.field(default_factory=SynopsisSettings)
    training: TrainingSettings = msgspec.field(default_factory=TrainingSettings)
    linear: LinearSettings = msgspec.field(default_factory=LinearSettings)
