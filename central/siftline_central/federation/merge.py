"""A retrain in a fleet with private sites.

The coordinator is one participant among them. It trains the serving weights on its stored samples
just as a private site does on its own, and Flower's strategy joins all the changes. Its usual,
longer training would move the weights so far that the sites' changes no longer fitted, and would
forget whatever only they can teach.

A site that has sent no changes keeps its weight, as a vote for no change. Classes that only private
sites hold are not left to the average: the last layer is then fitted to their means.
"""

import copy

import msgspec
import numpy as np
import torch

from siftline_central.federation.flower import Moments, aggregate
from siftline_central.federation.orphans import restoring_change
from siftline_central.federation.shares import (
    read_shares,
    row_emphasis,
    weights_of,
    with_new_classes,
)
from siftline_central.federation.stand_ins import StandIns
from siftline_central.jobs import TrainJob
from siftline_central.store.database import Store
from siftline_central.store.records import Merged, Release
from siftline_central.store.updates import MOMENTS
from siftline_common.errors import ProtocolError
from siftline_common.federated.changes import Shape, Tensors
from siftline_common.federated.head import BIASES, HEAD, MOST_VALUES, WEIGHTS, Outputs, train_head
from siftline_common.federated.last_layer import LastLayer, NoLastLayerError
from siftline_common.federated.network import body_of, train_body
from siftline_common.learning.course import Course, Synopsis
from siftline_common.learning.trainable import Trainable
from siftline_common.schema import Array, sample_bytes

_FEW = 10  # with fewer stored samples of a class, the gate can say nothing of it
_MOST_ALLOWANCE = 0.05
_LEARNT, _PROGRESS = 0.03, 0.9  # an error that needs no more retrains, and a fall that earns one
_PAGE_BYTES = 250_000


class _Saved(msgspec.Struct):
    """FedAdam's moments after `release`, as float32s."""

    release: int
    rounds: int
    means: dict[str, bytes]
    squares: dict[str, bytes]


