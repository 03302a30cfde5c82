"""The demo: three cameras teach one model, as live processes over the embedded broker."""

import numpy as np

from siftline_common.samples.readers import Data, Dataset
from siftline_common.schema import Array, Images
from siftline_sim.cameras import demo_frames
from siftline_sim.plan import Plan
from siftline_sim.scenario import Scenario


def digit_set(frames: Array, digits: Array) -> Dataset:
    return Dataset(Images(frames.shape[1:]), frames, digits.astype(str).astype(object))


def demo_run() -> tuple[Scenario, Plan, Data]:
    frames = demo_frames()
    initial = digit_set(frames.initial_x, frames.initial_y)
    stream = digit_set(frames.stream_x, frames.stream_y)
    names, site_of = np.unique(frames.stream_site, return_inverse=True)
    return (
        Scenario(data="Digits through three cameras", live=True, rounds=3, share=0.03),
        Plan(initial, stream, stream.labels, site_of, names.tolist()),
        Data(stream, digit_set(frames.test_x, frames.test_y)),
    )
