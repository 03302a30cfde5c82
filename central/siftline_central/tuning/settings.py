"""The `[tuning]` section of the config. This module imports nothing heavy."""

import math
from typing import Annotated, Literal, NamedTuple

from msgspec import Struct

from siftline_common.config import about, check_quantity, suggest
from siftline_common.errors import InputError
from siftline_common.learning.model_settings import FAMILIES, POOLINGS
from siftline_common.units import parse_duration

# The least and the most that the settings of a recipe allow.
_LIMITS = {
    "synopsis": (2, 10**8),
    "epochs": (1, 10**6),
    "depth": (0, 16),
    "width": (1, 1024),
    "keep": (0.01, 1),
}
_EXAMPLES = {"synopsis": '"200..50000" or "1%..20%"', "keep": '"0.25..1"'}


class Range(NamedTuple):
    """Both ends are included."""

    least: float
    most: float

    def holds(self, value: float) -> bool:
        return self.least <= value <= self.most


class TuningSettings(Struct, frozen=True, forbid_unknown_fields=True):
    start: Annotated[
        Literal["drift", "never"], about('"drift" starts a study after drift. `tune` always does.')
    ] = "drift"
    deploy: Annotated[
        Literal["auto", "ask"],
        about('"auto" sends the best candidate to the gate. "ask" waits for your choice.'),
    ] = "auto"
    every: Annotated[str, about("The least time between studies that drift starts.")] = "7day"
    budget: Annotated[str, about("The longest that a study takes.")] = "5min"
    trials: Annotated[int, about("The most trials in a study.", ge=1, le=500)] = 60
    trial_limit: Annotated[
        str, about('The longest that a trial takes. "auto" is several times what is predicted.')
    ] = "auto"
    target_latency: Annotated[
        str, about("How long a retrain should take. Score cares most for time near this.")
    ] = "30s"
    accuracy_weight: Annotated[
        float, about("The part of Score that is accuracy. The rest is speed.", ge=0, le=1)
    ] = 0.6
    score: Annotated[
        str, about('"subito", or file.py:object, a function of accuracy (0 to 1) and seconds.')
    ] = "subito"
    max_loss: Annotated[
        float, about("The most points of the metric to give up for speed.", ge=0, le=100)
    ] = 0.5
    synopsis: Annotated[
        str, about('Samples in an epoch: counts, or shares of the store such as "1%..20%".')
    ] = "200..50000"
    epochs: Annotated[str, about("The epochs to search. One number fixes them.")] = "1..60"
    fewest_steps: Annotated[
        int,
        about(
            "No candidate takes fewer optimiser steps, if the ranges allow. A model that is up to "
            "date needs none, but the retrain after the next drift will.",
            ge=1,
        ),
    ] = 450
    depth: Annotated[str, about("The numbers of layers to search.")] = "1..8"
    width: Annotated[str, about("The widths to search.")] = "4..64"
    families: Annotated[
        str, about(f'Any of {", ".join(FAMILIES)}. "auto" is those that suit the samples.')
    ] = "auto"
    poolings: Annotated[str, about("The poolings to search, for conv.")] = ", ".join(POOLINGS)
    keep: Annotated[
        str, about("The part of a sample that a reduction keeps. 1 is no reduction.")
    ] = "0.25..1"
    cluster: Annotated[
        str, about('A Dask scheduler to spread trials over, such as "tcp://10.0.0.5:8786".')
    ] = ""

    def __post_init__(self) -> None:
        check_quantity(self, "every", parse_duration)
        check_quantity(self, "trial_limit", parse_duration, "auto")
        for key in ("budget", "target_latency"):
            check_quantity(self, key, parse_duration)
        for key in ("budget", "target_latency", "trial_limit"):
            if getattr(self, f"{key}_s") == 0:
                raise InputError(f"{key} must be above zero")
        if self.score != "subito" and ":" not in self.score:
            raise InputError(f'score: {self.score!r} is neither "subito" nor file.py:object')
        for key in _LIMITS:
            self.range(key, stored=1)
        _ = self.named_families, self.named_poolings

    @property
    def every_s(self) -> float:
        return parse_duration(self.every)

    @property
    def budget_s(self) -> float:
        return parse_duration(self.budget)

    @property
    def trial_limit_s(self) -> float | None:
        return None if self.trial_limit == "auto" else parse_duration(self.trial_limit)

    @property
    def target_latency_s(self) -> float:
        return parse_duration(self.target_latency)

    @property
    def named_families(self) -> tuple[str, ...]:
        """Empty for "auto"."""
        return () if self.families == "auto" else _names("families", self.families, FAMILIES)

    @property
    def named_poolings(self) -> tuple[str, ...]:
        return _names("poolings", self.poolings, POOLINGS)

    def range(self, key: str, stored: int = 0) -> Range:
        """The range that a setting gives. A share is of `stored` samples.

        >>> TuningSettings(synopsis="500..20%").range("synopsis", stored=10_000)
        Range(least=500, most=2000)
        """
        text: str = getattr(self, key)
        ends = [end.strip() for end in text.split("..")]
        shares = [key == "synopsis" and end.endswith("%") for end in ends]
        values = [_end(key, end, share) for end, share in zip(ends, shares, strict=True)]
        if len(ends) > 2 or any(map(math.isnan, values)):
            (least, most), example = _LIMITS[key], _EXAMPLES.get(key, '"2..8"')
            raise InputError(
                f"{key}: {text!r} is not a range within {least}..{most}; "
                f"write one such as {example}"
            )
        if shares[0] == shares[-1] and values[0] > values[-1]:
            raise InputError(f"{key}: {text!r} runs backwards; write the smaller end first")
        values = [
            max(2, round(value / 100 * stored)) if share else value
            for value, share in zip(values, shares, strict=True)
        ]
        return Range(min(values[0], values[-1]), values[-1])


def _end(key: str, text: str, share: bool) -> float:
    """NaN if it is not a value that `key` may have."""
    least, most = (1e-9, 100) if share else _LIMITS[key]
    try:
        value = float(text[:-1]) if share else float(text) if key == "keep" else int(text)
    except ValueError:
        return math.nan
    return value if least <= value <= most else math.nan


def _names(key: str, text: str, known: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(text.replace(",", " ").lower().split()))
    for name in names or ("",):
        if name not in known:
            raise InputError(f"{key}: {name!r} is unknown; {suggest(name, known)}")
    return names
