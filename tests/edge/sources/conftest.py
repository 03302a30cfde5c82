import functools
import io
import json
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

from siftline_central import invites, project
from siftline_central.brokers.embedded import free_port
from siftline_central.config import ProjectSettings
from siftline_common.config import load_settings
from siftline_common.samples.readers import Dataset
from siftline_common.schema import Images
from siftline_edge import Agent
from siftline_edge.sources.choice import choose_inputs
from siftline_edge.sources.runner import Runner
from siftline_edge.status import read_status
from tests.rigs import mails, moving_squares, points, wait_until

SHADES = {"dark": 40, "light": 210}


def pixels(shade, side=8, seed=0):
    noise = np.random.default_rng(seed).integers(-20, 20, (side, side))
    return (SHADES[shade] + noise).astype(np.uint8)


def picture(shade, kind="PNG", side=8, seed=0):
    Image.fromarray(pixels(shade, side, seed)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def _shades(count):
    labels = np.array([*SHADES] * (count // 2), object)
    inputs = np.stack([pixels(shade, seed=seed) for seed, shade in enumerate(labels)])
    return Dataset(Images((8, 8)), inputs, labels)


@pytest.fixture(scope="session")
def projects(tmp_path_factory):
    """By kind: a project's folder, and an invite that holds its model."""
    kinds = {"images": _shades, "table": points, "clips": moving_squares, "sparse": mails}

    @functools.cache
    def make(kind):
        folder = tmp_path_factory.mktemp(kind) / "central"
        quick = {"training.steps": 5 if kind == "clips" else 40}
        settings = load_settings(ProjectSettings, None, quick.items())
        project.create_project(folder, kinds[kind](60), settings, 0)
        return folder, invites.invite_site(folder, "gate", with_model=True)

    return make


class Site:
    """What `siftline-edge run site` does, in this process and in the working folder."""

    def __init__(self, projects):
        self._projects = projects

    def invite(self, kind="images", **changes):
        changes = {"broker": f"mqtt://127.0.0.1:{free_port()}"} | changes
        replace(self._projects(kind)[1], **changes).write(Path("invite"))
        return Path("invite")

    @contextmanager
    def run(self, kind="images", *, invite=None, **settings):
        settings = {"predictions": "answers.jsonl"} | settings
        invite, stop = invite or self.invite(kind), threading.Event()
        self.inputs = choose_inputs(Path("site"), invite, settings)
        with Agent.open("site", invite, settings=settings) as agent:
            runner = Runner(Path("site"), agent, self.inputs, stop)
            thread = threading.Thread(target=runner.run)
            thread.start()
            try:
                yield agent
            finally:
                stop.set()
                thread.join()
        assert not runner.stuck

    def answers(self, least=0):
        def read():
            lines = Path("answers.jsonl").read_text().split("\n")[:-1]
            return len(lines) >= least and [[json.loads(line) for line in lines]]

        return wait_until(read, 20)[0]

    def labels(self, least=0):
        return [(answer["id"], answer["label"]) for answer in self.answers(least)]

    def counts(self, name):
        return wait_until(lambda: read_status(Path("site"))["inputs"].get(name), 20)

    def wait(self, name, key, condition=bool):
        wait_until(lambda: condition(self.counts(name)[key]), 20)
        return self.counts(name)[key]


@pytest.fixture
def site(projects, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("siftline_edge.sources.runner._SAVE_S", 0.03)
    monkeypatch.setattr("siftline_edge.sources.folder._POLL_S", 0.02)
    Path("cam").mkdir()
    return Site(projects)
