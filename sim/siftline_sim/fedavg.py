"""The baseline: stock Flower FedAvg, where every site trains on all that it has in every round.

It has the run's split, first model and training recipe. Whole float32 models travel both ways, and
are counted in whole sealed MQTT packets. It pays for no control traffic, and no link fails.
"""

import copy
import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from siftline_central import invites, project
from siftline_central.federation.flower import aggregate
from siftline_central.federation.settings import FederationSettings
from siftline_central.training.master import Master
from siftline_common.federated.changes import Tensors
from siftline_common.learning.course import Course
from siftline_common.learning.fit import batch_size, fit, repeatable
from siftline_common.learning.networks import Network
from siftline_common.learning.trainable import probabilities
from siftline_common.metric import Metric
from siftline_common.protocol.framing import Topics, publish_bytes
from siftline_common.protocol.messages import CHUNK_BYTES, Chunk
from siftline_common.protocol.sealing import coordinator_channel
from siftline_common.release.scoring import score_answers
from siftline_common.samples.labels import class_names, positions
from siftline_common.samples.readers import Data
from siftline_common.schema import Array, Schema
from siftline_sim.engine import Progress
from siftline_sim.plan import Plan, final_test
from siftline_sim.results import Result, Round
from siftline_sim.scenario import Baseline, Scenario


class FedAvgRun:
    def __init__(self, scenario: Scenario, plan: Plan, data: Data) -> None:
        self._scenario = scenario
        self._plan = plan
        self._test = data.test and final_test(data.test, scenario, plan)
        settings = scenario.settings(len(plan.names))[0]
        with tempfile.TemporaryDirectory(prefix="siftline-") as scratch:
            first = project.create_project(Path(scratch), plan.initial, settings, wall=0)
            with project.open_store(Path(scratch)) as store:
                master, name = Master.load(store.history.weights(1)), store.identity.project
        site = invites.new_site("any")
        self._channel = coordinator_channel(
            Topics(settings.broker.prefix, name), site.address, site.key
        )
        self.metric = first.metric
        self._training = replace(settings.training, flips=first.flips.used, time_limit="1day")
        self._classes = tuple(dict.fromkeys([*first.classes, *class_names(plan.given)]))
        with repeatable(scenario.seed, 1):
            self._network = Network(Schema(plan.stream.layout, self._classes), settings.recipe)
        self._network.inherit(master.trained)
        self._first = self._network
        self.model_bytes = self._packet_bytes(_arrays(self._network))

    def rounds(self, count: int, epochs: int, *, ahead: bool = False) -> Iterator[Round]:
        """Round 0 is the first model. With `ahead`, sites hold all their data from the start."""
        self._network = copy.deepcopy(self._first)
        answers = np.full(len(self._plan.stream), None, object)
        plan, sites, size = self._plan, len(self._plan.names), len(self._plan.stream)
        targets, updates, seconds = positions(plan.given, self._classes), 0, 0.0
        for number in range(count + 1):
            if number:
                start, end = size * (number - 1) // count, size if ahead else size * number // count
                if not ahead:
                    answers[start:end] = self._answer(plan.stream.inputs[start:end])
                usable, began = targets[:end] >= 0, time.perf_counter()
                parts = [np.flatnonzero(usable & (plan.site_of[:end] == i)) for i in range(sites)]
                parts = [rows for rows in parts if len(rows)]
                self._train(parts, targets, number, epochs)
                updates, seconds = updates + len(parts), seconds + time.perf_counter() - began
            seen, test = answers.astype(bool), self._test
            tested = self._marks(test.labels, self._answer(test.inputs)) if test else (None, None)
            streamed = self._marks(plan.stream.labels[seen], answers[seen])
            yield Round(
                round=number,
                release=number + 1,
                time_s=self._scenario.duration_s * number / count,
                accuracy=tested[0],
                stream_accuracy=streamed[0],
                samples_sent=0,
                uplink_bytes=updates * self.model_bytes,
                downlink_bytes=(number + 1) * sites * self.model_bytes,
                train_seconds=seconds,
                score=tested[1],
                stream_score=streamed[1],
            )

    def _train(self, parts: list[Array], targets: Array, number: int, epochs: int) -> None:
        results = []
        seeds = np.random.default_rng([self._scenario.seed, number]).integers(
            2**31, size=len(parts)
        )
        for rows, seed in zip(parts, seeds.tolist(), strict=True):
            network = copy.deepcopy(self._network)
            steps = epochs * math.ceil(len(rows) / batch_size(network.layout, self._training))
            # At the whole rate, a longer training takes sites too far apart for their average.
            rate = self._training.learning_rate / epochs
            settings = replace(self._training, steps=steps, epochs=epochs + 1, learning_rate=rate)
            with repeatable(seed, settings.threads):
                course = Course.whole(self._plan.stream.inputs[rows], targets[rows])
                fit(network, course, settings, seed=seed, warm=True)
            results.append(_arrays(network))
        if results:
            start, weights = _arrays(self._network), [len(rows) for rows in parts]
            joined = aggregate(FederationSettings("fedavg"), start, results, weights)
            state = {name: torch.from_numpy(array) for name, array in joined.items()}
            self._network.load_state_dict(state, strict=False)

    def _answer(self, inputs: Array) -> Array:
        if not len(inputs):
            return np.zeros(0, object)
        with repeatable(0, self._training.threads):
            best = probabilities(self._network, inputs).argmax(axis=1)
        return np.asarray(np.array(self._classes, object)[best])

    def _marks(self, labels: Array, answers: Array) -> tuple[float | None, ...]:
        metrics = Metric("accuracy"), self.metric
        return tuple(score_answers(each, self._classes, labels, answers) for each in metrics)

    def _packet_bytes(self, arrays: Tensors) -> int:
        content = b"".join(array.tobytes() for array in arrays.values())
        starts = enumerate(range(0, len(content), CHUNK_BYTES))
        chunks = (Chunk(bytes(6), index, content[at : at + CHUNK_BYTES]) for index, at in starts)
        return sum(publish_bytes(self._channel.topic, len(self._channel.seal(c))) for c in chunks)


