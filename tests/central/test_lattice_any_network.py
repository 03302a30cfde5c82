import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from siftline_central.training.export import export
from siftline_central.training.patches import make_patch
from siftline_common.learning.fit import repeatable
from siftline_common.learning.lattice import MOST_DISAGREEMENT, UNIT, rounded
from siftline_common.learning.layer_inputs import rows_by_matrix
from siftline_common.learning.trainable import Manner, Trainable
from siftline_common.schema import Schema, Sequences

LAYOUT = Sequences((8, 16))


@pytest.fixture(autouse=True)
def _one_seeded_thread():
    with repeatable(seed=0, threads=1):
        yield


class Own(Trainable):
    """`run` takes the parts and N×8×16 samples, and gives something with 16 values last."""

    def __init__(self, run, *parts):
        super().__init__(LAYOUT, 3, Manner())
        self.run, self.parts, self.head = run, nn.ParameterList(parts), nn.Linear(16, 3)

    def forward(self, inputs):
        embedding = self.run(*self.parts, inputs).reshape(inputs.shape[0], -1, 16).mean(dim=1)
        return self.head(embedding), embedding

    def calibrate(self, inputs):
        pass

    def inherit(self, state):
        return False


def once(layer):
    return Own(lambda layer, x: layer(x), layer)


def recurrent(layer):
    return Own(lambda layer, x: layer(x)[0], layer)


def tied():
    first, second = nn.Linear(16, 16), nn.Linear(16, 16)
    second.weight = first.weight
    return Own(lambda a, b, x: b(a(x).relu()), first, second)


NETWORKS = {
    "rnn": lambda: recurrent(nn.RNN(16, 16, nonlinearity="relu", bias=False, batch_first=True)),
    "lstm": lambda: recurrent(nn.LSTM(16, 8, 2, bidirectional=True, batch_first=True)),
    "packed gru": lambda: Own(lambda g, x: g(pack_sequence(list(x)))[1][-1], nn.GRU(16, 16, 2)),
    "conv3d": lambda: Own(lambda c, x: c(x.view(-1, 2, 4, 4, 4)), nn.Conv3d(2, 4, 3, padding=1)),
    "depthwise": lambda: once(nn.Conv1d(8, 8, 3, padding="same", groups=8)),
    "dilated": lambda: once(nn.Conv1d(8, 8, 3, padding="same", dilation=2)),
    "twice, never": lambda: Own(lambda a, _, x: a(a(x)), nn.Linear(16, 16), nn.Linear(4, 4)),
    "by keyword": lambda: Own(lambda a, x: a(input=x), nn.Linear(16, 16)),
    "tied": tied,
    "embedding": lambda: Own(lambda e, x: e((x[..., 0] > 0).long()), nn.Embedding(2, 16)),
    "attention": lambda: once(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)),
    "bare": lambda: Own(lambda w, s, x: s * x @ w, torch.randn(16, 16), torch.tensor(0.3)),
    "residual": lambda: Own(lambda a, n, x: x + n(a(x)), nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8)),
    "no affine": lambda: once(nn.Sequential(nn.BatchNorm1d(8, affine=False))),
    "no statistics": lambda: once(nn.Sequential(nn.BatchNorm1d(8, track_running_stats=False))),
}


def nudge(network, by):
    for weights in network.parameters():
        weights.data += by * torch.randn_like(weights)


def samples(count=64):
    return torch.randn(count, *LAYOUT.shape)


@pytest.mark.parametrize("name", NETWORKS)
def test_any_network_lands_on_the_lattice_and_answers_as_before(name):
    network, inputs, base = NETWORKS[name]().eval(), samples(), {}
    for _ in range(2):
        nudge(network, 0.02)
        served = rounded(network, base, inputs, 2)
        base = served.state_dict()
        assert not any((weights % UNIT).any() for weights in served.parameters())
        wanted = network(inputs)[0]
        assert (served(inputs)[0] - wanted).std() < 0.1 * wanted.std()


@pytest.mark.parametrize("layer", [nn.Conv2d(2, 3, (3, 2), 2, 1, 2), nn.Conv3d(2, 3, 2, (1, 2, 1))])
def test_a_convolutions_rows_times_its_weights_are_its_centred_outputs(layer):
    maps = torch.randn(4, 2, *[7] * len(layer.kernel_size))
    (rows,) = rows_by_matrix(layer, maps)
    outputs = layer(maps).movedim(1, -1).reshape(-1, 3)
    assert torch.allclose(rows @ layer.weight.flatten(1).T, outputs - outputs.mean(0), atol=1e-5)


def test_frozen_parameters_and_buffers_stay_bit_for_bit():
    body = nn.Sequential(nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8)).requires_grad_(False)
    network = once(body)
    network.train()(samples())
    served = rounded(network.eval(), {}, samples(), 1).parts[0].state_dict()
    assert all(torch.equal(served[name], values) for name, values in body.state_dict().items())


def test_slight_tuning_of_an_unrounded_network_is_kept_and_costs_its_bits():
    layers = nn.Linear(16, 256), nn.BatchNorm1d(8), nn.Linear(256, 256), nn.Linear(256, 16)
    served = network = once(nn.Sequential(*layers)).eval()
    inputs, schema = samples(), Schema(LAYOUT, ("a", "b", "c"))
    for number in (1, 2):
        last = copy.deepcopy(served)
        nudge(network, UNIT / 50)
        served = rounded(network, last.state_dict(), inputs, 2)
        wanted = network(inputs)[0]
        assert (served(inputs)[0] - wanted).std() < 0.5 * (last(inputs)[0] - wanted).std()
        files = [export(each, schema, inputs.numpy(), number=number) for each in (last, served)]
        assert 8 * len(make_patch(*files)) / (256 * 288) == pytest.approx(2, abs=0.3)


def test_a_network_that_rounding_would_spoil_gets_more_bits():
    network, inputs = Own(lambda w, x: 1e5 * x @ w, torch.randn(16, 16) * 1e-4), samples()
    got, wanted = (n(inputs)[0].softmax(1) for n in (rounded(network, {}, inputs, 1), network))
    assert (got - wanted).abs().sum(dim=1).mean() / 2 <= MOST_DISAGREEMENT
