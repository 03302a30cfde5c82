"""Every family and layout, from a site's samples to the release that the site serves."""

import numpy as np
import pytest

from siftline_central.exchange.listing import Filter
from siftline_central.exchange.writing import export_samples
from siftline_common.learning.model_settings import FAMILIES
from siftline_common.samples.readers import Dataset, read_data
from siftline_common.schema import Clips, Column, Images, Sequences, Table
from tests.rigs import moving_squares

TINY = {"initial": 20, "selector": "all", "model__width": 4, "training__flips": False}
LAYOUTS = [
    Images((8, 8)),
    Clips((3, 6, 6, 1)),
    Sequences((12, 2)),
    Table(tuple(Column(f"x{i}") for i in range(6))),
]


def ramps(layout, count, seed, classes=3):
    """Noisy samples that rise, fall or stay flat along their first axis."""
    rng = np.random.default_rng(seed)
    kinds = np.arange(count) % classes
    ramp = np.linspace(0, 150, layout.shape[0]).reshape(-1, *[1] * (len(layout.shape) - 1))
    inputs = np.stack([ramp, ramp[::-1], 0 * ramp])[kinds] + rng.uniform(
        0, 100, (count, *layout.shape)
    )
    labels = np.array(["rises", "falls", "flat"], object)[kinds]
    return Dataset(layout, inputs.astype(layout.dtype), labels)


def accuracy_after_sending(fleet, seen, tested):
    fleet.wait(60)
    fleet.site.predict(seen.inputs, list(seen.labels))
    fleet.wait(600)
    fleet.retrain()
    assert (len(fleet.stored()), fleet.serving()) == (len(seen), {2})
    return np.mean(fleet.site.predict(tested.inputs, None).labels == tested.labels)


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: type(layout).__name__)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_class_first_seen_at_a_site_comes_back_in_a_release(rig, name, layout):
    initial = ramps(layout, 21, 0, classes=2)
    fleet = rig(
        data=initial,
        model__name=name,
        training__steps=30,
        training__batch_size=32,
        training__learning_rate=0.01,
        **TINY,
    )
    assert accuracy_after_sending(fleet, ramps(layout, 200, 1), ramps(layout, 50, 2)) >= 0.9


def test_a_fleet_learns_the_direction_of_motion_and_exports_its_clips(rig, tmp_path):
    initial, seen, tested = (moving_squares(n, seed=n) for n in (21, 200, 100))
    fleet = rig(data=initial, training__steps=100, **TINY)
    assert accuracy_after_sending(fleet, seen, tested) >= 0.9
    export_samples(fleet.store, tmp_path / "clips.npz", Filter())
    exported = read_data(tmp_path / "clips.npz").train.take(slice(20, None))
    assert sorted(map(bytes, exported.inputs)) == sorted(map(bytes, seen.inputs))


def test_a_clip_larger_than_a_packet_arrives_whole(rig):
    layout = Clips((6, 64, 64, 3))
    fleet = rig(data=ramps(layout, 21, 0), training__steps=1, training__batch_size=2, **TINY)
    clip = ramps(layout, 1, 1).inputs
    fleet.wait(60)
    fleet.site.predict(clip, ["rises"])
    fleet.wait(600)
    assert [sample.raw for sample in fleet.stored().values()] == [clip.tobytes()]
    assert fleet.counters.uplink_bytes > 48 * 1024
