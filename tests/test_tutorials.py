"""The tutorials' commands, taken from their pages and run in order. The tests play the reader."""

import csv
import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from click.testing import CliRunner

from siftline_central.brokers.embedded import free_port
from siftline_central.cli import main
from siftline_central.status import read_status
from siftline_common.samples.images import prepare_image
from siftline_common.schema import Images
from tests.rigs import wait_until

DOCS = Path(__file__).parents[1] / "docs"


class Reader:
    def __init__(self, page, stack):
        text = (DOCS / page).read_text().replace(":8080", f":{free_port()}")
        self.commands = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines()
        self._stack = stack

    def follow(self, last):
        """Run the commands as far as the next that holds `last`, and return what that printed."""
        while True:
            printed = self.run(command := self.commands.pop(0))
            if last in command:
                return printed

    def run(self, command):
        if command.endswith("&"):
            process = self._stack.enter_context(subprocess.Popen(shlex.split(command)[:-1]))
            self._stack.callback(process.terminate)
            return ""
        if command.startswith("siftline-central"):  # here, to save loading torch again
            quick = ["--set", "training.steps=100", "--set", "training.batch_size=16"]
            arguments = shlex.split(command)[1:] + quick * ("--shape images" in command)
            done = CliRunner().invoke(main, arguments, catch_exceptions=False)
            assert done.exit_code == 0, done.output
            return done.output
        return subprocess.run(
            command, shell=True, check=True, capture_output=True, text=True
        ).stdout


@pytest.fixture
def reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ExitStack() as stack:
        yield lambda page: Reader(page, stack)


def wait_for(**wanted):
    wait_until(lambda: wanted.items() <= read_status(Path("project")).items())


def wait_for_training():
    def served():
        status = read_status(Path("project"))
        releases = {site["release"] for site in status["sites"].values()}
        assert not status["training_failure"]
        return not (status["blank"] or status["training"]) and releases == {status["release"]}

    wait_until(served, timeout_s=120)


def answers(site, count):
    path = Path(f"{site}.jsonl")
    wait_until(lambda: path.exists() and path.read_text().count("\n") == count)
    return list(map(json.loads, path.read_text().splitlines()))


def test_unlabelled_photos_lead_to_a_model_at_both_sites(reader):
    page = reader("tutorial-photos.md")
    page.follow("monday/south")
    assert max(answer["confidence"] for answer in answers("north", 45)) == pytest.approx(
        1 / 3, 1e-3
    )
    wait_for(samples=90)
    assert "knows nothing" in page.follow("status")
    assert page.follow("dashboard").startswith("http://127.0.0.1:")
    page.follow("export")

    layout = Images((64, 64, 3))
    seen = {path: prepare_image(path, layout) for path in Path("practice/monday").glob("*/*")}
    for path in Path("sorting/_unlabelled").glob("*"):
        pixels = prepare_image(path, layout)[::4, ::4].astype(int)
        source = min(seen, key=lambda each: abs(seen[each][::4, ::4] - pixels).sum())
        path.rename(Path("sorting", source.stem.split("-")[-1], path.name))
    assert "90 labels set, 0 samples added" in page.follow("import")
    wait_for_training()

    page.follow("tuesday/south")
    for site in ("north", "south"):
        assert sum(each["label"] in each["id"] for each in answers(site, 90)[45:]) >= 40
    page.follow("tail")
    assert not page.commands


def test_telemetry_is_learnt_from_labels_that_come_later(reader):
    page = reader("tutorial-telemetry.md")
    page.follow("siftline-edge run")
    wait_until(lambda: '"ready":true' in page.run(f"{page.commands[0]} || true"))
    assert json.loads(page.follow("/predict"))["confidence"] == 0.5
    page.follow("monday.csv")
    wait_for(samples=1501, labelled_samples=0)
    assert json.loads(page.follow("monday-outcomes")) == {"labelled": 1500, "unknown": []}
    wait_for(labelled_samples=1501)
    wait_for_training()

    assert json.loads(page.follow("/predict"))["label"] == "overheats"
    page.follow("export")
    truth = dict(csv.reader(Path("practice/tuesday-outcomes.csv").read_text().splitlines()))
    given = json.loads(Path("tuesday-answers.json").read_text())
    assert sum(each["label"] == truth[each["id"]] for each in given) > 0.88 * 1500  # "fine": 72%
    assert ",74.5,4.1,80.0,steady,overheats,site,plant," in Path("stored.csv").read_text()
    assert not page.commands
