import numpy as np
import pytest
import torch

from siftline_common.learning.networks import Network
from siftline_common.schema import Column, Images, Schema, Sequences, Table
from tests.recipes import recipe

NUMBER = Table((Column("x"),))
COLOUR = Column("colour", ("red", "green", "blue"))


def network_for(layout, classes=2, width=4):
    return Network(Schema(layout, tuple("abcdef"[:classes])), recipe(width=width)).eval()


def encode(layout, calibration, rows):
    network = network_for(layout)
    network.calibrate(np.array(calibration, np.float32).reshape(-1, *layout.shape))
    return network.encoder(torch.tensor(rows, dtype=torch.float).reshape(-1, *layout.shape)).numpy()


@pytest.mark.parametrize(
    "layout",
    [
        Images((8, 8)),
        Images((28, 28, 1)),
        Images((9, 301, 3)),
        Images((240, 320, 4)),
        Sequences((1, 1)),
        Sequences((1000, 6)),
        NUMBER,
        Table((COLOUR,)),
        Table((Column("x"), COLOUR, Column("empty", ()))),
    ],
    ids=lambda layout: f"{type(layout).__name__}{layout.shape}",
)
def test_every_layout_gets_a_small_network_with_a_logit_for_each_class(layout):
    network = network_for(layout, classes=3, width=16)
    logits, embedding = network(torch.from_numpy(np.zeros((2, *layout.shape), layout.dtype)))
    assert logits.shape == (2, 3)
    assert embedding.shape == (2, network.head.in_features)
    assert sum(p.numel() for p in network.parameters()) < 200_000


def test_larger_images_get_deeper_networks():
    assert len(network_for(Images((224, 224, 3))).body) > len(network_for(Images((28, 28))).body)


def test_categories_are_one_hot_and_an_unknown_one_is_all_zeros():
    encoded = encode(Table((COLOUR,)), [0], [2, 0, np.nan])
    assert encoded.tolist() == [[0, 0, 1], [1, 0, 0], [0, 0, 0]]


def test_a_missing_number_is_the_median_with_a_flag():
    assert encode(NUMBER, [1, np.nan, 5, 6], [5, np.nan]).tolist() == [[0, 0], [0, 1]]


def test_the_unit_of_a_column_does_not_matter():
    values = np.array([1, 2, 4, 8, 16])
    np.testing.assert_allclose(
        encode(NUMBER, values * 1e-9, values * 1e-9),
        encode(NUMBER, values * 1e6 + 1e7, values * 1e6 + 1e7),
        atol=1e-5,
    )


def test_one_wild_value_does_not_flatten_the_rest():
    low, high = encode(NUMBER, [*range(100), 1e30], [25, 75])[:, 0]
    assert high - low > 1


@pytest.mark.parametrize(
    "calibration",
    [[1, 2, 3], [7, 7, 7], [0, 0, 0], [0, 0, 0, 1], [np.nan, np.nan], [np.inf, 1, 2]],
    ids=["plain", "constant", "zero", "mostly zero", "empty", "infinite"],
)
def test_values_far_outside_the_first_range_stay_bounded_and_in_order(calibration):
    scores = encode(NUMBER, calibration, [-np.inf, -100, 0, 100, 1000, 3e38])[:, 0]
    assert (np.diff(scores) > 0).all()
    assert np.abs(scores).max() < 20


def test_each_channel_of_a_sequence_is_standardised_alone():
    steps = [[1, 100], [2, 200], [3, 300]]
    first, second, *_ = encode(Sequences((3, 2)), steps, steps)[0]
    np.testing.assert_allclose(first, second, atol=1e-6)


def test_appended_classes_leave_the_old_logits_as_they_were():
    old, new = network_for(NUMBER, classes=2), network_for(NUMBER, classes=4)
    assert new.inherit(old.state_dict())
    rows = torch.tensor([[-1.0], [3.0]])
    assert torch.allclose(new(rows)[0][:, :2], old(rows)[0], atol=1e-6)


@pytest.mark.parametrize(
    "other",
    [{"layout": NUMBER, "width": 8}, {"layout": NUMBER, "classes": 3}, {"layout": Images((8, 8))}],
    ids=["width", "more classes", "layout"],
)
def test_weights_of_another_network_are_left_whole(other):
    network = network_for(NUMBER)
    before = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    assert not network.inherit(network_for(**other).state_dict())
    assert all(torch.equal(tensor, before[name]) for name, tensor in network.state_dict().items())