class Merge:
    """Give `learn` to the course as what to do `instead`. Then `merged` tells what it did."""

    def __init__(
        self, store: Store, job: TrainJob, base: Release, rng: np.random.Generator
    ) -> None:
        assert job.gathered is not None
        self._store = store
        self._job = job
        self._gathered = job.gathered
        self._base = base
        self._rng = rng
        self._shares = read_shares(store, job.gathered, base)
        self.classes = with_new_classes(store.history.newest().classes, self._shares)
        self.merged: Merged | None = None
        self.moments = b""

    def learn(self, classes: tuple[str, ...], network: Trainable, course: Course) -> bool:
        """False leaves `network` to the usual training."""
        if not self._shares:
            return False
        try:
            last = LastLayer.of(network, course.first.inputs[:2])
        except NoLastLayerError as error:
            self.merged = Merged(ignored={share.site: str(error) for share in self._shares})
            return False
        last.blank(np.arange(len(classes)) >= len(self._base.classes))
        body, features = body_of(network, last), len(last.centre)
        shapes = {name: tuple(tensor.shape) for name, tensor in body.items()}
        shapes |= {WEIGHTS: (len(classes), features), BIASES: (len(classes),)}

        stored = np.bincount(course.first.targets, minlength=len(classes))
        # Its selected samples stand for all the traffic that they were selected from.
        standing_for = stored * (course.stored + self._gathered.shared_seen) / stored.sum()
        held = np.array([share.by_class(share.update.samples, classes) for share in self._shares])
        wrong = np.array([share.by_class(share.update.wrong, classes) for share in self._shares])
        counts, private = np.vstack([standing_for, held]), (stored < _FEW) & held.any(axis=0)
        theirs, described, ignored = self._read(shapes, classes, private)
        stand_ins = StandIns.joined(list(described.values())) if described else None
        fitted = np.isin(np.arange(len(classes)), stand_ins.targets if stand_ins else ())
        sites = sorted({*theirs, *described})
        present = np.array([share.site in sites for share in self._shares])
        orphans = (stored == 0) & private & ~held[present].any(axis=0)

        samples = course.first
        if len(samples) > (most := MOST_VALUES // features):
            samples = samples.take(np.sort(self._rng.choice(len(samples), most, replace=False)))
        changes = self._averaged(network, samples, orphans, theirs, counts, private & ~fitted)
        before = _outputs(network, samples.inputs) if orphans.any() or stand_ins else None
        _apply(changes, network, last, orphans)
        if before and stand_ins:
            after, traffic = _outputs(network, samples.inputs), counts.sum(axis=0)
            moved, call = stand_ins.moved(before, after), self._gathered.call
            last.add(moved.fitting_change(last, after, samples.targets, traffic, call, self._rng))
        if before and orphans.any():
            last.add(restoring_change(before, _outputs(network, samples.inputs), orphans))

        mistakes = float(wrong[present][:, private].sum())
        missed = mistakes / max(1.0, float(held[present][:, private].sum()))
        earlier = self._base.merged.private_error if self._base.merged else 0
        self.merged = Merged(
            sites=tuple(sites),
            private_classes=tuple(np.flatnonzero(private).tolist()),
            allowance=min(_MOST_ALLOWANCE, mistakes / float(counts.sum()) / 2),
            private_error=missed,
            unfinished=missed > _LEARNT and (missed < _PROGRESS * earlier or earlier <= _LEARNT),
            ignored=ignored,
        )
        return True

    def _own_changes(self, network: Trainable, samples: Synopsis, orphans: Array) -> Tensors:
        call, limit_s = self._gathered.call, self._job.recipe.training.time_limit_s
        LastLayer.of(network, samples.inputs[:2]).blank(orphans)
        outputs = _outputs(network, samples.inputs)
        head = train_head(outputs, samples.targets, call, self._rng)
        return head | train_body(network, head, samples, outputs, call, self._rng, limit_s)

    def _read(
        self, shapes: dict[str, Shape], classes: tuple[str, ...], private: Array
    ) -> tuple[dict[int, Tensors], dict[int, StandIns], dict[int, str]]:
        """By site: the changes and the means that fit, and what is wrong with the other updates."""
        theirs, described, ignored = {}, {}, {}
        wanted = private & self._gathered.settings.takes_means
        for share in (each for each in self._shares if each.lag is not None):
            try:
                changes = share.changes(shapes, classes)
                stand_ins = share.stand_ins(shapes[WEIGHTS][1], classes, wanted)
            except ProtocolError as error:
                ignored[share.site] = str(error)
                continue
            if _moves(changes):  # Flower's clipping divides by an update's length
                theirs[share.site] = changes
            if len(stand_ins.targets):
                described[share.site] = stand_ins
        return theirs, described, ignored

    def _averaged(
        self,
        network: Trainable,
        samples: Synopsis,
        orphans: Array,
        theirs: dict[int, Tensors],
        counts: Array,
        emphasised: Array,
    ) -> Tensors:
        """`counts` is participants × classes, and `emphasised` flags classes."""
        heard = np.array([True, *(share.site in theirs for share in self._shares)])
        weights = weights_of(counts)[heard]
        own = self._own_changes(copy.deepcopy(network), samples, orphans)
        if self._gathered.settings.is_weighted:
            _emphasise([own, *theirs.values()], row_emphasis(counts, emphasised)[heard])
        changes = {name: change * weights[0] for name, change in own.items()}
        if theirs:
            joined = self._joined([own, *theirs.values()], weights)
            changes |= {name: change * weights.sum() for name, change in joined.items()}
        return changes

    def _joined(self, changes: list[Tensors], weights: Array) -> Tensors:
        """Of the tensors that a site may have trained. The first changes are the coordinator's."""
        names = {*HEAD, *(name for each in changes[1:] for name in each)}
        start = {name: np.zeros_like(own) for name, own in changes[0].items() if name in names}
        moments = self._moments(start)
        settings, results = self._gathered.settings, [start | each for each in changes]
        scales = dict.fromkeys(start, 1.0)
        if settings.strategy == "fedadam":
            scales = {name: _typical([each[name] for each in results]) for name in start}
        results = [{name: each[name] / scales[name] for name in start} for each in results]
        joined = aggregate(settings, start, results, weights.tolist(), moments)
        if moments.means:
            means, squares = (
                {name: tensor.astype("<f4").tobytes() for name, tensor in each.items()}
                for each in (moments.means, moments.squares)
            )
            saved = _Saved(self._job.number, moments.rounds, means, squares)
            self.moments = msgspec.msgpack.encode(saved)
        return {name: change * scales[name] for name, change in joined.items()}

    def _moments(self, start: Tensors) -> Moments:
        """Those that led to the serving release. New classes and tensors start from zero."""
        content = self._store.journal.memory(MOMENTS)
        saved = msgspec.msgpack.decode(content, type=_Saved) if content else None
        if saved is None or saved.release != self._base.number:
            return Moments()

        def grown(flat: dict[str, bytes]) -> Tensors:
            return {
                name: np.frombuffer(flat.get(name, b"").ljust(zero.nbytes, b"\0"), "<f4").reshape(
                    zero.shape
                )
                for name, zero in start.items()
            }

        return Moments(saved.rounds, grown(saved.means), grown(saved.squares))


@torch.no_grad()
def _apply(changes: Tensors, network: Trainable, last: LastLayer, orphans: Array) -> None:
    for name in HEAD:
        changes[name][orphans] = changes[name][~orphans].mean(axis=0)
    last.add(changes)
    for name, tensor in body_of(network, last).items():
        tensor.add_(torch.from_numpy(changes[name]))


def _emphasise(changes: list[Tensors], emphasis: Array) -> None:
    for each, factors in zip(changes, emphasis.astype(np.float32), strict=True):
        each |= {name: (each[name].T * factors).T for name in HEAD if name in each}


def _typical(changes: list[Array]) -> float:
    return float(np.sqrt(np.mean([np.square(change).mean() for change in changes]))) + 1e-12


def _moves(changes: Tensors) -> bool:
    return any(np.square(change).any() for change in changes.values())


@torch.no_grad()
def _outputs(network: Trainable, inputs: Array) -> Outputs:
    page = 1 + _PAGE_BYTES // sample_bytes(network.layout)
    pages = [network(torch.tensor(inputs[i : i + page])) for i in range(0, len(inputs), page)]
    return Outputs(*(torch.cat(parts).numpy() for parts in zip(*pages, strict=True)))
