"""False alarms and delays of the drift detector, beside River's ADWIN and DDM.

Briefly trained releases answer a pool of held-out samples once, as they are and under each shift.
Streams then draw from the pools, 200 samples a report. Tables are shuffled first, so that a still
stream is still. The video is synthetic: a scene is a run of slightly noisy copies of one sample.
"""

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

import click
import numpy as np
from numpy.random import Generator
from river.drift import ADWIN
from river.drift.binary import DDM
from scipy import ndimage

from siftline_central.decisions.drift import KlDetector, Window
from siftline_central.training.learners import learner_for
from siftline_common.learning.course import Course
from siftline_common.learning.settings import Recipe, TrainingSettings
from siftline_common.protocol.reports import CONFIDENCE_BINS
from siftline_common.release.runtime import Model
from siftline_common.samples.readers import read_data
from siftline_common.schema import Array, Images, Schema
from siftline_common.summaries.views import BINS, Views, count_inputs, fit_views, view_names

SEED = 1000
REPORT = 200  # samples
COST = 0.10  # of accuracy, for every shift
PATIENCE = 40  # reports after a shift; one that is missed counts as one more
TAKES = 3  # noisy copies of each sample, for the frames of a scene
SOURCES = {
    "mnist": ("mnist.npz", None, ()),
    "gas": ("gas.csv.gz", "gas", ("batch",)),
    "electricity": ("electricity.csv.gz", "class", ("date",)),
}

Shift = Callable[[Array, Array, float, Generator], tuple[Array, Array]]  # of strength 0 to 1
Order = Callable[[Array, int, Generator], Array]  # positions in a pool, given its labels


@dataclass(frozen=True)
class Pool:
    """What a site would count for each of N samples. Answers and errors are releases × N."""

    bins: Array
    predicted: Array
    confidence: Array
    wrong: Array

    def window(self, rows: Array, release: int, labelled: bool) -> tuple[Window, Array]:
        model = release % len(self.wrong)
        bins, wrong = self.bins[rows], self.wrong[model, rows[: len(rows) * labelled]]
        views = bins.shape[1]
        inputs = np.bincount((bins + BINS * np.arange(views)).ravel(), minlength=BINS * views)
        predicted = np.bincount(self.predicted[model, rows])
        confidence = np.bincount(self.confidence[model, rows], minlength=CONFIDENCE_BINS)
        counts = inputs.reshape(views, BINS), predicted, confidence
        return Window(release, *counts, len(wrong), int(wrong.sum())), wrong


@dataclass(frozen=True)
class Project:
    name: str
    schema: Schema
    views: Views
    models: list[Model]
    inputs: Array
    labels: Array

    def pool(self, inputs: Array, labels: Array, releases: int) -> Pool:
        counts = [count_inputs(self.views, self.schema.layout, one[None]) for one in inputs]
        answers = np.array([model.run(inputs)[0] for model in self.models[:releases]])
        confidence = np.minimum(answers.max(axis=2) * CONFIDENCE_BINS, CONFIDENCE_BINS - 1)
        predicted = answers.argmax(axis=2)
        return Pool(np.argmax(counts, 2), predicted, confidence.astype(int), predicted != labels)


def start_project(data: Path, name: str, seed: int, *, quick: bool) -> Project:
    """Views from the first 100 samples, and two releases, of which the second learnt from more."""
    file, label, ignore = SOURCES[name]
    samples = read_data(data / file, label=label, ignore=ignore).train
    samples = samples.take(np.random.default_rng(seed).permutation(len(samples))[:6000])
    classes, labels = np.unique(samples.labels.astype(str), return_inverse=True)
    schema = Schema(samples.layout, tuple(classes.tolist()))
    learner = learner_for(Recipe(training=TrainingSettings(steps=60 if quick else 200)))
    models, weights = [], None
    for number, n in enumerate((1500, 3000), 1):
        course = Course.whole(samples.inputs[:n], labels[:n])
        learnt = learner.learn(course, schema, seed=seed, weights=weights)
        weights = learnt.weights()
        models.append(Model(learnt.release(number)))
    views = fit_views(schema.layout, samples.inputs[:100])
    held_out = slice(3000, 3600 if quick else None)
    return Project(name, schema, views, models, samples.inputs[held_out], labels[held_out])


