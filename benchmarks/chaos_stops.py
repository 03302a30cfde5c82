"""SIGTERM, at a moment when a process has as much as possible to end."""

import random
import time
from pathlib import Path

import av
import numpy as np
from chaos_rig import SIDE, Field, bars, bars_project, field_of
from PIL import Image
from speed_rig import wait_until

from siftline_central.brokers.embedded import HOST
from siftline_central.project import read_settings
from siftline_central.store.commands import Retrain

# Neither ever returns, and the teacher lets no other thread of its process run.
_STUBBORN = """
import time

def teacher(samples):
    sum(range(10**12))

def source(feed):
    time.sleep(10**6)
"""
_CHILDREN = ("web.server", "brokers.embedded", "teacher_worker", "training.worker")
_ENDLESS = 10**6  # steps


def _every_input(scratch: Path, broker_port: int) -> list[object]:
    images, labels = bars(2000, np.random.default_rng(0))
    np.savez(scratch / "replay.npz", x_train=images, y_train=labels)
    (scratch / "photos").mkdir()
    for number, image in enumerate(images[:200]):
        Image.fromarray(image).save(scratch / "photos" / f"{number}.png")
    with av.open(scratch / "film.avi", "w") as container:
        stream = container.add_stream("ffv1", 10, width=SIDE, height=SIDE, pix_fmt="gray")
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "gray")))
        container.mux(stream.encode())
    return [
        *("--replay", scratch / "replay.npz", "--rate", 20),
        *("--watch", scratch / "photos", "--video", scratch / "film.avi"),
        *("--source", f"{scratch / 'stubborn.py'}:source"),
        *("--local-broker", f"mqtt://{HOST}:{broker_port}", "--topic", "line/+"),
        *("--predictions", scratch / "answers.jsonl", "--predictions-topic", "answers"),
    ]


def _stop_both(field: Field, rng: random.Random) -> tuple[float, float]:
    coordinator, (site,) = field.coordinator, field.sites
    site.options += _every_input(field.scratch, read_settings(coordinator.folder).broker.port)
    field.start()
    coordinator.submit(Retrain())
    wait_until(lambda: all(map(coordinator.children, _CHILDREN)), poll_s=0.1)
    time.sleep(8 * rng.random() ** 2)  # the worker is loading torch, or training
    # Whichever is second stops without a broker, or without a site.
    taken_s = {program: program.stop() for program in rng.sample([site, coordinator], 2)}
    return taken_s[site], taken_s[coordinator]


def stop_figures(seeds: range, scratch: Path, made: Path | None = None) -> dict[str, float]:
    """`Program.stop` raises on an exit code other than 0, and on a child that is left."""
    made, taken_s = made or bars_project(scratch), []
    for seed in seeds:
        (here := scratch / str(seed)).mkdir()
        (here / "stubborn.py").write_text(_STUBBORN)
        settings = {"labelling.teacher": f"{here}/stubborn.py:teacher", "training.steps": _ENDLESS}
        with field_of(here, made, settings=settings) as field:
            taken_s.append(_stop_both(field, random.Random(seed)))
    agent_s, coordinator_s = np.max(taken_s, axis=0).tolist()
    return {"stops": len(seeds), "agent_stop_s": agent_s, "coordinator_stop_s": coordinator_s}
