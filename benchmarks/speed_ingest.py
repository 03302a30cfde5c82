"""Samples a second into the live coordinator's store, against a paho client that only listens.

Both get MNIST through the same Mosquitto. Parcels are coded beforehand, and the listener's messages
already wait at the broker when its time begins, so no sender holds either back.
"""

import itertools
import time

import numpy as np
from paho.mqtt import client as paho
from speed_crowd import SMALL_PARCEL, Crowd, coded
from speed_rig import HOST, MB, SENDING, Bench, Centre

from siftline_edge.uplink import PARCELS_IN_FLIGHT

_SITES = 8
_PARCEL_SAMPLES = {"ingest": 280, "ingest_8kB": SMALL_PARCEL}  # a site with a backlog sends 44 kB


def ingest_figures(bench: Bench) -> dict:
    images, labels = (each[: 28_000 if bench.quick else None] for each in bench.mnist())
    parcels = {name: coded(images, labels, size) for name, size in _PARCEL_SAMPLES.items()}
    seconds = {name: [] for name in ("bare", *parcels)}
    with Centre(bench.mnist_project(), SENDING) as live:
        crowd = Crowd(live, _SITES, in_flight=_SITES * PARCELS_IN_FLIGHT)
        for _ in range(3 if bench.quick else 5):
            seconds["bare"].append(_listen(live.port, images))
            for name, batches in parcels.items():
                seconds[name].append(crowd.deliver(batches)[:2])
    figures = {}
    for name, taken in seconds.items():
        wall_s, spent_s = np.median(taken, axis=0)
        figures[f"{name}_samples_per_s"] = len(images) / wall_s
        figures[f"{name}_cpu_us"] = 1e6 * spent_s / len(images)
        if name in parcels:
            ratios = np.median(np.divide(seconds["bare"], taken), axis=0)
            figures[f"{name}_ratio"], figures[f"{name}_cpu_ratio"] = ratios
    return figures


def coarse_figures(bench: Bench) -> dict:
    """The coordinator's CPU time for what sites send when they are short of bytes."""
    images, labels = (each[: 2000 if bench.quick else 10_000] for each in bench.mnist())
    figures = {}
    with Centre(bench.mnist_project(), SENDING) as live:
        crowd = Crowd(live, _SITES, in_flight=_SITES * PARCELS_IN_FLIGHT)
        for fidelity in ("4 levels", "AVIF 55"):
            batches = coded(images, labels, 200, fidelity)
            size_bytes, spent_s = sum(b.size_bytes for b in batches), crowd.deliver(batches).cpu_s
            figures[f"ingest_{fidelity.replace(' ', '_')}"] = {
                "sample_bytes": size_bytes / len(images),
                "sample_cpu_us": 1e6 * spent_s / len(images),
                "cpu_s_per_mb": MB * spent_s / size_bytes,
            }
    return figures


def _listen(port: int, images: np.ndarray) -> tuple[float, float]:
    """At QoS 0, with each sample's raw bytes."""
    listener, sender = (paho.Client(paho.CallbackAPIVersion.VERSION2) for _ in range(2))
    heard = itertools.count(1)
    listener.on_subscribe = lambda *_: sender.connect(HOST, port)
    listener.on_message = lambda *_: next(heard) == len(images) and listener.disconnect()
    listener.connect(HOST, port)
    listener.subscribe("bare")
    while not sender.socket():
        listener.loop()
    for image in images[:-1]:
        sender.publish("bare", image.tobytes())
    last = sender.publish("bare", images[-1].tobytes(), qos=1)
    while not last.is_published():
        sender.loop()
    sender.disconnect()
    began, cpu_before = time.perf_counter(), time.process_time()
    listener.loop_forever()
    return time.perf_counter() - began, time.process_time() - cpu_before
