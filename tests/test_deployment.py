"""The commands and the library as users run them: real processes, over the embedded broker."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from siftline_central.project import open_store
from siftline_common.errors import InputError, SiftlineError
from siftline_edge import Agent, NoModelError, agent, inbox
from siftline_edge.selection import Selection
from siftline_edge.status import read_status
from tests.rigs import QUICK, command, needs_flower, running, status, wait_until, write_bars

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    data = write_bars(folder / "bars.npz")
    everything = ("--budget", "1MB/s", "--set", "site.selector=all")
    command("central", "init", folder / "central", "--data", data, *everything, *QUICK)
    command("central", "invite", folder / "central", "gate/3 #+", "--out", folder / "invite")
    return folder


@pytest.fixture
def here(template, tmp_path, monkeypatch):
    """A working folder with a project `central`, an `invite` and `bars.npz`. Returns the images."""
    shutil.copytree(template, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return np.load("bars.npz")


def site():
    return status("central", "central")["sites"]["gate/3 #+"]


def broker_listens():
    port = tomllib.loads(Path("central/siftline.toml").read_text())["broker"]["port"]
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_the_daemon_replays_sends_takes_a_release_and_stops_cleanly(here):
    replay = ("--invite", "invite", "--replay", "bars.npz")
    with (
        running("central", "run", "central") as central,
        running("edge", "run", "site", *replay) as edge,
    ):
        wait_until(lambda: site()["samples"] == 600)
        assert "Release 2" in command("central", "retrain", "central").stdout
        wait_until(lambda: site()["release"] == 2)
        assert "in use" in command("central", "run", "central", code=2).stderr
        assert "in use" in command("edge", "run", "site", code=2).stderr
        assert "running, connected" in command("edge", "status", "site").stdout
        assert "gate/3 #+" in command("central", "status", "central").stdout
    assert (central.returncode, edge.returncode, broker_listens()) == (0, 0, False)
    stopped = status("edge", "site")
    assert [stopped[key] for key in ("release", "seen", "spooled", "acknowledged")] == [
        2,
        600,
        600,
        600,
    ]
    assert stopped["uplink_bytes"] == pytest.approx(site()["uplink_bytes"], rel=0.01)
    command("central", "export", "central", "--model", "m.onnx", "--samples", "all.npz")
    assert sorted(map(bytes, np.load("all.npz")["x_train"][600:])) == sorted(
        map(bytes, here["x_train"])
    )
    for secret in ("invite", "central/coordinator.db", "site/agent.db"):
        assert Path(secret).stat().st_mode & 0o077 == 0


def test_an_operator_tunes_and_deploys_a_candidate_to_a_live_site(here):
    def central(name, *arguments, code=0):
        done = command("central", name, "central", *arguments, code=code)
        return done.stdout + done.stderr

    assert "has not run yet" in central("study")
    with running("central", "run", "central"), Agent.open("site", "invite") as gate:
        gate.wait_for_model(timeout=60)
        assert "runs backwards" in central("tune", "--set", "epochs=9..1", code=2)
        ranges = ("trials=3", "depth=1..2", "width=4..8", "epochs=5..10", "trial_limit=2min")
        printed = central("tune", "--ask", *(f"--set={each}" for each in ranges))
        assert "Trial 3: " in printed
        assert "wait for the operator's choice" in printed
        assert gate.release == 1
        central("deploy")
        gate.wait_for_model(timeout=60, release=2)
    best = json.loads(central("study", "--json"))["top"][0]
    assert best["deployed"]["release"] == 2
    assert status("central", "central")["tuned"] == best["recipe"]


def test_an_operator_rolls_back_and_pins_a_live_site_and_reads_why(here):
    def central(name, *arguments, code=0):
        done = command("central", name, "central", *arguments, code=code)
        return done.stdout + done.stderr

    assert "no sound release served before release 1" in central("rollback", code=2)
    with running("central", "run", "central"), Agent.open("site", "invite") as gate:
        gate.wait_for_model(timeout=60)
        central("retrain")
        gate.wait_for_model(timeout=60, release=2)
        assert "Sites will serve release 1" in central("rollback")
        wait_until(lambda: gate.release == 1)
        central("pin", 2)
        wait_until(lambda: gate.release == 2)
    assert "release 2 is pinned" in central("retrain", code=2)
    assert "there is no release 9" in central("pin", 9, code=2)
    assert re.search(r"2 +pinned .*\n.*\n +1 +issued", central("releases"))
    newest, _ = json.loads(central("releases", "--json"))
    assert newest["evidence"]["overall"]["samples"] == 60
    assert "not pinned" in central("unpin")
    kinds = [entry["kind"] for entry in json.loads(central("decisions", "--json"))]
    assert kinds == ["retrain", "issue", "rollback", "pin", "unpin"]
    assert "rollback 1: it replaces release 2, as the operator asked for it" in central("status")


def test_a_live_coordinator_answers_drift_with_a_canary_and_a_release(here):
    settings = Path("central/siftline.toml")
    settings.write_text(
        settings.read_text().replace('report_every = "15min"', 'report_every = "1s"')
    )
    images, labels = here["x_train"], here["y_train"]
    rounds = iter(range(10**6))

    def feed(change):
        rows = np.random.default_rng(next(rounds)).integers(600, size=30)
        gate.predict_batch(change(images[rows]), labels[rows])
        gate.flush()
        time.sleep(0.1)
        return [entry.kind for entry in store.journal.entries().values()]

    with (
        running("central", "run", "central"),
        Agent.open("site", "invite") as gate,
        open_store(Path("central")) as store,
    ):
        gate.wait_for_model(timeout=60)
        wait_until(lambda: feed(lambda batch: batch).count("keep") >= 4)
        wait_until(lambda: {"drift", "canary", "issue"} <= set(feed(lambda batch: 255 - batch)), 90)
        gate.wait_for_model(timeout=60, release=2)
    assert site()["drifting"]


def test_killing_both_ends_mid_stream_loses_nothing_that_was_acknowledged(here):
    replay = ("--invite", "invite", "--replay", "bars.npz", "--rate", 100)
    with (
        running("central", "run", "central") as central,
        running("edge", "run", "site", *replay) as edge,
    ):
        wait_until(lambda: site()["samples"] > 50)
        central.send_signal(signal.SIGKILL)
        wait_until(lambda: not broker_listens())  # its child went with it
        wait_until(lambda: status("edge", "site")["waiting"] > 20)
        edge.send_signal(signal.SIGKILL)
    with running("central", "run", "central"), running("edge", "run", "site"):
        wait_until(lambda: status("edge", "site")["waiting"] == 0)
    after = status("edge", "site")
    assert site()["samples"] == after["acknowledged"] == after["seen"]


def test_an_invite_can_carry_the_first_model(here):
    command("central", "invite", "central", "remote", "--out", "remote", "--with-model")
    with Agent.open("site", invite="remote") as remote:
        assert remote.predict(here["x_test"][0]).release == 1
        with running("central", "run", "central"):
            wait_until(lambda: remote.status()["acknowledged"] == 1)
        assert "releases" not in remote.status()["downlink_by_kind"]


def test_retrain_works_without_a_running_coordinator(here):
    command("central", "retrain", "central")
    assert status("central", "central")["release"] == 2


def test_init_keeps_an_existing_project_and_a_failed_one_leaves_none(here):
    assert "already" in command("central", "init", "central", "--data", "bars.npz", code=2).stderr
    np.savez("one.npz", x_train=here["x_train"], y_train=np.zeros(600, int))
    assert "two classes" in command("central", "init", "new", "--data", "one.npz", code=2).stderr
    assert "no project" in command("central", "status", "new", code=2).stderr


def test_the_library_predicts_labels_and_starts_offline(here):
    images, labels = here["x_test"], here["y_test"]
    with Agent.open("site", invite="invite") as gate:
        with pytest.raises(NoModelError):
            gate.predict(images[0])
        with running("central", "run", "central"):
            assert gate.wait_for_model(timeout=60) == 1
            answer = gate.predict(images[0])
            named = gate.predict(images[1], id="order-1187")
            wait_until(lambda: gate.status()["acknowledged"] == 2)
            assert gate.label(answer.id, labels[0])
            assert gate.label("order-1187", labels[1])
            assert not gate.label("order-1188", 0)
            wait_until(lambda: status("central", "central")["labelled_samples"] == 602)
    assert (answer.label, named.id, answer.release) == (str(labels[0]), "order-1187", 1)
    assert answer.confidence == answer.probabilities.max()
    with pytest.raises(SiftlineError, match="closed"):
        gate.predict(images[0])

    with Agent.open("site") as gate, ThreadPoolExecutor(4) as pool:
        answers = [*pool.map(gate.predict, images), *gate.predict_batch(images, labels=labels)]
        assert len({answer.id for answer in answers}) == 300
        assert gate.status()["seen"] == 302
        with pytest.raises(InputError, match="150 samples came with 2 labels"):
            gate.predict_batch(images, labels=[0, 1])
        with pytest.raises(InputError, match="a list of labels"):
            gate.predict_batch(images[:2], labels="ok")


def test_a_site_goes_on_predicting_through_a_failing_disk_and_counts_the_loss(here, monkeypatch):
    monkeypatch.setattr(agent, "_RECOVERY_S", 0.5)
    with Agent.open("site", invite="invite") as gate:
        with running("central", "run", "central"):
            gate.wait_for_model(timeout=60)
        with monkeypatch.context() as patch:
            patch.setattr(Selection, "observe", lambda *_: os.write(-1, b""))
            patch.setattr(inbox, "QUEUE_BYTES", 10_000)
            assert len([gate.predict(image) for image in here["x_test"]]) == 150
            with pytest.raises(SiftlineError, match="cannot save"):
                gate.flush()
            assert "cannot save" in gate.status()["problems"][-1]
        wait_until(lambda: read_status(Path("site"))["seen"] == 150)
        counted = gate.status()
    assert counted["overflowed"] > 100
    assert counted["overflowed"] + counted["spooled"] == 150


def test_a_folder_needs_an_invite_once_and_refuses_another_sites(here):
    assert "needs an invite" in command("edge", "run", "site", code=2).stderr
    assert (
        "something else"
        in command("central", "invite", "central", "a", "--out", "bars.npz", code=2).stderr
    )
    assert "not an invite" in command("edge", "run", "site", "--invite", "bars.npz", code=2).stderr
    Agent.open("site", invite="invite").close()
    command("central", "invite", "central", "other", "--out", "other")
    with pytest.raises(InputError, match="enrolled as 'gate/3"):
        Agent.open("site", invite="other")


@needs_flower
def test_a_private_daemon_without_torch_adds_a_class_and_stays_private(here, monkeypatch):
    inputs, labels = here["x_train"].copy(), here["y_train"].copy()
    inputs[:200, :, :3], labels[:200] = 255, 7
    np.savez("own.npz", x_train=inputs, y_train=labels)
    Path("plain").mkdir()
    Path("plain/sitecustomize.py").write_text("import sys\nsys.modules['torch'] = None\n")
    replay = ("--invite", "invite", "--replay", "own.npz", "--private")
    with running("central", "run", "central"), ExitStack() as daemon:
        with monkeypatch.context() as plain:
            plain.setenv("PYTHONPATH", str(Path("plain").absolute()), prepend=os.pathsep)
            daemon.enter_context(running("edge", "run", "site", *replay))
        wait_until(lambda: Path("site/agent.db").exists() and site()["seen"])
        wait_until(lambda: read_status(Path("site"))["private_samples"] == 600)
        assert "1 private site" in command("central", "retrain", "central").stdout
        wait_until(lambda: read_status(Path("site"))["release"] == 2)
    assert "updates: 1, the last of the head" in command("edge", "status", "site").stdout
    assert [site()[key] for key in ("private", "samples", "updates")] == [True, 0, 1]
    with Agent.open("site") as reopened:
        assert reopened.schema.classes == ("0", "1", "2", "7")
        reopened.predict(inputs[0], label=7)
        assert [reopened.status()[key] for key in ("private", "spooled")] == [True, 0]
    with Agent.open("site", private=False) as lifted:
        assert [lifted.status()[key] for key in ("private", "private_samples")] == [False, 0]


PLAIN_AGENT = """
import sys
for name in ("torch", "onnx", "safetensors", "sklearn", "scipy", "amqtt", "jinja2", "plotly"):
    sys.modules[name] = None  # importing any of these now fails, as on a plain install
