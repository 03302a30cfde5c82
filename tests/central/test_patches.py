import numpy as np
import onnx
import pytest

from siftline_central.training import patches
from siftline_central.training.patches import make_patch
from siftline_common.bulk_integers import pack_bulk, unpack_bulk
from siftline_common.entropy import pack_integers, unpack_integers
from siftline_common.errors import ProtocolError
from siftline_common.release.patch import apply_patch
from siftline_common.release.tensors import tensors_in

RNG = np.random.default_rng(0)
WEIGHTS = RNG.integers(-128, 128, (100, 200)) / 256  # 8 bits each
CHANGE = RNG.choice([-1, 0, 1], (100, 200), p=[0.25, 0.5, 0.25]) * 3 / 64  # 1.5 bits each


def model(**tensors):
    arrays = [onnx.numpy_helper.from_array(np.float32(v), name) for name, v in tensors.items()]
    graph = onnx.helper.make_graph([], "weights", [], [], arrays)
    return onnx.helper.make_model(graph).SerializeToString()


def patched(base, target):
    patch = make_patch(base, target)
    assert apply_patch(base, patch) == target
    return len(patch)


def test_a_patch_costs_about_the_entropy_of_the_change():
    assert patched(b"", model(w=WEIGHTS)) == pytest.approx(20_000, rel=0.02)
    assert patched(model(w=WEIGHTS), model(w=WEIGHTS + CHANGE)) == pytest.approx(3750, rel=0.05)


def test_a_tensor_that_did_not_change_costs_nothing_even_off_the_lattice():
    noise = RNG.normal(size=10_000)
    assert patched(model(n=noise, b=[1, 2]), model(n=noise, b=[1, 3])) < 100


def test_a_grown_layer_pays_only_for_its_new_rows():
    assert patched(model(w=WEIGHTS[:90]), model(w=WEIGHTS)) < 2300


@pytest.mark.parametrize("odd", [-0.0, np.nan, np.inf, 1e-45, 3e38])
def test_any_values_come_back_bit_for_bit(odd):
    patched(model(w=[1, 2, 3], v=[odd, 0]), model(w=[1, odd, 3], v=[1, 1], s=0.1))


def test_a_frozen_backbone_costs_nothing_even_if_the_exporter_renames_it():
    layers = RNG.normal(size=(40, 100, 100))
    first = model(**{f"a{i}": layer for i, layer in enumerate(layers)}, head=WEIGHTS)
    same = model(**{f"a{i}": layer for i, layer in enumerate(layers)}, head=WEIGHTS + CHANGE)
    renamed = model(**{f"b{i}": layer for i, layer in enumerate(layers)}, head=WEIGHTS + CHANGE)
    assert patched(first, same) == pytest.approx(3750, rel=0.05)
    assert patched(first, renamed) < 3750 + 40 * 30


@pytest.mark.parametrize("shape", [(100, 200), (1100, 1000)], ids=["adaptive", "bulk, two parts"])
def test_steps_from_a_base_off_the_lattice_cost_about_their_entropy(shape):
    rng = np.random.default_rng(0)
    base = np.float32(rng.normal(size=shape) / 20)
    change = np.float32(rng.choice([-1, 0, 1], shape, p=[0.25, 0.5, 0.25]) * 12345 * 2.0**-23)
    assert 8 * patched(model(w=base), model(w=base + change)) / base.size < 1.5 * 1.05


def test_weights_off_the_lattice_cost_less_than_their_floats():
    floats = RNG.normal(size=300_000)
    assert patched(b"", model(w=floats)) < 0.87 * 4 * len(floats)
    assert patched(b"", model(w=np.float16(floats))) < 0.56 * 4 * len(floats)


def test_the_tensors_of_a_file_are_found_where_onnx_put_them():
    codes = RNG.integers(-128, 128, (30, 70), dtype=np.int8)
    file = onnx.load_model_from_string(model(w=WEIGHTS))
    value = onnx.numpy_helper.from_array(codes, "codes")
    file.graph.node.append(onnx.helper.make_node("Constant", [], ["c"], value=value))
    content = file.SerializeToString()
    found = {t.name: (t.shape, content[t.offset :][: t.size_bytes]) for t in tensors_in(content)}
    assert found == {
        b"codes": ((30, 70), codes.tobytes()),
        b"w": ((100, 200), np.float32(WEIGHTS).tobytes()),
    }


@pytest.mark.parametrize("spread", [0.4, 1, 3, 100])
def test_integers_in_bulk_cost_about_their_entropy(spread):
    values = np.rint(np.random.default_rng(0).normal(size=100_001) * spread).astype(int)
    bulk, shares = pack_bulk(values), np.unique(values, return_counts=True)[1] / len(values)
    assert (unpack_bulk(bulk, len(values)) == values).all()
    bits = 8 * sum(map(len, bulk.low_bits + bulk.stages)) / len(values)
    assert bits < 1.08 * -(shares * np.log2(shares)).sum()


def test_integers_of_every_size_come_back():
    values = np.array(
        [sign * (2**bits + d) for bits in range(62) for d in (-1, 0) for sign in (1, -1)]
    )
    for sizes in ([len(values)], [0, 1, len(values) - 1], [4] * 62):
        assert (unpack_integers(pack_integers(values, sizes), sizes) == values).all()


@pytest.mark.parametrize("adaptive_values", [400, 0])
def test_a_damaged_patch_gives_an_error_or_other_bytes_and_no_crash(adaptive_values, monkeypatch):
    monkeypatch.setattr(patches, "ADAPTIVE_VALUES", adaptive_values)
    base, target = model(w=WEIGHTS[:2]), model(w=(WEIGHTS + CHANGE)[:2])
    patch, refused = make_patch(base, target), 0
    for i in range(len(patch)):
        try:
            apply_patch(base, patch[:i] + bytes([patch[i] ^ 0x55]) + patch[i + 1 :])
        except ProtocolError:
            refused += 1
    assert refused > len(patch) / 2
