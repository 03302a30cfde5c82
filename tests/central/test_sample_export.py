from contextlib import closing

import numpy as np
import pytest

from siftline_central.sample_export import export_samples
from siftline_central.store.database import Identity, Store
from siftline_common.errors import InputError
from siftline_common.protocol.parcels import Sample
from siftline_common.samples.readers import read_data
from siftline_common.schema import Column, Images, Table

IMAGES = np.arange(3 * 8 * 8, dtype=np.uint8).reshape(3, 8, 8)


def exported(path, layout, inputs, labels):
    with closing(Store(path.with_name("store.db"), Identity("p", bytes(32), layout))) as store:
        samples = [Sample(i, inputs[i].tobytes(), label) for i, label in enumerate(labels)]
        store.samples.add(0, 0, samples, wall=0)
        assert export_samples(store, path) == len(labels)
    return path


@pytest.mark.parametrize("name", ["out", "out.npz"])
def test_exported_images_read_back_the_same(tmp_path, name):
    data = read_data(exported(tmp_path / name, Images((8, 8)), IMAGES, ["a", "b", "c d"])).train
    assert (data.inputs == IMAGES).all()
    assert data.labels.tolist() == ["a", "b", "c d"]


def test_a_label_cannot_steer_a_path(tmp_path):
    out = exported(tmp_path / "out", Images((8, 8)), IMAGES, ["../up", "..", None])
    assert {path.name for path in out.iterdir()} == {"%2E.%2Fup", "%2E.", "_unlabelled"}
    assert None in read_data(out).train.labels


def test_a_table_keeps_its_names_and_runs_no_formula(tmp_path):
    layout = Table((Column("t"), Column("wind", ("N", "=S"))), "state")
    inputs = np.array([[-1.5, 1], [np.nan, 0]], np.float32)
    text = exported(tmp_path / "out.csv", layout, inputs, ["@ok", None]).read_text("utf-8-sig")
    assert text.splitlines() == ["t,wind,state,site", "-1.5,'=S,'@ok,initial", ",N,,initial"]


def test_an_export_overwrites_nothing(tmp_path):
    (tmp_path / "out.npz").write_text("precious")
    with pytest.raises(InputError, match="exists already"):
        exported(tmp_path / "out.npz", Images((8, 8)), IMAGES, ["a"])
