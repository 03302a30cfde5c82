"""The `[training]` section of the config. This module does not import torch."""

from typing import Annotated, Literal

from msgspec import Meta, Struct


class TrainingSettings(Struct, frozen=True, forbid_unknown_fields=True):
    steps: Annotated[
        Literal["auto"] | Annotated[int, Meta(gt=0)],
        Meta(
            description='The most optimiser steps in a retrain. "auto" fits what is left to learn.'
        ),
    ] = "auto"
    epochs: Annotated[
        int, Meta(gt=0, description="The most passes over the samples. More fit small sets closer.")
    ] = 40
    batch_size: Annotated[
        int, Meta(gt=1, description="Samples in a step. More make steps steadier and slower.")
    ] = 64
    learning_rate: Annotated[
        float, Meta(gt=0, description="The peak step size. More moves further from the last model.")
    ] = 0.003
    width: Annotated[
        int, Meta(gt=0, description="Network size. More can learn more, and makes releases larger.")
    ] = 16
    patch_bits: Annotated[
        float,
        Meta(
            gt=0,
            le=16,
            description="Bits a weight in a release's patch. More follow training more closely.",
        ),
    ] = 1.6
    flips: Annotated[
        Literal["auto"] | bool,
        Meta(description="Also train on mirrored images. It helps photos and harms writing."),
    ] = "auto"
    threads: Annotated[
        int, Meta(gt=0, description="Threads for training. More help only while cores are idle.")
    ] = 1