def _like(inputs: Array, values: Array) -> Array:
    pixels = inputs.dtype == np.uint8
    return (values.round().clip(0, 255) if pixels else values).astype(inputs.dtype)


def noise(x: Array, y: Array, strength: float, rng: Generator) -> tuple[Array, Array]:
    scale = 255 if x.dtype == np.uint8 else 2 * x.std(axis=0)
    return _like(x, x + strength * scale * rng.standard_normal(x.shape, np.float32)), y


def dimming(x: Array, y: Array, strength: float, rng: Generator) -> tuple[Array, Array]:
    return _like(x, x * (1 - strength)), y


def rotation(x: Array, y: Array, strength: float, rng: Generator) -> tuple[Array, Array]:
    angle = 45 * strength * rng.choice([-1, 1])
    return ndimage.rotate(x, angle, axes=(1, 2), reshape=False, order=1), y


def blur(x: Array, y: Array, strength: float, rng: Generator) -> tuple[Array, Array]:
    return _like(x, ndimage.gaussian_filter(x.astype(np.float32), 3 * strength, axes=(1, 2))), y


def offset(x: Array, y: Array, strength: float, rng: Generator) -> tuple[Array, Array]:
    """An eighth of the columns, side by side, read too high or too low."""
    width = max(x.shape[1] // 8, 1)
    chosen = np.roll(np.arange(x.shape[1]) < width, rng.integers(x.shape[1]))
    return _like(x, x + 4 * strength * rng.choice([-1, 1]) * chosen * x.std(axis=0)), y


def gain(x: Array, y: Array, strength: float, rng: Generator) -> tuple[Array, Array]:
    return _like(x, x * np.exp(2 * strength * rng.standard_normal(x.shape[1]))), y


def label_swap(x: Array, y: Array, strength: float, rng: Generator) -> tuple[Array, Array]:
    """Some samples of two classes trade labels. The inputs do not move."""
    a, b = rng.choice(y.max() + 1, 2, replace=False)
    swapped = ((y == a) | (y == b)) & (rng.random(len(y)) < strength)
    return x, np.where(swapped, a + b - y, y)


def costly(project: Project, shift: Shift, rng: Generator) -> Pool:
    """The pool under `shift`, at the strength that costs the first release ten points."""

    def shifted(strength: float, seed: int) -> tuple[Array, Array]:
        return shift(project.inputs, project.labels, strength, np.random.default_rng(seed))

    def error(strength: float, seed: int) -> float:
        inputs, labels = shifted(strength, seed)
        return float((project.models[0].run(inputs)[0].argmax(axis=1) != labels).mean())

    wanted = error(0, 0) + COST
    seeds = rng.integers(2**32, size=50).tolist()
    seed = next(seed for seed in seeds if error(1, seed) >= wanted)  # some columns do not matter
    low, high = 0.0, 1.0
    for _ in range(8):
        middle = (low + high) / 2
        low, high = (middle, high) if error(middle, seed) < wanted else (low, middle)
    return project.pool(*shifted((low + high) / 2, seed), releases=1)


def still_pool(project: Project, rng: Generator) -> Pool:
    """The samples as they are, followed by their noisy takes."""
    takes = [noise(project.inputs, project.labels, 0.01, rng)[0] for _ in range(TAKES)]
    inputs = np.concatenate([project.inputs, *takes])
    return project.pool(inputs, np.tile(project.labels, 1 + TAKES), len(project.models))


def independent(labels: Array, count: int, rng: Generator) -> Array:
    return rng.integers(len(labels), size=count)


def _runs(mean: float, count: int, rng: Generator, *, skewed: bool = False) -> Array:
    """The number of the run that each of `count` samples is in."""
    enough = int(2 * count / mean) + 100
    lengths = (
        np.ceil(rng.lognormal(np.log(mean) - 0.5, 1, enough)).astype(int)
        if skewed
        else rng.geometric(1 / mean, enough)
    )
    return np.repeat(np.arange(enough), lengths)[:count]


def scenes(mean: float, *, skewed: bool = False) -> Order:
    def order(labels: Array, count: int, rng: Generator) -> Array:
        runs = _runs(mean, count, rng, skewed=skewed)
        subjects = rng.integers(len(labels), size=runs[-1] + 1)
        return subjects[runs] + len(labels) * rng.integers(1, TAKES + 1, size=count)

    return order


def _of_classes(labels: Array, wanted: Array, rng: Generator) -> Array:
    sizes = np.bincount(labels)
    return np.argsort(labels)[(sizes.cumsum() - sizes)[wanted] + rng.integers(sizes[wanted])]


def class_runs(labels: Array, count: int, rng: Generator) -> Array:
    """Different samples of one class, 50 in a row on average."""
    runs = _runs(50, count, rng)
    return _of_classes(labels, rng.choice(labels, runs[-1] + 1)[runs], rng)


def wandering(labels: Array, count: int, rng: Generator) -> Array:
    """The classes' shares wander about their means, and forget over five reports."""
    level, wanted = rng.standard_normal(labels.max() + 1), []
    for _ in range(count // REPORT):
        level = 0.8 * level + 0.6 * rng.standard_normal(len(level))
        shares = np.exp(0.4 * level)
        wanted.append(rng.choice(len(level), REPORT, p=shares / shares.sum()))
    return _of_classes(labels, np.concatenate(wanted), rng)


CORRELATED: dict[str, Order] = {
    "scenes of 5": scenes(5),
    "scenes of 20": scenes(20),
    "skewed scenes of 30": scenes(30, skewed=True),
    "scenes of 100": scenes(100),
    "scenes of 400": scenes(400),
    "scenes of 2,000": scenes(2000),
    "class runs": class_runs,
    "wandering shares": wandering,
}
Stream = list[tuple[Window, Array]]  # each report, and whether each of its answers was wrong


def kl_alarms(project: Project, stream: Stream, setting: float = 1) -> Iterator[bool]:
    detector, names = KlDetector(setting), view_names(project.views, project.schema.layout)
    return (bool(detector.update(window, names, project.schema.classes)) for window, _ in stream)


def peer_alarms(peer: type, stream: Stream) -> Iterator[bool]:
    """River's detector at its defaults. It sees every error in order, and restarts on a release."""
    for _, reports in itertools.groupby(stream, lambda report: report[0].release):
        detector = peer()
        for _, wrong in reports:
            alarmed = False
            for error in wrong.tolist():
                detector.update(error)
                alarmed |= detector.drift_detected
            yield alarmed


WATCHERS: dict[str, Callable[[Project, Stream], Iterator[bool]]] = {
    "": kl_alarms,
    "adwin_": lambda _, stream: peer_alarms(ADWIN, stream),
    "ddm_": lambda _, stream: peer_alarms(DDM, stream),
}


def still_stream(project: Project, pool: Pool, order: Order, length: int, rng: Generator) -> Stream:
    """Half of the streams get a new release every 5 to 10 reports, and the rest every 250."""
    rows = order(project.labels, length * REPORT, rng).reshape(length, REPORT)
    gaps = rng.integers(5, 11, length) if rng.random() < 0.5 else np.full(length, 250)
    releases = np.repeat(np.arange(length), gaps)[:length].tolist()
    return [pool.window(*report, True) for report in zip(rows, releases, strict=True)]


def false_alarms(
    pools: list[tuple[Project, Pool]], order: Order, reports: int, rng: Generator
) -> dict[str, float]:
    """In 1,000 reports. Half of the reports are in streams of 50, and half in long ones."""
    half = reports // 2
    watchers = WATCHERS | {"at_10_": lambda project, stream: kl_alarms(project, stream, 10)}
    lengths = [half // len(pools)] * len(pools)
    lengths += np.bincount(np.arange(reports - sum(lengths)) // 50).tolist()
    counts = dict.fromkeys(watchers, 0)
    for length, (project, pool) in zip(lengths, itertools.cycle(pools)):
        stream = still_stream(project, pool, order, length, rng)
        for name, watcher in watchers.items():
            counts[name] += sum(watcher(project, stream))
    return {name: 1000 * count / reports for name, count in counts.items()}


def shifted_stream(
    project: Project, still: Pool, shifted: Pool, start: int, rng: Generator, how: str
) -> Stream:
    """`start` still reports, and then shifted ones."""
    count, size = (start + PATIENCE) * REPORT, len(project.labels)
    order = CORRELATED.get(how, independent)
    rows = order(project.labels, count, rng).reshape(-1, REPORT) % size
    # Release 1 is answered by the second model. Release 2 is again the one that the shift costs.
    first = start - 3 if how == "after a release" else 0
    return [
        (still if i < start else shifted).window(each, 1 + (i >= first), how != "unlabelled")
        for i, each in enumerate(rows)
    ]


def delay(alarms: Iterator[bool], start: int) -> int:
    """1 is an alarm at the first shifted report."""
    after = itertools.islice(alarms, start, None)
    return next((i for i, alarmed in enumerate(after, 1) if alarmed), PATIENCE + 1)


DELAYS = {
    "labelled": "delay_reports",
    "unlabelled": "delay_reports_unlabelled",
    "after a release": "delay_reports_after_release",
    "scenes of 5": "delay_reports_scenes_5",
    "scenes of 20": "delay_reports_scenes_20",
}


def shifts(pools: list[tuple[Project, Pool]]) -> list[tuple[Project, Pool, Shift]]:
    of_images = (noise, dimming, rotation, blur, label_swap)
    of_tables = (noise, offset, gain, label_swap)
    return [
        (project, pool, shift)
        for project, pool in pools
        for shift in (of_images if isinstance(project.schema.layout, Images) else of_tables)
    ]


def delays(
    pools: list[tuple[Project, Pool]], count: int, rng: Generator
) -> tuple[list[dict[str, float]], list[str]]:
    """For each shift, its cost and its delays by the name of their figure; and what it was."""
    trials, names = [], []
    for project, still, shift in itertools.islice(itertools.cycle(shifts(pools)), count):
        shifted, start = costly(project, shift, rng), int(rng.integers(10, 60))
        cost = shifted.wrong.mean() - still.wrong[0, : len(project.labels)].mean()
        trial = {"shift_cost_points": 100 * float(cost)}
        for how, key in DELAYS.items():
            if how == "unlabelled" and shift is label_swap:
                continue
            stream = shifted_stream(project, still, shifted, start, rng, how)
            for name in [""] if how == "unlabelled" else WATCHERS:
                trial[name + key] = delay(WATCHERS[name](project, stream), start)
        trials.append(trial)
        names.append(f"{project.name}, {shift.__name__}")
    return trials, names


def _row(title: str, *cells: float | str | None) -> None:
    texts = [f"{cell:.2f}" if isinstance(cell, int | float) else cell or "" for cell in cells]
    click.echo(f"{title:<32}" + "".join(f"{text:>12}" for text in texts))


def detection_figures(data: Path, out: Path, *, quick: bool) -> dict[str, float]:
    """Print the tables. Each shift's delays go to drift_detection.json in `out`."""
    rng = np.random.default_rng(SEED)
    projects = [start_project(data, name, SEED, quick=quick) for name in SOURCES]
    pools = [(project, still_pool(project, rng)) for project in projects]
    reports = 800 if quick else 20_000
    figures: dict[str, float] = {}

    _row("False alarms in 1,000 reports", "KL", "ADWIN", "DDM", "KL at 10")
    rates = {}
    for kind, order in {"independent": independent, **CORRELATED}.items():
        share = 1 if order is independent else len(CORRELATED)
        rates[kind] = false_alarms(pools, order, reports // share, rng)
        _row(kind, *rates[kind].values())
    for name, alone in rates["independent"].items():
        correlated = fmean(rates[kind][name] for kind in CORRELATED)
        figures[f"{name}false_alarms_per_1000"] = max(alone, correlated)
        figures[f"{name}false_alarms_per_1000_independent"] = alone
        figures[f"{name}false_alarms_per_1000_correlated"] = correlated
    _row("all correlated", *(fmean(rates[k][name] for k in CORRELATED) for name in rates[kind]))

    trials, names = delays(pools, len(shifts(pools)) if quick else 50, rng)
    for key in trials[0]:
        figures[key] = float(median(trial[key] for trial in trials if key in trial))
    _row("Median delay, in reports", "KL", "ADWIN", "DDM", "KL missed")
    for how, key in DELAYS.items():
        missed = [trial[key] > PATIENCE for trial in trials if key in trial]
        medians = (figures.get(name + key) for name in WATCHERS)
        _row(how, *medians, f"{sum(missed)} of {len(missed)}")
    out.mkdir(parents=True, exist_ok=True)
    details = [{"shift": name, **trial} for name, trial in zip(names, trials, strict=True)]
    (out / "drift_detection.json").write_text(json.dumps(details, indent=1))
    return figures
