"""The first release of a project without labels. It gives every class the same chance.

Its embedding still tells like samples from unlike ones, so selectors pass over near-duplicates. A
backbone goes out with it, since a site may download its first release outside its budget.
"""

import time
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from siftline_central.jobs import TrainJob
from siftline_central.store.database import Store
from siftline_central.store.records import Concept, Evidence, Flips, Release, Trained
from siftline_central.training.export import export
from siftline_central.training.learners import Learnt
from siftline_central.training.master import Master
from siftline_central.training.packages import make_packages
from siftline_common.learning.encoders import encoder_for
from siftline_common.learning.trainable import Manner, Trainable
from siftline_common.protocol.messages import Offer
from siftline_common.protocol.reports import Duel
from siftline_common.release.manifest import Conduct, digest_of, known_input
from siftline_common.samples.codec import fidelities
from siftline_common.schema import Array, Clips, Images, Layout, Schema, Table, sample_bytes
from siftline_common.site_settings import LOSSLESS
from siftline_common.summaries.views import Views, fit_views

_POINTS = 8  # along each side of an image, a clip or a sequence
_LEGIBLE = "AVIF 85"  # nothing can measure a fidelity yet, and people must see what they label
_LEGIBLE_SIDE = 48
_VIEWED, _VIEWED_BYTES = 2000, 100_000_000


class _Blank(Trainable):
    def __init__(self, schema: Schema) -> None:
        super().__init__(schema.layout, len(schema.classes), Manner())
        self.encoder = encoder_for(_as_numbers(schema.layout))

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        coded = self.encoder(inputs)
        if sides := [int(side) for side in coded.shape[2:]]:
            pools: list[Any] = [functional.avg_pool1d, functional.avg_pool2d, functional.avg_pool3d]
            coded = pools[len(sides) - 1](coded, [max(1, side // _POINTS) for side in sides])
        embedding = coded.flatten(1)
        return embedding[:, :1] * torch.zeros(self.classes), embedding

    def calibrate(self, inputs: Array) -> None:
        """It has seen nothing to measure."""

    def inherit(self, state: dict[str, Tensor]) -> bool:
        return False


def blank_release(store: Store, job: TrainJob, examples: Array) -> Trained:
    """`examples` are unlabelled, and may be none. A model with weights of its own is not blank."""
    began, layout, model = time.perf_counter(), store.identity.layout, job.recipe.model
    schema, conduct = Schema(layout, job.classes), Conduct(job.metric.resolved(np.ones(2)))
    examples = examples if len(examples) else _made_up(layout)
    if model.built_in or model.is_linear or model.is_own:
        onnx, weights = _without_backbone(job, schema, examples, conduct)
    else:
        learnt = _untrained_head(store, job, schema, examples)
        onnx, weights = learnt.release(job.number, conduct), learnt.weights()
    packages, files = make_packages(store.history, None, b"", onnx)
    large = isinstance(layout, Images | Clips) and min(layout.shape[-3:][:2]) >= _LEGIBLE_SIDE
    lossy = large and job.bytes_per_seen is not None and _LEGIBLE in fidelities(layout)
    none = Duel(job.number, job.number)
    release = Release(
        offer=Offer(job.number, digest_of(onnx), packages),
        base=None,
        classes=job.classes,
        metric=conduct.metric,
        fidelity=_LEGIBLE if lossy else LOSSLESS,
        flips=Flips(False),
        concept=Concept(),
        training_samples=0,
        outdated_samples=0,
        labels_taken=0,
        train_seconds=time.perf_counter() - began,
        score=None,
        scored_on=0,
        evidence=Evidence(none, none, {}, none, none),
        blank=not model.weights,
    )
    return Trained(release, weights, files)


def first_views(store: Store, taught: Array) -> Views:
    """Later releases keep them, so the first few labelled samples get the company of the latest."""
    layout, samples = store.identity.layout, store.samples
    last, most = samples.last_position(), min(_VIEWED, _VIEWED_BYTES // sample_bytes(layout))
    with samples.snapshot():
        latest = samples.inputs(samples.present(np.arange(max(0, last - most), last) + 1))
    return fit_views(layout, latest if len(latest) > len(taught) else taught)


def _without_backbone(
    job: TrainJob, schema: Schema, examples: Array, conduct: Conduct
) -> tuple[bytes, bytes]:
    if job.recipe.model.is_own:
        from siftline_central.training.own_model import OwnLearner

        own = OwnLearner(job.recipe).untrained(schema, examples)
        onnx = own.release(job.number, conduct)  # a model that cannot be exported is refused now
        if job.recipe.model.weights:
            return onnx, own.weights()
    onnx = export(_Blank(schema), schema, examples, number=job.number, conduct=conduct)
    return onnx, Master().save()


def _untrained_head(store: Store, job: TrainJob, schema: Schema, examples: Array) -> Learnt:
    from siftline_central.training.backbones import BackboneLearner

    return BackboneLearner(job.recipe, store.folder).untrained(schema, examples)


def _as_numbers(layout: Layout) -> Layout:
    """Categories count by their codes, as none may be known yet."""
    if not isinstance(layout, Table):
        return layout
    return Table(tuple(type(column)(column.name) for column in layout.columns))


def _made_up(layout: Layout) -> Array:
    """Samples for the checks of an export: noise, and the same over a ramp."""
    noise = known_input(layout)
    ramp = np.linspace(0, 200 if layout.dtype is np.uint8 else 1, noise.size).reshape(noise.shape)
    return np.concatenate([noise, ramp + noise / 8, ramp[:, ::-1] + noise / 8]).astype(layout.dtype)
