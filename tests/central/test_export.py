import json
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from siftline_central.training.export import IR_VERSION, OPSET, export
from siftline_common.errors import ReleaseError
from siftline_common.learning.networks import Network
from siftline_common.release.runtime import Model
from siftline_common.schema import Column, Images, Schema, Sequences, Table
from tests.recipes import recipe

CLASSES = ("ok", "scratch", "défaut")
COLOUR = Column("colour", ("red", "green"))
TABLE = Table((Column("x"), COLOUR))


def parts(layout):
    schema = Schema(layout, CLASSES)
    examples = np.random.default_rng(0).integers(0, 3, (5, *layout.shape)).astype(layout.dtype)
    if not isinstance(layout, Images):
        examples[1], examples[2], examples[3] = np.nan, np.inf, -3e38
    return Network(schema, recipe(width=4)), schema, examples


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "layout",
    [
        Images((8, 8)),
        Images((20, 70, 3)),
        Sequences((40, 2)),
        TABLE,
        Table((Column("x"),)),
        Table((COLOUR,)),
    ],
    ids=lambda layout: f"{type(layout).__name__}{layout.shape}",
)
def test_plain_onnxruntime_runs_a_release_on_prepared_samples(layout, capfd):
    network, schema, examples = parts(layout)
    session = onnxruntime.InferenceSession(export(network, schema, examples, number=1))
    assert capfd.readouterr() == ("", "")
    assert [(i.name, i.shape) for i in session.get_inputs()] == [
        ("input", ["batch", *layout.shape])
    ]
    assert [o.name for o in session.get_outputs()] == ["probabilities", "embedding"]
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == list(CLASSES)
    (probabilities,) = session.run(["probabilities"], {"input": examples})
    wanted = network(torch.tensor(examples))[0].softmax(dim=1).detach()
    np.testing.assert_allclose(probabilities, wanted, atol=1e-5, equal_nan=False)


def test_a_release_carries_its_number_and_schema():
    network, schema, examples = parts(TABLE)
    model = Model(export(network, schema, examples, number=12))
    assert (model.number, model.schema) == (12, schema)


def test_a_release_is_valid_pinned_and_free_of_local_paths():
    release = export(*parts(Images((8, 8))), number=1)
    graph = onnx.load_model_from_string(release)
    onnx.checker.check_model(graph, full_check=True)
    assert graph.ir_version == IR_VERSION
    assert [(o.domain, o.version) for o in graph.opset_import] == [("", OPSET)]
    for trace in (sys.prefix, str(Path(__file__).parents[2]), "networks.py"):
        assert trace.encode() not in release


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weights_that_are_not_finite_are_refused(value):
    network, schema, examples = parts(TABLE)
    network.head.weight.data[0, 0] = value
    with pytest.raises(ReleaseError, match=r"head\.weight is not finite"):
        export(network, schema, examples, number=1)


def test_a_graph_that_differs_from_torch_is_refused():
    network, schema, examples = parts(TABLE)
    network.body.register_forward_hook(
        lambda _, __, out: out + 1 if torch.jit.is_tracing() else out
    )
    with pytest.raises(ReleaseError, match="known output"):
        export(network, schema, examples, number=1)


def test_a_graph_that_is_right_only_for_small_batches_is_refused():
    network, schema, examples = parts(TABLE)
    # A trace keeps only the branch that its own batch took.
    network.body.register_forward_hook(lambda _, __, out: out + 1 if len(out) > 2 else out)
    with pytest.raises(ReleaseError, match="differs from torch's at batch size 7"):
        export(network, schema, examples, number=1)
