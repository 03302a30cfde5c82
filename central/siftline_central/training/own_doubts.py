"""Signs that the user's model has been given the wrong class order or preprocessing."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace
from scipy.optimize import linear_sum_assignment

from siftline_common.errors import InputError
from siftline_common.learning.course import Synopsis
from siftline_common.learning.own_network import OwnNetwork
from siftline_common.learning.preprocessing import Preprocessing, has_pixels
from siftline_common.learning.trainable import probabilities
from siftline_common.schema import Array, sample_bytes

_SAMPLES, _BYTES = 500, 10_000_000
_GOOD = 0.9  # above this accuracy, no other preprocessing is tried
_FEWEST_MENDED = 5
_FOR_ANY_ORDER = 8  # samples a class; with fewer, some order would fit by chance
_NEAR_CHANCE = 0.2  # of the way from guessing to perfect


def find_doubt(network: OwnNetwork, classes: tuple[str, ...], samples: Synopsis) -> str | None:
    """What to tell the user, if anything."""
    classes = classes[: network.classes]
    rows = np.flatnonzero(samples.targets < len(classes))
    most = min(_SAMPLES, max(16, _BYTES // sample_bytes(network.layout)))
    samples = samples.take(np.random.default_rng(0).permutation(rows)[:most])
    if len(samples) == 0:
        return None
    targets, answers = samples.targets, probabilities(network, samples.inputs).argmax(axis=1)
    accuracy = float(np.mean(answers == targets))
    found = f"{network.settings.name} is right on {accuracy:.0%} of {len(targets)} samples"
    cures = list(_orders(classes, targets, answers))
    if accuracy < _GOOD:
        cures += _preprocessings(network, samples)
    # A cure must halve the mistakes. The first of equals is the simplest.
    cure, better = max(cures, key=lambda cure: cure[1], default=("", 0.0))
    gain = better - accuracy
    if gain >= (1 - accuracy) / 2 and gain * len(targets) >= _FEWEST_MENDED:
        return f"{found}, and on {better:.0%} {cure}. If it was trained so, start again so."
    chance = float(np.bincount(targets, minlength=len(classes))[answers].mean()) / len(targets)
    if accuracy - chance < _NEAR_CHANCE * (1 - chance):
        return (
            f"{found}, which is near chance. Check its weights, the order of its classes "
            "(--classes), and its preprocessing (scale, mean, std, colour and size under [model])."
        )
    return None


def _orders(
    classes: tuple[str, ...], targets: Array, answers: Array
) -> Iterator[tuple[str, float]]:
    orders = {"the order of sorted(), as ImageFolder has it": np.argsort(np.array(classes))}
    if len(targets) >= _FOR_ANY_ORDER * len(classes):
        counts = np.zeros((len(classes), len(classes)))
        np.add.at(counts, (answers, targets), 1)
        orders["this order"] = linear_sum_assignment(counts, maximize=True)[1]
    for title, order in orders.items():
        names = ", ".join(classes[place] for place in order[:20]) + ", …" * (len(order) > 20)
        yield f"with --classes in {title}: {names}", float(np.mean(order[answers] == targets))


def _preprocessings(network: OwnNetwork, samples: Synopsis) -> Iterator[tuple[str, float]]:
    declared = network.preprocessing
    for changes in _usual_preprocessings(network, samples.inputs):
        try:
            other = Preprocessing(network.layout, replace(network.settings, **changes))
            other.load_state_dict(declared.state_dict())
        except (InputError, RuntimeError):  # it is for other channels
            continue
        other.fills_missing, network.preprocessing = declared.fills_missing, other
        try:
            answers = probabilities(network, samples.inputs).argmax(axis=1)
        finally:
            network.preprocessing = declared
        options = " ".join(f"--set model.{key}={value}" for key, value in changes.items())
        yield f"with {options}", float(np.mean(answers == samples.targets))


def _usual_preprocessings(network: OwnNetwork, inputs: Array) -> Iterator[dict[str, Any]]:
    def listed(numbers: Array) -> str:
        return ",".join(f"{number:.4g}" for number in numbers)

    is_grey = has_pixels(network.layout) and inputs.ndim == 3
    values = inputs.reshape(-1, 1 if is_grey else inputs.shape[-1])
    values = np.ma.masked_invalid(values[:: 1 + len(values) // 100_000].astype(float))
    scale = {}
    if has_pixels(network.layout):
        scale, values = {"scale": "1/255"}, values / 255
        yield scale | {"mean": 0, "std": 1}
        yield scale | {"mean": "0.485,0.456,0.406", "std": "0.229,0.224,0.225"}
        yield scale | {"mean": 0.5, "std": 0.5}
        yield {"scale": 1, "mean": 0, "std": 1}
        yield {"colour": "rgb" if network.settings.colour == "bgr" else "bgr"}
    means, spreads = values.mean(axis=0).filled(0), values.std(axis=0).filled(1)
    yield scale | {"mean": listed(means), "std": listed(np.where(spreads > 0, spreads, 1))}