def run_fedavg(scenario: Baseline, plan: Plan, data: Data, progress: Progress) -> Result:
    run, rounds = FedAvgRun(scenario, plan, data), []
    count = scenario.rounds or 0
    for each in run.rounds(count, scenario.local_epochs):
        rounds.append(each)
        progress(each.round / count, f"round {each.round}")
    first, last = rounds[0], rounds[-1]
    return Result(
        selector="fedavg",
        limit="no limit",
        seed=scenario.seed,
        live=False,
        accuracy=last.accuracy,
        initial_accuracy=first.accuracy,
        stream_accuracy=last.stream_accuracy,
        initial_stream_accuracy=None,
        metric=run.metric.title,
        score=last.score,
        initial_score=first.score,
        stream_score=last.stream_score,
        initial_stream_score=None,
        samples_seen=len(plan.stream),
        samples_sent=0,
        uplink_bytes=last.uplink_bytes,
        downlink_bytes=last.downlink_bytes,
        first_release_bytes=first.downlink_bytes,
        everything_bytes=0,
        releases=last.release,
        retrains=count,
        train_seconds=last.train_seconds,
        release=last.release,
        samples_by_class={},
        samples_by_fidelity={},
        uplink_by_kind={"updates": last.uplink_bytes},
        downlink_by_kind={"releases": last.downlink_bytes},
        rounds=rounds,
        timeline=[],
        sites=[],
        skipped=data.skipped,
    )


def _arrays(network: Network) -> Tensors:
    """Weights and statistics. The integer buffers are the same everywhere, or only count steps."""
    state = network.state_dict()
    return {name: each.numpy().copy() for name, each in state.items() if each.is_floating_point()}
