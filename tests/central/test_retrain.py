import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch

from siftline_common.errors import InputError, ReleaseError, SiftlineError
from siftline_common.release.runtime import Model
from siftline_common.schema import Column, Images, Schema, Sequences, Table
from tests.recipes import recipe, train_release

TABLE = Table((Column("x"), Column("y")))
LAYOUTS = [Images((8, 8)), Sequences((12, 2)), TABLE]


def samples(layout, classes=2, count=60):
    """Class k has values near 100k."""
    targets = np.arange(count) % classes
    noise = np.random.default_rng(0).integers(0, 20, (count, *layout.shape))
    inputs = (noise.T + 100 * targets).T.astype(layout.dtype)
    inputs.flags.writeable = False
    return inputs, targets


def train(layout=TABLE, *, classes=2, count=60, seed=0, weights=None, **settings):
    return train_release(
        *samples(layout, classes, count),
        Schema(layout, tuple("abc"[:classes])),
        recipe(**{"steps": 20, "batch_size": 16} | settings),
        number=1,
        seed=seed,
        weights=weights,
    )


def accuracy(release, classes=2):
    model = Model(release)
    inputs, targets = samples(model.schema.layout, classes)
    return (model.run(inputs)[0].argmax(axis=1) == targets).mean()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: type(layout).__name__)
def test_two_read_only_samples_are_enough_for_a_release(layout):
    release, _ = train(layout, count=2)
    assert accuracy(release) == 1


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: type(layout).__name__)
def test_the_seed_alone_decides_the_bytes(layout):
    first = train(layout, steps=3, width=4)
    torch.rand(1)
    assert train(layout, steps=3, width=4) == first
    assert train(layout, steps=3, width=4, seed=1) != first


def test_the_callers_random_state_and_threads_are_untouched():
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    train(steps=1, width=2, threads=threads + 1)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads


def test_a_warm_start_goes_on_from_the_last_weights():
    first, weights = train()
    second, _ = train(weights=weights, seed=1, steps=1, learning_rate=1e-9)
    inputs, _ = samples(TABLE)
    np.testing.assert_allclose(Model(second).run(inputs)[0], Model(first).run(inputs)[0], atol=0.01)


def test_a_warm_start_learns_an_appended_class():
    release, _ = train(classes=3, weights=train()[1], steps=80)
    assert accuracy(release, classes=3) == 1


def test_a_changed_width_starts_afresh():
    assert train(width=5, weights=train()[1]) == train(width=5)


def test_weights_of_another_format_are_refused():
    weights = safetensors.torch.save({"w": torch.zeros(1)}, metadata={"siftline_format": "99"})
    with pytest.raises(SiftlineError, match="format 99"):
        train(weights=weights)


def test_damaged_weights_are_refused():
    with pytest.raises(SiftlineError, match="damaged"):
        train(weights=b"not weights at all")


def test_divergence_names_the_setting_to_change():
    with pytest.raises(ReleaseError, match="learning_rate"):
        train(learning_rate=1e30)


def test_no_samples_is_an_input_error():
    with pytest.raises(InputError, match="no labelled samples"):
        train(count=0)


def test_reading_the_settings_does_not_import_torch():
    code = "import sys, siftline_common.learning.settings; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