import numpy, siftline_edge
assert "unpacked" in siftline_edge.__file__
with siftline_edge.Agent.open("site", invite="invite") as agent:
    for release in (1, 2, 3, 4):
        agent.wait_for_model(timeout=120, release=release)
        print(agent.predict(numpy.zeros((12, 12), numpy.uint8), label=0).release, flush=True)
"""


def test_the_wheels_agent_needs_no_extra_and_takes_three_releases_in_a_row(here):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", ".", ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        wheel.extractall("unpacked")
    metadata = next(Path("unpacked").glob("*.dist-info/METADATA")).read_text()
    assert not re.search(r"^Requires-Dist: (torch|scikit|onnx>)[^;]*$", metadata, re.MULTILINE)
    assert list(Path("unpacked/siftline_sim/templates").iterdir())

    environment = os.environ | {"PYTHONPATH": "unpacked"}
    with (
        running("central", "run", "central"),
        subprocess.Popen(
            [sys.executable, "-c", PLAIN_AGENT], env=environment, stdout=subprocess.PIPE, text=True
        ) as plain,
    ):
        served = [plain.stdout.readline()]
        for _ in range(3):
            command("central", "retrain", "central")
            served.append(plain.stdout.readline())
    assert (served, plain.returncode) == (["1\n", "2\n", "3\n", "4\n"], 0)
    assert site()["samples"] >= 3
