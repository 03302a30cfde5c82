"""Topics, predictions, users' sources, options, and the command as a whole."""

import json
import queue
import signal
import socket
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from click.testing import CliRunner
from paho.mqtt import client as paho

from siftline_central.brokers.embedded import free_port
from siftline_edge.cli import main
from siftline_edge.settings import read_settings
from siftline_edge.sources.counts import Counts, Reporter
from siftline_edge.sources.predictions import PredictionsFile
from tests.edge.sources.conftest import picture
from tests.rigs import running, wait_until


@contextmanager
def listening(port, topic):
    heard, client = queue.SimpleQueue(), paho.Client(paho.CallbackAPIVersion.VERSION2)
    client.on_message = lambda _c, _u, message: heard.put(json.loads(message.payload))
    client.on_subscribe = lambda *_: heard.put("subscribed")
    client.connect("127.0.0.1", port)
    client.subscribe(topic)
    client.loop_start()
    heard.get(timeout=10)
    yield client, heard
    client.disconnect()


def test_a_topic_gives_samples_and_labels_and_another_takes_predictions(site, mosquitto):
    broker = f"mqtt://127.0.0.1:{mosquitto}"
    settings = {"topic": "line/+", "predictions_topic": "answers", "local_broker": broker}
    with listening(mosquitto, "answers") as (client, heard):
        client.publish("line/old", picture("dark"), qos=1, retain=True).wait_for_publish()
        with site.run(**settings):
            # Until the site has subscribed, it hears nothing.
            site.wait("topic line/+", "rejected", lambda n: n or not client.publish("line/1", "?"))
            client.publish("line/1", picture("light"))
            answer = heard.get(timeout=10)
            assert (answer["label"], answer["source"]) == ("light", "topic line/+")
            client.publish("line/1", json.dumps({"id": answer["id"], "label": "dark"}))
            site.wait("topic line/+", "labels")
    counts = site.counts("topic line/+")
    assert (counts["answered"], counts["labels"]) == (1, 1)


def test_predictions_wait_for_a_broker_that_is_away(site, start_mosquitto):
    Path("cam/a.png").write_bytes(picture("dark"))
    port, name = free_port(), "predictions to topic answers"
    broker = f"mqtt://me:hunter2@127.0.0.1:{port}"
    with site.run(watch="cam", predictions_topic="answers", local_broker=broker):
        site.answers(1)
        assert "hunter2" not in site.wait(name, "problem", lambda problem: "refused" in problem)
        start_mosquitto(port, "allow_anonymous true")
        assert site.wait(name, "answered") == 1


@pytest.mark.parametrize(
    ("line", "mode"),
    [
        ('video = "rtsp://me:hunter2@cam/1"', 0o600),
        ('http_token = "hunter2"', 0o600),
        ('video = "rtsp://cam/1"', 0o644),
    ],
)
def test_a_settings_file_with_a_secret_is_made_private(tmp_path, caplog, line, mode):
    (file := tmp_path / "agent.toml").write_text(line)
    file.chmod(0o644)
    read_settings(tmp_path, {"local_broker": "mqtt://me:hunter2@plc"})
    assert file.stat().st_mode & 0o777 == mode
    assert ("put local_broker in" in caplog.text, "hunter2" in caplog.text) == (True, False)


def test_the_predictions_file_is_bounded_and_follows_a_rotation(tmp_path):
    file = PredictionsFile(path := tmp_path / "out.jsonl", limit_bytes=10)
    file.start(Reporter("out", Counts()))
    for number in range(10, 17):
        file.write([b"%d" % number])
    assert (path.read_text(), Path(f"{path}.1").read_text()) == ("16\n", "13\n14\n15\n")
    path.rename(tmp_path / "rotated")
    file.write([b"17"])
    file.close()
    assert (path.read_text(), (tmp_path / "rotated").read_text()) == ("17\n", "16\n")


def test_a_full_disk_costs_predictions_and_no_answers(site):
    Path("cam/a.png").write_bytes(picture("dark"))
    with site.run(watch="cam", predictions="/dev/full"):
        assert "No space left" in site.wait("predictions to /dev/full", "problem")
        assert site.wait("watch cam", "answered") == 1


def test_users_sources_run_from_the_settings_file_and_start_again_after_a_failure(site):
    Path("site").mkdir()
    Path("site/agent.toml").write_text('source = ["own.py:Flaky", "own.py:rows"]')
    Path("site/own.py").write_text(
        "class Flaky:\n"
        "    tried = False\n"
        "    def run(self, feed):\n"
        "        if not self.tried:\n"
        "            self.tried = True\n"
        "            raise OSError('unplugged')\n"
        "        feed.predict([3, 0], id='second try')\n"
        "def rows(feed):\n"
        "    yield from ['junk', [-3, 0]]\n"
    )
    with site.run("table") as agent:
        assert dict(site.labels(2))["second try"] == "right"
        site.wait("source own.py:Flaky", "state", lambda state: state == "finished")
        assert not any("unplugged" in problem for problem in agent.status()["problems"])
    assert site.counts("source own.py:rows")["rejected"] == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--watch nowhere", "no such folder"),
        ("--watch . --watch cam", "inside"),
        ("--http localhost", "HOST:PORT"),
        ("--http 127.0.0.1:{taken}", "in use"),
        ("--video a.mp4", "install Siftline with [video]"),
        ("--fps 0", "fps"),
        ("--topic a/#/b --local-broker mqtt://127.0.0.1:1", "write a topic"),
        ("--topic a/# --predictions-topic a/b --local-broker mqtt://127.0.0.1:1", "would hear"),
        ("--predictions-topic a", "the link's broker"),
        ("--predictions nowhere/out.jsonl", "No such file"),
        ("--source nothing.py:x", "no such file"),
        ("--replay invite", "give a folder of images"),
        ("--set wacth=cam", "did you mean 'watch'"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(site, monkeypatch, options, cause):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setitem(sys.modules, "av", None)
    monkeypatch.delitem(sys.modules, "siftline_edge.sources.video", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setattr(
            "siftline_edge.sources.topic.DEFAULT_BROKER", f"mqtt://localhost:{port}"
        )
        site.invite(model=None, broker=f"mqtt://127.0.0.1:{port}")
        arguments = f"run site --invite invite {options}".format(taken=port).split()
        done = CliRunner().invoke(main, arguments)
    assert (done.exit_code, cause in done.output) == (2, True), done.output
    assert not Path("site").exists()


def test_the_command_runs_from_its_file_and_a_stalled_stream_does_not_hold_up_sigterm(site):
    Path("site").mkdir()
    Path("cam/a.png").write_bytes(picture("dark"))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        Path("site/agent.toml").write_text(
            'watch = "../cam"\nhttp = ":0"\npredictions = "../answers.jsonl"\n'
            f'video = "rtsp://127.0.0.1:{silent.getsockname()[1]}/cam"\n'
        )
        Path("answers.jsonl").touch()
        with running("edge", "run", "site", "--invite", site.invite()) as edge:
            assert site.labels(1) == [("a.png", "dark")]
            shown = "watch site/../cam: running, 1 answered"
            wait_until(lambda: shown in CliRunner().invoke(main, ["status", "site"]).output)
            edge.terminate()
            assert edge.wait(timeout=8) == 0  # the stream's own timeout is longer
    assert site.counts("http")["state"] == "stopped"
