import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from siftline_common.errors import ReleaseError
from siftline_common.release.manifest import INPUT, OUTPUTS, Manifest, digest_of
from siftline_common.release.runtime import Model
from siftline_common.schema import Column, Schema, Table

SCHEMA = Schema(Table((Column("a"), Column("b"))), ("no", "yes"))
# The model multiplies its input by zero and adds BIAS, so softmax gives 1:3 for any finite row.
BIAS = np.log([1, 3]).astype(np.float32)
KNOWN_OUTPUT = (0.25, 0.75, 0.75, float(np.log(3) / 2))
MANIFEST = Manifest(7, SCHEMA, KNOWN_OUTPUT)


def build(manifest=MANIFEST, *, gain=0.0, location=None, as_constant=False):
    bias = numpy_helper.from_array(BIAS, "bias")
    if location is not None:
        onnx.external_data_helper.set_external_data(bias, location)
        bias.ClearField("raw_data")
    nodes = [
        helper.make_node("Mul", [INPUT, "gain"], ["scaled"]),
        helper.make_node("Add", ["scaled", "bias"], ["embedding"]),
        helper.make_node("Softmax", ["embedding"], ["probabilities"]),
    ]
    tensors = [numpy_helper.from_array(np.array(gain, np.float32), "gain")]
    if as_constant:
        nodes.insert(0, helper.make_node("Constant", [], ["bias"], value=bias))
    else:
        tensors.append(bias)
    rows, *outputs = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 2])
        for name in (INPUT, *OUTPUTS)
    )
    graph = helper.make_graph(nodes, "test", [rows], outputs, tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, manifest.metadata() if manifest else {})
    return model.SerializeToString()


@pytest.mark.parametrize("as_constant", [False, True])
def test_a_sound_model_loads_with_its_manifest(as_constant):
    release = build(as_constant=as_constant)
    model = Model(release)
    assert (model.number, model.schema, model.digest) == (7, SCHEMA, digest_of(release))


@pytest.mark.parametrize("count", [0, 1, 30_000])
def test_a_batch_of_any_size_is_answered_in_order(count):
    # With a gain this small the known output still holds, and large inputs show in the embedding.
    model = Model(build(gain=1e-4))
    rows = np.arange(2 * count, dtype=np.float32).reshape(count, 2)
    probabilities, embeddings = model.run(rows)
    assert probabilities.shape == (count, 2)
    np.testing.assert_allclose(embeddings, rows * 1e-4 + BIAS, atol=1e-5)


@pytest.mark.parametrize("as_constant", [False, True], ids=["initializer", "constant"])
@pytest.mark.parametrize("absolute", [False, True], ids=["relative", "absolute"])
def test_external_tensors_are_refused_though_the_file_is_there(
    tmp_path, monkeypatch, absolute, as_constant
):
    # The file holds the right values, so a model that read it would give its known output.
    file = tmp_path / "bias.bin"
    file.write_bytes(BIAS.tobytes())
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ReleaseError, match="does not run"):
        Model(build(location=str(file) if absolute else file.name, as_constant=as_constant))


@pytest.mark.parametrize(
    "known_output",
    [(0.75, 0.25, *KNOWN_OUTPUT[2:]), (*KNOWN_OUTPUT[:3], 9.0), KNOWN_OUTPUT[:2], ()],
    ids=["probabilities", "embedding", "short", "empty"],
)
def test_a_wrong_known_output_is_refused(known_output):
    with pytest.raises(ReleaseError):
        Model(build(Manifest(7, SCHEMA, known_output)))


def test_a_model_that_answers_nan_is_refused():
    with pytest.raises(ReleaseError, match="known output"):
        Model(build(gain=np.nan))


def test_a_model_with_fewer_outputs_than_classes_is_refused():
    schema = Schema(SCHEMA.layout, ("no", "yes", "maybe"))
    with pytest.raises(ReleaseError):
        Model(build(Manifest(7, schema, KNOWN_OUTPUT)))


def test_a_model_without_a_manifest_is_refused():
    with pytest.raises(ReleaseError, match="no readable manifest"):
        Model(build(None))


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(ReleaseError, match="upgrade"):
        Model(build(Manifest(7, SCHEMA, KNOWN_OUTPUT, format=99)))


@pytest.mark.parametrize(
    "garbage", [b"", b"not a model", bytes(range(256)), build()[:100]], ids=range(4)
)
def test_garbage_is_refused_quietly(garbage, capfd):
    with pytest.raises(ReleaseError):
        Model(garbage)
    assert capfd.readouterr() == ("", "")
