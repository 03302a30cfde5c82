"""The live agent on the default MNIST model, against the same model with nothing around it.

Time is the CPU time of the whole process. The agent's runs until 3% of the samples have been
acknowledged by a real coordinator. All take turns on the same samples, and the median turn counts.
"""

import functools
import itertools
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
from speed_rig import SENDING, SHARE, Bench, Centre, wait_until

from siftline_central.project import open_store, read_settings
from siftline_common.release.manifest import INPUT
from siftline_common.release.runtime import Model, session_options
from siftline_edge import Agent

_BATCH = 64


@contextmanager
def live_agent(project: Path) -> Iterator[Agent]:
    with (
        Centre(project, SENDING) as live,
        Agent.open(live.scratch / "site", live.invite("site")) as agent,
    ):
        agent.wait_for_model(timeout=120)
        yield agent


def drain(agent: Agent) -> None:
    """Wait until all is scored and on disk, and its share has been acknowledged."""

    def sent() -> bool:
        status = agent.status()
        assert not status["overflowed"], "the agent skipped work"
        return status["acknowledged"] >= int(SHARE * status["seen"])

    wait_until(sent, poll_s=0.25)


def agent_figures(bench: Bench) -> dict:
    project, (images, labels) = bench.mnist_project(), bench.mnist()
    turns, count = 3 if bench.quick else 7, 32_000
    figures = {}
    with live_agent(project) as agent:
        peers = _peers(project)
        for name, size, samples in (("batch", _BATCH, count), ("single", 1, count // 4)):
            runs = {peer: functools.partial(_bare, run, size) for peer, run in peers.items()}
            runs["unlabelled"] = lambda x, _, size=size: _answer(agent, size, x, None)
            runs["labelled"] = lambda x, y, size=size: _answer(agent, size, x, y)
            seconds = {key: [] for key in runs}
            for turn, (key, run) in itertools.product(range(turns + 1), runs.items()):
                taken = samples // 8 if key == "torch" else samples  # one by one, it is slow
                rows = (turn * samples + np.arange(taken)) % len(images)
                given, began = (images[rows], labels[rows]), time.process_time()
                run(*given)
                if key not in peers:
                    drain(agent)
                seconds[key] += [(time.process_time() - began) / taken] if turn else []  # warmed up
            micros = {key: 1e6 * np.median(each) for key, each in seconds.items()}
            figures |= {f"{name}_{key}_us": each for key, each in micros.items()}
            for peer, key in (("onnxruntime", f"{name}_ratio"), ("torch", f"{name}_vs_torch")):
                figures[key] = min(
                    np.median(np.divide(seconds[peer], seconds[ours]))
                    for ours in ("unlabelled", "labelled")
                )
        status = agent.status()
    return figures | {"share_sent": status["acknowledged"] / status["seen"]}


def thread_figures(bench: Bench) -> dict:
    """Samples a second by the wall clock, with the whole process held to one core and to two."""
    project, (images, _) = bench.mnist_project(), bench.mnist()
    count = 12_800  # these fit the agent's queue, so that no turn gains by overflowing it
    cores, figures = sorted(os.sched_getaffinity(0)), {}
    with live_agent(project) as agent:
        for name, size in (("batch", _BATCH), ("single", 1)):
            rates = {(1, 1): [], (1, 2): [], (2, 1): [], (2, 2): [], (2, 8): []}
            for _, (held, callers) in itertools.product(range(1 if bench.quick else 9), rates):
                _hold_to(cores[:held])
                answer = functools.partial(_answer, agent, size, labels=None)
                with ThreadPoolExecutor(callers) as threads:
                    began = time.perf_counter()
                    list(threads.map(answer, np.array_split(images[:count], callers)))
                    agent.flush()
                    rates[held, callers].append(count / (time.perf_counter() - began))
                drain(agent)
            rate = {key: np.median(each) for key, each in rates.items()}
            figures[f"{name}_per_s"] = {f"{k}_cores_{n}_callers": r for (k, n), r in rate.items()}
            figures[f"{name}_cores_speedup"] = rate[2, 2] / rate[1, 2]
    _hold_to(cores)
    return figures


def _hold_to(cores: list[int]) -> None:
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cores)


def _answer(agent: Agent, size: int, images: np.ndarray, labels: np.ndarray | None) -> None:
    if size == 1:
        given = itertools.repeat(None) if labels is None else labels
        for image, label in zip(images, given, strict=False):
            agent.predict(image, label)
        return
    for start in range(0, len(images), size):
        rows = slice(start, start + size)
        agent.predict_batch(images[rows], None if labels is None else labels[rows])


def _bare(run: Callable[[np.ndarray], object], size: int, images: np.ndarray, _: object) -> None:
    for start in range(0, len(images), size):
        run(images[start : start + size])


def _peers(project: Path) -> dict[str, Callable[[np.ndarray], object]]:
    """Each gives probabilities and nothing else, on one thread."""
    import torch

    from siftline_central.training.master import Master
    from siftline_common.learning.networks import Network
    from siftline_common.learning.settings import Recipe

    with open_store(project) as store:
        onnx, weights = store.history.model(1), store.history.weights(1)
    session = onnxruntime.InferenceSession(onnx, session_options(), ["CPUExecutionProvider"])
    network = Network(Model(onnx).schema, Recipe(model=read_settings(project).model))
    network.load_state_dict(Master.load(weights).trained)
    network.eval()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    return {
        "onnxruntime": lambda images: session.run(["probabilities"], {INPUT: images}),
        "torch": lambda images: network(torch.from_numpy(images))[0].softmax(dim=1),
    }
