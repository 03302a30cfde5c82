import csv
import json
import signal
from contextlib import closing

import numpy as np
import onnxruntime
import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from siftline_common.learning.networks import Network
from siftline_common.schema import Images, Schema
from siftline_sim import demo
from siftline_sim.cli import main
from tests.recipes import recipe
from tests.relay import Relay
from tests.rigs import needs_flower, points, write_bars
from tests.tuning_rigs import local_cluster

pytestmark = pytest.mark.usefixtures("few_batches")
QUICK = (
    *("--set", "training.steps=30", "--set", "training.batch_size=32"),
    *("--set", "training.flips=false", "--set", "model.width=4"),
)


@pytest.fixture(scope="module")
def bars(tmp_path_factory):
    return write_bars(tmp_path_factory.mktemp("data") / "bars.npz")


@pytest.fixture
def mails(tmp_path):
    path = tmp_path / "mails.svm"
    path.write_text("".join(f"{i % 2} {1 + i % 2}:1 {10 + i % 7}:1\n" for i in range(100)))
    return path


@pytest.fixture
def linear(tmp_path):
    """Options for the cheapest runs whose accuracy still depends on the split."""
    train, test = points(200), points(1000, seed=1)
    arrays = {"x_train": train.inputs, "y_train": train.labels.astype(str)}
    np.savez(tmp_path / "rows.npz", **arrays, x_test=test.inputs, y_test=test.labels.astype(str))
    options = "--model pac --label-noise 0.2 --sites 1 --rounds 1 --share 0.1 --duration 1h"
    return "--data", tmp_path / "rows.npz", *options.split()


