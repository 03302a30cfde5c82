"""A learner as bytes, from which it goes on exactly as it would have. Zeros are left out."""

import json

import msgspec
import numpy as np

from siftline_common.errors import InputError
from siftline_common.learning.linear.learner import Learner
from siftline_common.learning.linear.settings import LinearSettings, Rule
from siftline_common.learning.linear.snapshots import Snapshot
from siftline_common.schema import Array

FORMAT = 1
Name = bool | int | float | str


class _Entries(msgspec.Struct, array_like=True):
    positions: bytes
    values: bytes

    @classmethod
    def of(cls, positions: Array, values: Array) -> "_Entries":
        return cls(positions.astype("<i4").tobytes(), values.astype("<f4").tobytes())

    @classmethod
    def nonzero(cls, matrix: Array) -> "_Entries":
        positions = np.flatnonzero(matrix != 0)
        return cls.of(positions, matrix.take(positions))

    def within(self, matrix: Array) -> tuple[Array, Array]:
        positions, values = np.frombuffer(self.positions, "<i4"), np.frombuffer(self.values, "<f4")
        if len(positions) != len(values) or not np.isfinite(values).all():
            raise ValueError("its weights are damaged")
        if ((positions < 0) | (positions >= matrix.size)).any():
            raise ValueError("its weights do not fit its shape")
        return positions, values


class _Versioned(msgspec.Struct):
    format: int


class _Saved(_Versioned):
    rule: Rule
    settings: LinearSettings
    features: int
    columns: int
    classes: list[Name]
    counts: tuple[int, int]
    generator: str  # JSON, as its integers are too long for MessagePack
    weights: _Entries
    theta: _Entries | None
    snapshots: list[tuple[float, float, _Entries]]


def encode(learner: Learner, classes: list[Name]) -> bytes:
    """`classes` are the caller's names for the positions."""
    saved = _Saved(
        FORMAT,
        learner.rule,
        learner.settings,
        len(learner.weights) - 1,
        learner.weights.shape[1],
        classes,
        (learner.rows_seen, learner.average.last_update),
        json.dumps(learner.average.rng.bit_generator.state),
        _Entries.nonzero(learner.weights),
        _Entries.nonzero(learner.theta) if learner.rule == "fsol" else None,
        [(s.key, s.log_weight, _Entries.of(*s.compact())) for s in learner.average.snapshots],
    )
    return msgspec.msgpack.encode(saved)


def decode(content: bytes) -> tuple[Learner, list[Name]]:
    try:
        if (found := msgspec.msgpack.decode(content, type=_Versioned).format) != FORMAT:
            raise ValueError(f"it has format {found}, and this Siftline reads {FORMAT}")
        saved = msgspec.msgpack.decode(content, type=_Saved)
        learner = Learner(saved.rule, saved.settings, saved.features, saved.columns, 0)
        learner.rows_seen, learner.average.last_update = saved.counts
        for matrix, entries in (learner.weights, saved.weights), (learner.theta, saved.theta):
            if entries:
                matrix.put(*entries.within(matrix))
        rng, snapshots = learner.average.rng, learner.average.snapshots
        rng.bit_generator.state = json.loads(saved.generator)
        for key, log_weight, entries in saved.snapshots:
            snapshots.append(Snapshot(key, log_weight))
            snapshots[-1].note(*entries.within(learner.weights))
    except (msgspec.DecodeError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"this is not a saved classifier: {error}") from error
    return learner, saved.classes
