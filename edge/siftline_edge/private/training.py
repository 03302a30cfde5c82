"""A private site's training job. The worker process and the simulator both run this."""

import hashlib
import importlib.util
import sqlite3
import time
from collections import Counter
from itertools import compress

import numpy as np
from msgspec.structs import replace

from siftline_common.errors import ReleaseError, SiftlineError
from siftline_common.federated.changes import pack_changes, wanted_bytes
from siftline_common.federated.head import MOST_VALUES, Outputs, logits_of, train_head, widened
from siftline_common.federated.means import LEAST_BITS, MEANS, MOST_BITS, MOST_GROUPS, group_means
from siftline_common.learning.course import Synopsis
from siftline_common.protocol.parcels import Update, encode_parcel
from siftline_common.release.runtime import Model, ModelLoader
from siftline_common.samples.labels import positions, respelled, usual_spellings
from siftline_common.schema import MAX_CLASSES, Array
from siftline_edge.private.duty import LocalJob, LocalResult
from siftline_edge.private.store import read_samples
from siftline_edge.settings import AgentSettings
from siftline_edge.shelf import Shelf

HEAD, NETWORK, MEANS_ALONE = "head", "network", "class means"
_PAGE_SAMPLES = 64
_MEANS_FRAME_BYTES = 48


def train_locally(database: sqlite3.Connection, job: LocalJob, load: ModelLoader) -> LocalResult:
    try:
        return _train(database, job, load)
    except SiftlineError as error:
        return LocalResult(failure=str(error))


def _train(database: sqlite3.Connection, job: LocalJob, load: ModelLoader) -> LocalResult:
    call, settings, rng = job.call, job.settings, np.random.default_rng(job.seed)
    if (onnx := Shelf(database).get(job.digest)) is None:
        raise ReleaseError("the release was replaced before its training began")
    model = load(onnx)
    known, limit_s = model.schema.classes, settings.private_time_limit_s / 2
    inputs, labels = read_samples(database, model.schema.layout)
    rows, logits, embeddings = _run(model, inputs, limit_s, rng)
    firsts = _firsts(inputs, rows)
    given = [labels[row] for row in rows]
    classes, targets = _classes(given, firsts, known, settings.private_fewest)
    if not (usable := targets >= 0).any():
        excuse = f"it has no class with {settings.private_fewest} different labelled samples"
        return LocalResult(encode_parcel(Update(call.number, model.number, excuse)))
    samples = Synopsis(inputs[rows], targets, rows).take(usable)
    logits = logits[usable]
    wrong = samples.targets[logits.argmax(axis=1) != samples.targets]
    outputs = Outputs(widened(logits, len(classes)), embeddings[usable])

    counts, mistakes = (
        np.bincount(each, minlength=len(classes)) for each in (samples.targets, wrong)
    )
    new = list(classes[len(known) :])
    update = Update(call.number, model.number, "", new, counts.tolist(), mistakes.tolist())
    held = np.flatnonzero(counts).tolist()
    if call.means_for is not None and settings.private_means:
        asked = [k for k in held if k >= len(known) or k in call.means_for]
        # With nothing to tell it from, a training would only claim every sample for the class.
        alone = len(asked) == len(held) == 1
        room_bytes = _room_bytes(update, job) // (1 if alone else 2)
        if asked:
            once = np.where(firsts[usable], samples.targets, -1)
            update = _with_means(update, outputs, once, asked, room_bytes, settings)
        if alone:
            return LocalResult(encode_parcel(update), MEANS_ALONE)

    changes, trained = train_head(outputs, samples.targets, call, rng), HEAD
    if call.blueprint and settings.private_training == "auto" and importlib.util.find_spec("torch"):
        from siftline_common.federated.network import rebuilt, train_body

        if network := rebuilt(onnx, model, call.blueprint, classes, samples.inputs):
            changes |= train_body(network, changes, samples, outputs, call, rng, limit_s)
            trained = NETWORK
    if not all(np.isfinite(change).all() for change in changes.values()):
        raise ReleaseError("it diverged; lower the coordinator's training.learning_rate")
    packed = pack_changes(changes, min(wanted_bytes(changes, call.bits), _room_bytes(update, job)))
    return LocalResult(encode_parcel(replace(update, changes=update.changes + packed)), trained)


def _room_bytes(update: Update, job: LocalJob) -> int:
    return max(job.size_bytes - len(encode_parcel(update)), job.size_bytes // 4)


def _with_means(
    update: Update,
    outputs: Outputs,
    targets: Array,
    asked: list[int],
    room_bytes: int,
    settings: AgentSettings,
) -> Update:
    """Of the classes `asked` for. Short of room, there are fewer groups before they get coarser."""
    value_bytes, features = LEAST_BITS / 8, outputs.embeddings.shape[1]
    most = int(np.clip(room_bytes / (len(asked) * features * value_bytes), 1, MOST_GROUPS))
    by_class = {
        k: group_means(outputs.take(targets == k), k, most, settings.private_fewest) for k in asked
    }
    if not np.isfinite(means := np.concatenate(list(by_class.values()))).all():
        raise ReleaseError("the release's embeddings of its samples are not all numbers")
    size_bytes = min(means.size * MOST_BITS / 8 + _MEANS_FRAME_BYTES, room_bytes)
    groups = [len(by_class.get(k, ())) for k in range(len(update.samples))]
    return replace(update, changes=pack_changes({MEANS: means}, size_bytes), groups=groups)


def _run(
    model: Model, inputs: Array, limit_s: float, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """As many samples as time and memory allow, in order: their rows, logits and embeddings."""
    order, pages, until = rng.permutation(len(inputs)), [], time.monotonic() + limit_s
    for start in range(0, max(1, len(order)), _PAGE_SAMPLES):
        pages.append(model.run(inputs[order[start : start + _PAGE_SAMPLES]]))
        if time.monotonic() > until or len(pages) * pages[0][1].size > MOST_VALUES:
            break
    probabilities, embeddings = (np.concatenate(parts) for parts in zip(*pages, strict=True))
    back = np.argsort(order[: len(probabilities)])
    return order[back], logits_of(probabilities[back], model.conduct.offsets), embeddings[back]


def _firsts(inputs: Array, rows: Array) -> Array:
    """Flags those of `rows` that repeat no earlier one. The mean of ten copies is the sample."""
    digests = [hashlib.sha256(inputs[row].tobytes()).digest() for row in rows]
    return np.isin(np.arange(len(rows)), np.unique(digests, return_index=True)[1])


def _classes(
    labels: list[str], firsts: Array, known: tuple[str, ...], fewest: int
) -> tuple[tuple[str, ...], Array]:
    """The release's classes and then the site's own, and each label's position or −1.

    A class with too few `firsts` is left out, name and all: its change would describe those few.
    """
    labels = [str(label) for label in respelled(labels, known)]
    usual = usual_spellings(Counter(label for label in labels if label not in known))
    labels = [usual.get(label, label) for label in labels]
    counts = Counter(compress(labels, firsts))
    new = [name for name, count in counts.most_common() if count >= fewest and name not in known]
    classes = (*known, *new)[:MAX_CLASSES]
    enough = np.array([counts[label] >= fewest for label in labels], bool)
    return classes, np.where(enough, positions(labels, classes), -1)
