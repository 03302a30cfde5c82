"""`demo --watch`: a fleet whose cameras keep changing, in real time, behind the dashboard.

The coordinator and the agents are the real ones, over the embedded broker. Only their timers are
set shorter than a deployment's, so that something happens every few seconds.
"""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from siftline_central import invites, project
from siftline_central.config import ProjectSettings
from siftline_central.service import serve
from siftline_central.web.keeper import Dashboard, sign_in_link
from siftline_common.config import load_settings
from siftline_common.database import own_folder
from siftline_common.schema import Array
from siftline_edge import Agent
from siftline_sim.cameras import SITE_CAMERAS, STUDIO, Camera, endless_digits
from siftline_sim.demo import digit_set

log = logging.getLogger(__name__)
SITES = {"north-gate": True, "south-gate": True, "yard": False}  # whether it has labels
FIRST_CHANGE_S, CHANGE_EVERY_S = 30.0, 90.0
_FRAMES, _TICK_S = 10, 0.5
_FIRST_SAMPLES = 600
_SETTINGS = {
    "site.budget": "100MB/day",
    "site.burst": "20kB",
    "site.downlink": "200MB/day",
    "site.report_every": "5s",
    "drift.attention": "1min",
    "gate.canary": "10s",
    "retraining.cost": "20s",
    "tuning.budget": "45s",
    "tuning.target_latency": "5s",
}


def watch(
    folder: Path,
    address: tuple[str, int] | None,
    stop: threading.Event,
    ready: Callable[[str], None],
) -> None:
    """Run until `stop`. `ready` is given the link that signs in."""
    film, central = endless_digits(), folder / "project"
    settings = load_settings(ProjectSettings, None, _SETTINGS.items())
    project.create_project(central, digit_set(*film(STUDIO, _FIRST_SAMPLES)), settings, time.time())
    settings = project.read_settings(central)
    for name in SITES:
        invites.invite_site(central, name).write(folder / f"{name}.invite")

    def run_sites() -> None:
        while not (web.connected or stop.wait(_TICK_S)):
            pass
        with ExitStack() as opened:
            agents = {
                name: opened.enter_context(Agent.open(folder / name, folder / f"{name}.invite"))
                for name in SITES
            }
            _feed(agents, film, stop)

    with ExitStack() as resources:
        resources.enter_context(own_folder(central))
        web = resources.enter_context(closing(Dashboard(central, settings, address)))
        feeding = resources.enter_context(ThreadPoolExecutor(1)).submit(run_sites)
        resources.callback(stop.set)
        ready(sign_in_link(central))
        serve(central, settings, feeding.done, pulse=web.pulse)
        feeding.result()


def _feed(
    agents: dict[str, Agent],
    film: Callable[[Camera, int], tuple[Array, Array]],
    stop: threading.Event,
) -> None:
    cameras, changes = dict.fromkeys(SITES, STUDIO), _changes()
    change_at = time.monotonic() + FIRST_CHANGE_S
    while not stop.wait(_TICK_S):
        if time.monotonic() >= change_at:
            name, what, cameras[name] = next(changes)
            log.info("the camera at %s has changed: %s", name, what)
            change_at = time.monotonic() + CHANGE_EVERY_S
        for name, agent in agents.items():
            if agent.release:
                frames, digits = film(cameras[name], _FRAMES)
                agent.predict_batch(frames, digits if SITES[name] else None)


def _changes() -> Iterator[tuple[str, str, Camera]]:
    """A site, its change in words, and its new camera. After the first round, none comes twice."""
    rng = np.random.default_rng(0)
    for turn, site in enumerate(itertools.cycle(SITES)):
        kind = list(SITE_CAMERAS)[(turn + turn // len(SITES)) % len(SITE_CAMERAS)]
        camera = SITE_CAMERAS[kind]
        if turn >= len(SITES):
            tilt = round(rng.uniform(-50, 50))
            camera = replace(camera, tilt_degrees=(tilt - 8, tilt + 8))
            kind += f", turned by {tilt}°"
        yield site, kind, camera
