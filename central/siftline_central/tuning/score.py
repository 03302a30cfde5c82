"""Score: one figure for an accuracy and a training time. More is better."""

import functools
import math
from collections.abc import Callable

import numpy as np

from siftline_central.tuning.settings import TuningSettings
from siftline_common.errors import InputError
from siftline_common.plugins import instance_of, load_object
from siftline_common.schema import Array

Score = Callable[[Array, Array], Array]  # of accuracies and seconds, which broadcast


def subito(accuracy: Array, seconds: Array, *, weight: float, target_s: float) -> Array:
    """SuBiTO's: λ·accuracy − (1 − λ)·tanh(seconds / target − 1), with `weight` for λ."""
    return np.asarray(weight * accuracy - (1 - weight) * np.tanh(seconds / target_s - 1))


def score_for(settings: TuningSettings) -> Score:
    """The user's own function is given one pair of floats at a time."""
    name, target_s = settings.score, settings.target_latency_s
    if name == "subito":
        return functools.partial(subito, weight=settings.accuracy_weight, target_s=target_s)
    own = instance_of(load_object(name), name)

    def checked(accuracy: float, seconds: float) -> float:
        try:
            value = float(own(float(accuracy), float(seconds)))
        except Exception as error:  # the user's code may raise anything
            fault = f"raised {type(error).__name__}: {error}"
        else:
            if math.isfinite(value):
                return value
            fault = f"gave {value}"
        raise InputError(f"tuning.score: {name}({accuracy:.4g}, {seconds:.4g}) {fault}")

    checked(0.5, target_s)  # before any trial is paid for
    return np.vectorize(checked, otypes=[float])