def sim(*arguments, code=0):
    """The command in this process, which then gets its signal handler back."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        done = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    finally:
        signal.signal(signal.SIGTERM, handler)
    assert done.exit_code == code, done.output
    return done


def test_a_run_leaves_a_model_that_plain_onnxruntime_scores_as_reported(bars, tmp_path):
    sim("run", "--data", bars, "--out", tmp_path, "--rounds", 2, "--share", 0.2, *QUICK)
    result, data = json.loads((tmp_path / "result.json").read_text()), np.load(bars)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    classes = np.array(json.loads(session.get_modelmeta().custom_metadata_map["classes"]))
    (probabilities,) = session.run(["probabilities"], {"input": data["x_test"]})
    correct = classes[probabilities.argmax(axis=1)] == data["y_test"].astype(str)
    assert result["accuracy"] == correct.mean() > 0.8
    assert (result["samples_seen"], result["samples_sent"]) == (480, 96)
    assert result["downlink_bytes"] / 3 < result["first_release_bytes"] < result["downlink_bytes"]
    assert "data:image/png" in (tmp_path / "report.html").read_text()


def test_a_live_run_counts_the_bytes_that_a_relay_sees(bars, tmp_path, mosquitto):
    with closing(Relay(mosquitto)) as relay:
        sim(
            "run", "--data", bars, "--out", tmp_path, "--sites", 2, "--rounds", 2,
            "--share", 0.2, "--label-delay", "1h", "--live", "--broker",
            f"mqtt://127.0.0.1:{relay.port}", *QUICK,
        )  # fmt: skip
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["live"], result["releases"], result["samples_sent"]) == (True, 3, 96)
    assert (result["uplink_bytes"], result["downlink_bytes"]) == pytest.approx(
        relay.site_bytes(), rel=0.005
    )


def test_compare_writes_a_row_for_each_arm_seed_and_round(linear, tmp_path):
    done = sim(
        "compare", *linear, "--out", tmp_path, "--seeds", 2,
        "--selector", "margin", "--selector", "random",
    )  # fmt: skip
    with (tmp_path / "results.csv").open() as file:
        rows = {(r["selector"], r["seed"], r["round"]): r for r in csv.DictReader(file)}
    assert len(rows) == 2 * 2 * 2
    assert rows["margin", "1", "0"]["accuracy"] == rows["random", "1", "0"]["accuracy"]
    assert rows["margin", "1", "0"]["accuracy"] != rows["margin", "0", "0"]["accuracy"]
    assert "margin" in done.output


@needs_flower
def test_compare_sets_private_sites_beside_stock_fedavg(bars, tmp_path):
    sim(
        "compare", "--data", bars, "--out", tmp_path, "--sites", 2, "--rounds", 2,
        "--seeds", 1, "--selector", "auto", "--private", "all", "--fedavg", 1, *QUICK,
        "--set", "federation.steps=10",
    )  # fmt: skip
    with (tmp_path / "results.csv").open() as file:
        rows = {(r["selector"], int(r["round"])): r for r in csv.DictReader(file)}
    network = Network(Schema(Images((12, 12)), ("0", "1", "2")), recipe(width=4))
    floats = sum(t.numel() for t in network.state_dict().values() if t.is_floating_point())
    last = rows["fedavg", 2]
    # Two sites send twice, and get three models. Each fits one packet.
    assert 4 * floats < int(last["uplink_bytes"]) / 4 < 4 * floats + 70
    assert int(last["downlink_bytes"]) / 6 == int(last["uplink_bytes"]) / 4
    assert float(last["accuracy"]) > 0.9
    assert (rows["auto", 2]["samples_sent"], rows["auto", 2]["release"]) == ("0", "3")


def test_compare_gives_the_same_results_on_a_cluster(linear, tmp_path):
    def compare(out, *options):
        sim("compare", *linear, "--out", out, "--seeds", 1, *options)
        with (out / "results.csv").open() as file:
            return [row | {"train_seconds": None} for row in csv.DictReader(file)]

    with local_cluster(1) as cluster:
        spread = compare(tmp_path / "spread", "--cluster", cluster.scheduler_address)
        assert cluster.scheduler.n_tasks >= 2
    assert spread == compare(tmp_path / "here")


def test_the_demo_improves_a_model_for_fewer_bytes_than_sending_everything(tmp_path, monkeypatch):
    scenario, *rest = demo.demo_run()
    brief = replace(scenario, rounds=1, training=replace(scenario.training, steps=150, flips=False))
    monkeypatch.setattr(demo, "demo_run", lambda: (brief, *rest))
    done = sim("demo", "--out", tmp_path)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["live"], len(result["sites"]), result["samples_seen"]) == (True, 3, 30_000)
    assert result["accuracy"] > max(0.9, result["initial_accuracy"] + 0.1)
    assert result["uplink_bytes"] + result["downlink_bytes"] < result["everything_bytes"] / 3
    assert f"{result['accuracy']:.2%} after" in done.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--selector", "margn"), "did you mean 'margin'"),
        (("--private", "site-9"), "there is no site 'site-9'"),
        (("--uplink", "80"), "'80' is not a size"),
        (("--set", "training.step=3"), "did you mean 'training.steps'"),
        (("--test", "missing.npz"), "missing.npz"),
        (("--set", "synopsis.reduction=hashing"), '"hashing" does not fit images; use "shrink"'),
    ],
)
def test_a_mistake_gets_one_message_and_exit_code_2(bars, tmp_path, arguments, message):
    done = sim("run", "--data", bars, "--out", tmp_path / "out", *arguments, code=2)
    assert message in done.output
    assert len(done.output.splitlines()) == 1
    assert not (tmp_path / "out").exists()


def test_sparse_rows_need_no_model_to_be_named(mails, tmp_path):
    sim("run", "--data", mails, "--out", tmp_path, "--sites", 1, "--rounds", 1)
    assert json.loads((tmp_path / "result.json").read_text())["stream_accuracy"] > 0.9


def test_a_selector_may_be_a_module_in_the_current_folder(mails, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "picky.py").write_text("def none(batch):\n    return batch.draws * float('nan')\n")
    sim(
        "run", "--data", mails, "--out", "out", "--sites", 1, "--selector", "picky:none",
        "--set", "site.audit_share=0",
    )  # fmt: skip
    assert json.loads((tmp_path / "out/result.json").read_text())["samples_sent"] == 0
