import numpy as np
import onnx
import pytest
import torch

from siftline_central.training.patches import make_patch
from siftline_common.learning.fit import repeatable
from siftline_common.learning.lattice import UNIT, rounded
from siftline_common.learning.networks import Network
from siftline_common.schema import Column, Images, Schema, Sequences, Table
from tests.recipes import recipe, train_release

IMAGES = Images((8, 8))
LAYOUTS = [IMAGES, Sequences((12, 2)), Table((Column("x"), Column("y")))]


@pytest.fixture(autouse=True)
def _one_seeded_thread():
    with repeatable(seed=0, threads=1):
        yield


def table(columns):
    return Table(tuple(Column(f"x{i}") for i in range(columns)))


def network_for(layout, width=4):
    return Network(Schema(layout, ("a", "b")), recipe(width=width)).eval()


def nudge(network, by=0.02):
    for weights in network.parameters():
        weights.data += by * torch.randn_like(weights)


def release(layout, weights=None, classes="ab", **settings):
    inputs = np.random.default_rng(0).integers(0, 255, (30, *layout.shape)).astype(layout.dtype)
    return train_release(
        inputs,
        np.arange(30) % len(classes),
        Schema(layout, tuple(classes)),
        recipe(**{"steps": 10, "batch_size": 8, "width": 16} | settings),
        number=1,
        seed=int(weights is None),
        weights=weights,
    )


def tensors(model):
    graph = onnx.load_model_from_string(model).graph
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}


def weights_in(model):
    return {name: values for name, values in tensors(model).items() if name.endswith(".weight")}


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: type(layout).__name__)
def test_releases_hold_whole_units_under_the_same_names(layout):
    first, weights = release(layout)
    second, _ = release(layout, weights)
    assert tensors(first).keys() == tensors(second).keys()
    assert len(weights_in(second)) >= 3
    for values in weights_in(second).values():
        assert not (values % UNIT).any()
        assert not np.signbit(values[values == 0]).any()


@pytest.mark.parametrize(("bits", "classes"), [(1, "ab"), (3, "ab"), (1, "abc")])
def test_a_patch_costs_about_the_bits_that_were_set(bits, classes):
    first, weights = release(IMAGES)
    second, _ = release(IMAGES, weights, classes, patch_bits=bits, learning_rate=0.02)
    count = sum(values.size for values in weights_in(second).values())
    assert 8 * len(make_patch(first, second)) / count == pytest.approx(bits, abs=0.35)


def test_a_first_release_is_far_smaller_than_its_floats():
    first, _ = release(IMAGES)
    assert len(make_patch(None, first)) < len(first) / 5


def test_many_releases_stay_on_the_lattice_and_near_the_trained_weights():
    network, rows, base = network_for(table(2)), torch.randn(64, 2), {}
    for _ in range(100):
        nudge(network)
        base = rounded(network, base, rows, 1).state_dict()
    assert not (base["head.weight"] % UNIT).any()
    assert torch.allclose(base["head.weight"], network.head.weight, atol=0.02)


def test_rounding_disturbs_the_outputs_less_than_rounding_each_weight_alone():
    network, rows = network_for(table(60), 32), torch.randn(2000, 6) @ torch.randn(6, 60)
    base = rounded(network, {}, rows, 2).state_dict()
    nudge(network)
    served = rounded(network, base, rows, 2).body[0].weight
    start, trained = base["body.0.weight"], network.body[0].weight
    step = (served - start).abs().unique()[1]
    nearest = start + step * ((trained - start) / step).round()
    inputs = network.encoder(rows)
    assert (inputs @ (served - trained).T).std() < 0.6 * (inputs @ (nearest - trained).T).std()


@pytest.mark.parametrize("layout", [*LAYOUTS, table(600)], ids=lambda layout: str(layout.shape))
def test_with_many_bits_the_copy_answers_as_the_network_which_is_left_alone(layout):
    network, samples = network_for(layout), 10 * torch.rand(64, *layout.shape)
    network.train()(samples)  # so that batch norm has something to fold
    before = network.eval()(samples)[0]
    served = rounded(network, {}, samples, 8)
    assert torch.allclose(served(samples)[0], before, atol=0.03)
    assert torch.equal(network(samples)[0], before)
