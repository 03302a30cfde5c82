"""What sites would have reported of the audit samples that were labelled at the centre."""

import numpy as np

from siftline_central.store.database import Store
from siftline_central.store.records import Release
from siftline_central.store.samples import INITIAL
from siftline_common.protocol.reports import Duel, Tally
from siftline_common.release.runtime import Model, ModelLoader
from siftline_common.release.scoring import duel
from siftline_common.samples.labels import positions, respelled
from siftline_common.schema import sample_bytes

_MOST_BYTES, _MOST_SAMPLES = 2_000_000, 256  # run in one period, as ingest waits meanwhile
# The same for large models: samples times the bytes of all that run, down to a few samples.
_MODEL_BYTES, _FEWEST_SAMPLES = 1_000_000_000, 8


class Audits:
    def __init__(self, store: Store, load_model: ModelLoader) -> None:
        self._store = store
        self._load_model = load_model
        self._loaded: dict[int, Model] = {}

    def answer(self, release: Release, labels_taken: int) -> tuple[dict[int, Tally], list[Duel]]:
        """Tallies by site, and duels with the rivals, on what was labelled since that count."""
        samples = self._store.samples
        index = samples.audits_labelled_here(labels_taken)
        most = min(_MOST_SAMPLES, 1 + _MOST_BYTES // sample_bytes(self._store.identity.layout))
        numbers = [release.number, *self._store.history.rollout().rivals]
        model_bytes = len(numbers) * release.offer.packages[0].size_bytes
        most = min(most, max(_FEWEST_SAMPLES, _MODEL_BYTES // model_bytes))
        index = index.take(np.flatnonzero(index.measuring & (index.sites != INITIAL))[-most:])
        if not len(index.positions):
            return {}, []
        inputs, (serving, *rivals) = samples.inputs(index.positions), self._models(numbers)
        labels = respelled(index.labels, release.classes)
        truth, served = positions(labels, release.classes), serving.run(inputs)[0].argmax(axis=1)
        sent = {site: index.sites == site for site in set(index.sites.tolist())}
        tallies = {
            site: Tally.of_labels(release.number, served[rows], truth[rows])
            for site, rows in sent.items()
        }
        return tallies, [
            duel(serving, served, rival, rival.run(inputs)[0].argmax(axis=1), labels)
            for rival in rivals
        ]

    def _models(self, numbers: list[int]) -> list[Model]:
        """Only these stay loaded, as each may hold hundreds of MB."""
        self._loaded = {n: model for n, model in self._loaded.items() if n in numbers}
        for number in numbers:
            if number not in self._loaded:
                self._loaded[number] = self._load_model(self._store.history.model(number))
        return [self._loaded[number] for number in numbers]
