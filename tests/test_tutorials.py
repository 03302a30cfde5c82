"""The tutorials' commands, taken from their pages and run in order. The tests play the reader."""

import csv
import json
import os
import re
import shlex
import subprocess
import sys
import time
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
PATIENCE_S = 240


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
            done = CliRunner().invoke(main, shlex.split(command)[1:], catch_exceptions=False)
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


def wait_for_status(condition):
    def look():
        time.sleep(0.2)  # or looking would take a fifth of a core from what it waits for
        status = read_status(Path("project"))
        assert not status["training_failure"]
        return condition(status)

    wait_until(look, PATIENCE_S)


def wait_for(**wanted):
    wait_for_status(lambda status: wanted.items() <= status.items())


def serves_what_it_learnt(status):
    releases = {site["release"] for site in status["sites"].values()}
    return not (status["blank"] or status["training"]) and releases == {status["release"]}


def answers(site, count):
    path = Path(f"{site}.jsonl")
    wait_until(lambda: path.exists() and path.read_text().count("\n") == count, PATIENCE_S)
    return list(map(json.loads, path.read_text().splitlines()))


def fruit_named(site, count):
    """Of the site's latest 45 photos."""
    return sum(each["label"] in each["id"] for each in answers(site, count)[-45:])


def outcomes_foreseen(day):
    truth = dict(csv.reader(Path(f"practice/{day}-outcomes.csv").read_text().splitlines()))
    given = json.loads(Path(f"{day}-answers.json").read_text())
    return sum(each["label"] == truth[each["id"]] for each in given) / 1500


def test_unlabelled_photos_lead_to_a_model_at_both_sites(reader):
    page = reader("tutorial-photos.md")
    page.follow("monday/south")
    assert max(fruit_named("north", 45), fruit_named("south", 45)) < 25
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
    wait_for_status(serves_what_it_learnt)

    page.follow("tuesday/south")
    assert min(fruit_named("north", 90), fruit_named("south", 90)) >= 40
    page.follow("tail")
    assert not page.commands


def test_telemetry_is_learnt_from_labels_that_come_later(reader):
    page = reader("tutorial-telemetry.md")
    assert json.loads(page.follow("/health")) == {"ready": True, "release": 1}
    assert json.loads(page.follow("/predict"))["confidence"] == 0.5
    page.follow("monday.csv")
    assert outcomes_foreseen("monday") < 0.75  # by always saying "fine"
    wait_for(samples=1501, labelled_samples=0)
    assert json.loads(page.follow("monday-outcomes")) == {"labelled": 1500, "unknown": []}
    wait_for(labelled_samples=1501)
    wait_for_status(serves_what_it_learnt)

    assert json.loads(page.follow("/predict"))["label"] == "overheats"
    page.follow("export")
    assert outcomes_foreseen("tuesday") > 0.88
    assert ",74.5,4.1,80.0,steady,overheats,site,plant," in Path("stored.csv").read_text()
    assert not page.commands
