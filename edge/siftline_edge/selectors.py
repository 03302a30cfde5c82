"""Selectors say how much each sample would teach the model. The highest scores are sent first.

The fixed rules follow Jiang, Zhu, Tan and Liston, "Training Sample Selection for Deep Learning of
Distributed Data" (ICIP 2017). Below, p is a sample's probabilities and y its label.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from siftline_common.config import suggest
from siftline_common.errors import InputError
from siftline_common.plugins import instance_of, load_object
from siftline_common.schema import Array
from siftline_edge.auto import Auto
from siftline_edge.batch import UNKNOWN_CLASS, UNLABELLED, Batch

__all__ = ["BUILT_IN", "UNKNOWN_CLASS", "UNLABELLED", "Batch", "Selector", "load_selector"]


@runtime_checkable
class Selector(Protocol):
    def score(self, batch: Batch) -> Array:
        """One number a sample: higher is sent sooner, and NaN is not sent. One thread calls it."""


def confidence(batch: Batch) -> Array:
    """Lowest max p first."""
    return np.asarray(1 - batch.probabilities.max(axis=1))


def margin(batch: Batch) -> Array:
    """Smallest gap between the two largest p first."""
    top = np.partition(batch.probabilities, -2, axis=1)
    return np.asarray(1 - (top[:, -1] - top[:, -2]))


def entropy(batch: Batch) -> Array:
    """Highest entropy first, in nats."""
    p = batch.probabilities
    return np.asarray(-(p * np.log(np.maximum(p, 1e-30))).sum(axis=1))


def wrong_first(batch: Batch) -> Array:
    """Mistakes before correct answers, least confident first in each."""
    wrong = batch.probabilities.argmax(axis=1) != batch.labels
    return np.where(batch.labelled, wrong + confidence(batch), np.nan)


def loss(batch: Batch) -> Array:
    """Lowest p[y] first. The logarithm keeps apart probabilities too small to subtract from 1."""
    own, _ = _own_and_rival(batch)
    return np.asarray(-np.log(np.maximum(own, 1e-30)))


def boundary(batch: Batch) -> Array:
    """Smallest absolute gap between p[y] and the best other class first."""
    own, rival = _own_and_rival(batch)
    return np.asarray(1 - np.abs(own - rival))


def auto(batch: Batch) -> Array:
    """`Auto` with no memory of other batches. A site gets its own from `load_selector`."""
    return Auto().score(batch)


def everything(batch: Batch) -> Array:
    """Equal scores, so the oldest goes first."""
    return np.zeros(len(batch))


def uniform(batch: Batch) -> Array:
    return batch.draws


def _own_and_rival(batch: Batch) -> tuple[Array, Array]:
    """p[y], which is NaN without a label and 0 for an unknown class, and the best other p."""
    p = batch.probabilities
    is_own = np.arange(p.shape[1]) == batch.labels[:, None]
    own = np.where(batch.labelled, (p * is_own).sum(axis=1), np.nan)
    return own, (p * ~is_own).max(axis=1)


@dataclass(frozen=True)
class Rule:
    """A selector without state."""

    rule: Callable[[Batch], Array]
    needs_labels: bool = False

    def score(self, batch: Batch) -> Array:
        return self.rule(batch)


BUILT_IN = {
    "auto": Rule(auto),
    "all": Rule(everything),
    "random": Rule(uniform),
    "confidence": Rule(confidence),
    "margin": Rule(margin),
    "entropy": Rule(entropy),
    "wrong-first": Rule(wrong_first, needs_labels=True),
    "loss": Rule(loss, needs_labels=True),
    "boundary": Rule(boundary, needs_labels=True),
}


def load_selector(name: str) -> Selector:
    """A built-in selector, or the class, object or function at `module:name` or `file.py:name`."""
    if name == "auto":
        return Auto()
    if name in BUILT_IN:
        return BUILT_IN[name]
    if ":" not in name:
        raise InputError(
            f"unknown selector {name!r}; {suggest(name, BUILT_IN)} (or write file.py:object)"
        )
    found = instance_of(load_object(name), name)
    if isinstance(found, Selector):
        return found
    if not callable(found):
        raise InputError(f"{name} is no selector: it needs a method score(batch)")
    return Rule(found)
