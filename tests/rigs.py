"""Small data, a virtual fleet and real commands, for tests that join both ends."""

import hashlib
import itertools
import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from siftline_central import project
from siftline_central.federation.settings import has_flower
from siftline_central.jobs import plan_job
from siftline_central.store.commands import Retrain
from siftline_common.config import load_settings
from siftline_common.protocol.sealing import coordinator_channel
from siftline_common.samples.prepare import prepare_batch
from siftline_common.samples.readers import Dataset
from siftline_common.schema import Clips, Column, Sparse, Table, to_bytes
from siftline_common.transport import Publish
from siftline_sim.engine import deploy
from siftline_sim.plan import make_plan
from siftline_sim.scenario import Scenario
from siftline_sim.virtual import VirtualFleet

QUICK = ("--set", "training.steps=40")
needs_flower = pytest.mark.skipif(not has_flower(), reason="flwr is not installed")


def points(count, columns=2, seed=0):
    """Rows whose class is the sign of their first column."""
    inputs = np.random.default_rng(seed).normal(size=(count, columns)).astype(np.float32)
    layout = Table(tuple(Column(f"x{i}") for i in range(columns)), "side")
    return Dataset(layout, inputs, np.where(inputs[:, 0] > 0, "right", "left").astype(object))


def mails(count, classes=("ham", "spam"), seed=0, vocabulary=0):
    """Sparse rows over a million features. Each class has 20 words of its own beside 200 common."""
    words = np.random.default_rng(vocabulary).choice(10**6, 400, replace=False) + 1
    rng, rows = np.random.default_rng(seed), []
    targets = rng.integers(len(classes), size=count)
    for target in targets:
        drawn = np.r_[
            rng.integers(200, size=rng.integers(40)), 200 + 20 * target + rng.choice(20, 4)
        ]
        rows.append(np.transpose(np.unique(words[drawn], return_counts=True)))
    layout = Sparse(24)
    return Dataset(layout, prepare_batch(layout, rows), np.array(classes, object)[targets])


def write_bars(path, count=600, seed=0):
    """Noisy 12×12 images with a bright bar in one of three places."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 3, count + 150)
    images = rng.integers(0, 140, (len(labels), 12, 12), dtype=np.uint8)
    for image, label in zip(images, labels, strict=True):
        image[4 * label + 1 : 4 * label + 3] += 60
    np.savez(
        path,
        x_train=images[:count],
        y_train=labels[:count],
        x_test=images[count:],
        y_test=labels[count:],
    )
    return path


def moving_squares(count, shape=(4, 12, 12, 1), seed=0):
    """Synthetic clips whose class is the direction of a square. No one frame tells it."""
    rng = np.random.default_rng(seed)
    moves = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
    labels = rng.choice(list(moves), count).astype(object)
    clips = rng.integers(0, 80, (count, 1, *shape[1:]), dtype=np.uint8).repeat(shape[0], axis=1)
    for clip, label in zip(clips, labels, strict=True):
        square, start = np.zeros(shape[1:3], bool), rng.integers(0, shape[1:3])
        square[:3, :3] = True
        for time_, frame in enumerate(clip):
            frame[np.roll(square, start + time_ * np.array(moves[label]), axis=(0, 1))] = 255
    return Dataset(Clips(shape), clips, labels)


def scenario(**options):
    defaults = {"data": "points", "initial": 100, "training.steps": 60}
    options = {key.replace("__", "."): value for key, value in options.items()}
    return load_settings(Scenario, None, (defaults | options).items())


def _deploy_once(folder, chosen, plan, shelf):
    """Projects with the same first release are copies of one, which is kept in `shelf`."""
    settings, initial = chosen.settings(len(plan.names))[0], plan.initial
    facts = plan_job(settings, 1), settings.gate, settings.broker, initial.layout, [*initial.labels]
    made = shelf / hashlib.sha256(repr(facts).encode() + to_bytes(initial.inputs)).hexdigest()
    if not made.exists():
        project.create_project(folder / "first", initial, settings, wall=0)
        shutil.move(folder / "first", made)
    return deploy(folder, chosen, plan, made)


class Rig:
    """One site unless asked otherwise. `site__share=1` sets `site.share`."""

    def __init__(self, folder, data=None, shelf=None, **options):
        self.scenario = scenario(**{"sites": 1, "rounds": 0} | options)
        plan = make_plan(data or points(200), self.scenario)
        terms = folder, self.scenario, plan
        deployment = _deploy_once(*terms, shelf) if shelf else deploy(*terms)
        self.fleet = VirtualFleet(deployment, self.scenario)
        self.site = self.fleet.sites[0]
        self.store = self.fleet.coordinator.store
        self._initial = len(plan.initial)
        self._seeds = itertools.count(1000)

    @property
    def state(self):
        return self.site.core.state

    @property
    def counters(self):
        return self.state.counters

    def wait(self, seconds):
        self.fleet.clock.run(self.fleet.clock.now + seconds)

    def predict(self, inputs, labels=None):
        labels = None if labels is None else list(labels)
        return self.site.predict(np.asarray(inputs, np.float32), labels).ids

    def label(self, *pairs):
        known = self.site.core.label(pairs)
        self.site.step()
        return known

    def retrain(self):
        self.fleet.command(Retrain())
        self.fleet.settle()

    def stream(self, periods, change=lambda site, data: data.labels, count=100):
        """Every site answers `count` points in each quarter of an hour, with labels by `change`."""
        for _ in range(3 * periods):
            for site in self.fleet.sites:
                data = points(count // 3, seed=next(self._seeds))
                labels = change(site.name, data)
                site.predict(data.inputs, None if labels is None else list(labels))
            self.wait(300)

    def decided(self, *, last=-1):
        return [e.kind for e in self.store.journal.entries(last=last, keeps=False).values()]

    def serving(self):
        return {site.core.state.release for site in self.fleet.sites}

    def stored(self):
        """What sites sent, by the id that the caller got."""
        return {f"{s.sample.id:016x}": s.sample for s in self.store.samples.after(self._initial)}

    def channel(self, site=None):
        """The coordinator's end of a site's channel, by default the first's."""
        invite = (site or self.site).core.state.invite
        return coordinator_channel(invite.topics, invite.address, invite.key)

    def tap(self, site=None):
        """A list that gathers every message that a site, by default the first, sends from now."""
        site = site or self.site
        messages, send, channel = [], site.link.send, self.channel(site)

        def tapped(action):
            if isinstance(action, Publish):
                messages.append(channel.open(action.payload))
            send(action)

        site.link.send = tapped
        return messages


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _arguments(role, arguments):
    return [Path(sys.executable).with_name(f"siftline-{role}"), *map(str, arguments)]


def command(role, *arguments, code=0):
    done = subprocess.run(_arguments(role, arguments), capture_output=True, text=True, timeout=240)
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    return done


def status(role, folder):
    return json.loads(command(role, "status", folder, "--json").stdout)


@contextmanager
def running(role, *arguments):
    with subprocess.Popen(_arguments(role, arguments)) as process:
        try:
            yield process
        finally:
            process.terminate()
