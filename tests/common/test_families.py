import numpy as np
import pytest
import torch
from torch import nn

from siftline_central.training.export import export
from siftline_common.errors import InputError
from siftline_common.learning.fit import repeatable
from siftline_common.learning.model_settings import FAMILIES, POOLINGS
from siftline_common.learning.networks import Network
from siftline_common.learning.shapes import auto_depth, check_design, families_for, reduction_for
from siftline_common.release.runtime import Model
from siftline_common.schema import Clips, Column, Images, Schema, Sequences, Table
from tests.recipes import recipe

ROWS = Table((Column("x"), Column("wind", ("N", "S", "E")), *(Column(f"y{i}") for i in range(9))))
LAYOUTS = [Images((17, 9, 3)), Clips((5, 17, 19, 1)), Sequences((67, 2)), ROWS]
SMALLEST = [Images((1, 1)), Clips((1, 1, 1, 1)), Sequences((1, 1)), Table((Column("x"),))]


@pytest.fixture(autouse=True)
def one_thread():
    with repeatable(0, threads=1):
        yield


def kind(layout):
    return f"{type(layout).__name__}{layout.shape}"


def build(layout, classes="ab", **options):
    torch.manual_seed(0)
    return Network(Schema(layout, tuple(classes)), recipe(**{"width": 2} | options))


def samples(layout, count):
    return np.random.default_rng(0).uniform(0, 3, (count, *layout.shape)).astype(layout.dtype)


def count(network, *kinds):
    return sum(isinstance(module, kinds) for module in network.modules())


def assert_trains_and_exports(layout, **options):
    network, inputs = build(layout, **options), samples(layout, 33)
    network(torch.tensor(inputs))[0].square().sum().backward()
    assert all(weights.grad.isfinite().all() for weights in network.parameters())
    model = Model(export(network, Schema(layout, ("a", "b")), inputs, number=1))
    wanted = network.eval()(torch.tensor(inputs))[0].softmax(dim=1).detach()
    np.testing.assert_allclose(model.run(inputs)[0], wanted, atol=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS + SMALLEST, ids=kind)
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_fits_every_layout_at_any_batch_size(layout, name):
    assert_trains_and_exports(layout, name=name, depth=2)


@pytest.mark.parametrize("layout", LAYOUTS, ids=kind)
@pytest.mark.parametrize("pooling", POOLINGS[1:])
def test_pools_take_odd_sides_and_stop_where_nothing_is_left_to_halve(layout, pooling):
    options = {"name": "conv", "depth": 9, "pooling": pooling}
    pools = [m for m in build(layout, **options).body if "Pool" in type(m).__name__]
    assert 1 <= len(pools) <= 4
    assert all(type(pool).__name__.startswith("Max") == (pooling == "max") for pool in pools)
    assert_trains_and_exports(layout, **options)


@pytest.mark.parametrize("layout", LAYOUTS, ids=kind)
def test_depth_counts_the_layers_of_the_family(layout):
    assert count(build(layout, name="conv", depth=7), nn.Conv1d, nn.Conv2d, nn.Conv3d) == 7
    assert count(build(layout, name="dense", depth=5).body, nn.Linear) == 5
    (cells,) = (m for m in build(layout, name="lstm", depth=3).modules() if type(m) is nn.LSTM)
    assert cells.num_layers == 3


@pytest.mark.parametrize("layout", LAYOUTS, ids=kind)
def test_depth_zero_is_linear_on_the_encoded_sample(layout):
    network, inputs = build(layout, name="gru", depth=0), torch.tensor(samples(layout, 3))
    assert torch.equal(network(inputs)[1], network.encoder(inputs).flatten(1))


def test_the_default_network_for_digits_keeps_its_tensors():
    state = build(Images((28, 28)), classes="0123456789", width=16).state_dict()
    assert {name: tuple(tensor.shape) for name, tensor in state.items() if tensor.dim() > 1} == {
        "body.0.weight": (32, 1, 5, 5),
        "body.3.weight": (32, 32, 3, 3),
        "body.6.weight": (48, 32, 3, 3),
        "body.9.weight": (48, 48, 3, 3),
        "head.weight": (10, 768),
    }
    assert "design" not in state


@pytest.mark.parametrize("layout", LAYOUTS, ids=kind)
def test_spelling_out_auto_gives_the_same_network(layout):
    name = families_for(layout)[0]
    spelt = build(layout, name=name, depth=auto_depth(layout, name)).state_dict()
    torch.testing.assert_close(spelt, build(layout).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("layout", "one", "other"),
    [
        (LAYOUTS[0], {"pooling": "max"}, {"pooling": "average"}),
        (LAYOUTS[0], {}, {"name": "dense"}),
        (LAYOUTS[2], {"name": "rnn"}, {"name": "gru"}),
        (Images((64, 64)), {"reduction": "shrink"}, {"reduction": "shrink", "keep": 0.75}),
        (Images((64, 64)), {}, {"reduction": "shrink"}),
        (ROWS, {"reduction": "hashing"}, {"reduction": "projection"}),
    ],
)
def test_weights_pass_to_the_same_design_only(layout, one, other):
    state = build(layout, **one).state_dict()
    assert not build(layout, **other).inherit(state)
    assert not build(layout, **one).inherit(build(layout, **other).state_dict())
    assert build(layout, classes="abc", **one).inherit(state)


def test_a_setting_without_effect_does_not_cost_the_warm_start():
    assert build(ROWS, pooling="max", reduction="hashing", keep=1).inherit(build(ROWS).state_dict())


@pytest.mark.parametrize("options", [{"name": "dense"}, {"name": "gru", "width": 64}])
def test_a_first_layer_with_a_weight_for_each_pixel_has_a_limit(options):
    photos = Images((256, 256, 3))
    with pytest.raises(InputError, match="the limit is 4,000,000"):
        check_design(recipe(**options), photos)
    assert build(photos, **options, reduction="shrink", keep=0.1).classes == 2


def test_only_large_samples_are_worth_reducing():
    wide = Table(tuple(Column(f"x{i}") for i in range(1000)))
    large = [Images((28, 28)), Clips((8, 32, 32, 3)), Sequences((100, 6)), wide]
    assert [reduction_for(each) for each in large] == ["shrink", "shrink", "spectrum", "projection"]
    assert {reduction_for(each) for each in SMALLEST} == {"none"}
