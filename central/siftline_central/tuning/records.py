"""What a study tries and finds, as it is stored and sent. This module imports nothing heavy."""

import math
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from siftline_common.learning.settings import Recipe

# A record never names code or a file. "" is the model of the recipe, whatever that is.
Family = Literal["", "conv", "dense", "rnn", "lstm", "gru"]
Pooling = Literal["stride", "max", "average"]
Reduction = Literal["none", "shrink", "spectrum", "projection", "hashing"]
State = Literal["done", "stopped", "failed"]
Acquisition = Literal["incumbent", "initial", "lcb", "ei", "pi", "repeat"]

_LAYERS = {"conv": "convolution", "dense": "dense", "rnn": "RNN", "lstm": "LSTM", "gru": "GRU"}
_POOLINGS = {"stride": "strides", "max": "max pooling", "average": "average pooling"}
_REDUCTIONS = {
    "shrink": "images shrunk to {:.0%}",
    "spectrum": "the lowest {:.0%} of the spectrum",
    "projection": "rows projected to {:.0%}",
    "hashing": "rows hashed to {:.0%}",
}


class Choice(Struct, frozen=True):
    """The values that a study searches.

    `steps` is None, so that `size` and `epochs` decide, except for a recipe that was not tuned.
    """

    size: int
    epochs: int
    family: Family = ""
    depth: int = 0
    width: int = 1
    pooling: Pooling = "stride"
    reduction: Reduction = "none"
    keep: float = 1.0
    steps: Literal["auto", "converge"] | int | None = None

    @property
    def architecture(self) -> tuple[object, ...]:
        """Choices that share it can go on from each other's weights."""
        return self.family, self.depth, self.width, self.pooling, self.reduction, self.keep

    def apply(self, recipe: Recipe) -> Recipe:
        """The recipe that a trial of this choice follows, and that deploys it."""
        model, synopsis = recipe.model, replace(recipe.synopsis, size=self.size)
        if self.family and model.built_in:
            model = replace(
                model, name=self.family, depth=self.depth, width=self.width, pooling=self.pooling
            )
            synopsis = replace(synopsis, reduction=self.reduction)
            if self.reduction != "none":
                synopsis = replace(synopsis, keep=self.keep)
        steps = self.steps or math.ceil(self.epochs * self.size / recipe.training.batch_size)
        training = replace(recipe.training, epochs=self.epochs, steps=steps)
        return replace(recipe, model=model, synopsis=synopsis, training=training)

    def describe(self) -> str:
        """
        >>> Choice(2000, 3, "conv", 4, 16, "max").describe()
        '4 convolution layers of width 16 with max pooling; 3 epochs of 2,000 samples'
        """
        network = "the project's model"
        if self.family:
            layers = _counted(self.depth, f"{_LAYERS[self.family]} layer")
            network = f"{layers} of width {self.width}" if self.depth else "a linear model"
        if self.family == "conv" and self.depth:
            network += f" with {_POOLINGS[self.pooling]}"
        if self.reduction != "none":
            network += f", on {_REDUCTIONS[self.reduction].format(self.keep)}"
        most = "" if self.steps is None else "at most "
        return f"{network}; {most}{_counted(self.epochs, 'epoch')} of {most}{self.size:,} samples"


class Trial(Struct, frozen=True):
    """One training of a choice.

    `accuracy` is the project's metric, from 0 to 1, and `loss` the cross-entropy; only a trial that
    is done has them. `seconds` is how long a retrain would take: a stopped trial has it by
    projection, if it got far enough. They include `overhead_s`, for all besides learning, which
    differs from study to study. `wall_s` is what the trial cost. `glimpse` is its metric on a few
    samples part of the way through.
    """

    choice: Choice
    state: State
    accuracy: float | None = None
    loss: float | None = None
    seconds: float | None = None
    wall_s: float = 0.0
    reason: str = ""
    acquisition: Acquisition = "initial"
    steps: int = 0
    warm: bool = False
    glimpse: float | None = None
    overhead_s: float = 0.0


class Candidate(Struct, frozen=True):
    """A choice that was tried, with what a fresh training of it is predicted to give."""

    choice: Choice
    accuracy: float
    loss: float
    seconds: float
    score: float


class Findings(Struct, frozen=True):
    """`top` is best first, and empty if no trial was done. `front` is fastest first.

    `incumbent` is the recipe as it is, unless its trial failed or outlasted the budget. If
    `improves`, the best candidate beats it by more than noise.
    """

    top: tuple[Candidate, ...] = ()
    front: tuple[Candidate, ...] = ()
    incumbent: Candidate | None = None
    improves: bool = False


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
