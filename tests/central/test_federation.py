"""The parts of a federated retrain, each against a hand calculation."""

import numpy as np
import pytest
import torch
from msgspec import msgpack

from siftline_central.federation.flower import Moments, aggregate
from siftline_central.federation.settings import FederationSettings
from siftline_common.errors import InputError, ProtocolError
from siftline_common.federated.changes import pack_changes, unpack_changes
from siftline_common.federated.head import BIASES, WEIGHTS, Outputs, logits_of, train_head
from siftline_common.federated.last_layer import LastLayer, NoLastLayerError
from siftline_common.federated.network import rebuilt, train_body
from siftline_common.learning.course import Synopsis
from siftline_common.learning.head import Head
from siftline_common.learning.model_settings import ModelSettings
from siftline_common.learning.own_network import OwnNetwork
from siftline_common.protocol.messages import Blueprint, Call
from siftline_common.release.runtime import Model
from siftline_common.schema import Sequences
from tests import own_models
from tests.central.test_own_model import PICTURES, ROWS, pictures, rows
from tests.recipes import recipe, train_release
from tests.rigs import needs_flower


def joined(results, weights=(1, 1, 1), moments=None, **settings):
    tensors = [{"w": np.array(each, np.float32)} for each in results]
    start = {"w": np.zeros_like(tensors[0]["w"])}
    return aggregate(FederationSettings(**settings), start, tensors, weights, moments)["w"]


def call(proximal=0.0):
    return Call(1, 20, 1, proximal, 0.003, False, None)


@needs_flower
def test_an_average_follows_the_weights_and_a_median_ignores_an_outlier():
    results = [[1, 0], [2, 4], [900, 0]]
    assert joined(results, (6, 3, 1)) == pytest.approx([91.2, 1.2])
    assert joined(results, (6, 3, 1), strategy="fedprox") == pytest.approx([91.2, 1.2])
    assert joined(results, strategy="median").tolist() == [2, 0]


@needs_flower
def test_fedadam_carries_its_moments_to_the_next_round():
    moments = Moments()
    first = joined([[2.0]], moments=moments, strategy="fedadam", server_rate=1)
    assert first == pytest.approx(0.19**0.5 / 0.75 * 1 / (0.4**0.5 + 1))
    second = joined([[0.0]], moments=moments, strategy="fedadam", server_rate=1)
    assert second == pytest.approx(0.271**0.5 / 0.875 * 0.5 / (0.36**0.5 + 1))


@needs_flower
def test_clipping_bounds_each_update_and_noise_has_its_stated_spread():
    assert joined([[30, 40], [0, 0.5]], clip=1) == pytest.approx([0.3, 0.65])
    ones = np.full((2, 40_000), [[0.001], [0.003]])
    noisy = joined(ones, (1000, 1), clip=1, noise=0.01)
    assert noisy.mean() == pytest.approx(0.002, abs=0.0003)  # no site may weigh more
    assert noisy.std() == pytest.approx(0.005, rel=0.05)


@pytest.mark.parametrize("settings", [{"noise": 1}, {"clip": 1, "strategy": "median"}])
def test_noise_that_would_promise_nothing_is_refused(settings):
    with pytest.raises(InputError, match="clip"):
        FederationSettings(**settings)


@pytest.mark.parametrize("shape", [(40, 500), (300, 400)])
@pytest.mark.parametrize(("bits", "most_error"), [(0.25, 0.9), (1, 0.42), (4, 0.01)])
def test_changes_fit_their_bytes_near_the_least_error_for_those(shape, bits, most_error):
    """No code can leave a Gaussian less than 4 ** -bits of its variance."""
    change = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    packed = pack_changes({"w": change, "still": np.zeros(9)}, bits * change.size / 8)
    assert len(msgpack.encode(packed)) <= bits * change.size / 8
    assert np.square(unpack_changes(packed, {"w": shape})["w"] - change).mean() < most_error
    with pytest.raises(ProtocolError, match="twice"):
        unpack_changes(packed * 2, {"w": shape})


@pytest.mark.parametrize("name", ["conv", "gru", "dense"])
def test_a_site_rebuilds_the_network_from_the_release_alone(name):
    schema, (inputs, targets) = (ROWS, rows()) if name == "dense" else (PICTURES, pictures())
    onnx, _ = train_release(inputs, targets, schema, recipe(name=name, width=4, steps=10))
    model, classes = Model(onnx), (*schema.classes, "new")
    network = rebuilt(
        onnx, model, Blueprint(name, "auto", 4, "stride", "none", 0.5), classes, inputs
    )
    with torch.no_grad():
        logits, embeddings = network(torch.tensor(inputs))
    assert np.allclose(embeddings, model.run(inputs)[1], atol=1e-3)
    assert np.allclose(logits[:, 3], logits[:, :3].mean(dim=1), atol=1e-4)
    assert not rebuilt(
        onnx, model, Blueprint(name, "auto", 5, "stride", "none", 0.5), classes, inputs
    )


def test_the_proximal_term_holds_a_site_nearer_to_the_release():
    inputs, targets = rows()
    onnx, _ = train_release(inputs, targets, ROWS, recipe(steps=10))
    model, lengths = Model(onnx), []
    probabilities, embeddings = model.run(inputs)
    outputs = Outputs(logits_of(probabilities), embeddings)
    samples = Synopsis(inputs, (targets + 1) % 3, np.arange(len(targets)))
    for proximal in (0, 100):
        blueprint, rng = (
            Blueprint("auto", "auto", 16, "stride", "none", 0.5),
            np.random.default_rng(0),
        )
        network = rebuilt(onnx, model, blueprint, ROWS.classes, inputs)
        head = train_head(outputs, samples.targets, call(proximal), rng)
        body = train_body(network, head, samples, outputs, call(proximal), rng, 600)
        lengths.append([np.linalg.norm(each) for each in (head[WEIGHTS], body["body.0.weight"])])
    assert (np.array(lengths[1]) < np.array(lengths[0]) / 2).all()


def own_network(module):
    network = OwnNetwork(module.eval(), PICTURES.layout, 3, ModelSettings("own.py:Net"))
    network.settle(trained=True)
    inputs, targets = pictures(classes=4)
    network.grow(4, Synopsis(inputs, targets, np.arange(len(targets))))
    return network, inputs


def backbone_head(depth="auto"):
    inputs = 5 + 3 * rows()[0]
    head = Head(Sequences((4,)), 4, ModelSettings(depth=depth))
    head.calibrate(inputs)
    return head, inputs


@pytest.mark.parametrize("make", [backbone_head, lambda: own_network(own_models.Convolutions())])
def test_a_head_change_moves_the_logits_of_other_kinds_of_model_as_at_the_site(make):
    (network, inputs), rng = make(), np.random.default_rng(0)
    with torch.no_grad():
        before = Outputs(*(each.numpy() for each in network.eval()(torch.tensor(inputs))))
        head = {
            WEIGHTS: rng.normal(size=(4, before.embeddings.shape[1])),
            BIASES: rng.normal(size=4),
        }
        LastLayer.of(network, inputs[:2]).add(head)
        after = network(torch.tensor(inputs))[0]
    assert np.allclose(after, before.changed_logits(head), atol=1e-3)


def test_a_head_with_hidden_layers_takes_no_head_change():
    with pytest.raises(NoLastLayerError):
        LastLayer.of(*backbone_head(depth=1))
