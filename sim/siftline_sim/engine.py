"""One run: deploy a fleet, feed it the stream, and measure it. Virtual and live runs share this."""

import dataclasses
import heapq
import itertools
import math
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from siftline_central import config, invites, project
from siftline_central.store.commands import LabelSamples, Retrain
from siftline_central.store.database import Store
from siftline_central.store.sites import Site
from siftline_central.training.features import FeatureCache
from siftline_central.training.remembering import RememberingLoader
from siftline_common.budget import RESERVE_BYTES
from siftline_common.config import render_settings
from siftline_common.errors import InputError
from siftline_common.samples.readers import Data
from siftline_common.schema import Array
from siftline_common.units import parse_duration
from siftline_edge.state import load_state, open_site, save_state
from siftline_sim.fleet import Deployment, Fleet
from siftline_sim.invariants import check_stores
from siftline_sim.live import LiveFleet
from siftline_sim.plan import Plan, final_test
from siftline_sim.recorder import Recorder
from siftline_sim.results import Outcome
from siftline_sim.scenario import Scenario
from siftline_sim.virtual import VirtualFleet

_TICKS = 200  # the stream reaches the sites in at least this many batches

Progress = Callable[[float, str], None]


def simulate(
    scenario: Scenario, plan: Plan, data: Data, progress: Progress = lambda *_: None
) -> Outcome:
    """`progress` hears the part that is done, and what is happening."""
    data = dataclasses.replace(data, test=data.test and final_test(data.test, scenario, plan))
    with tempfile.TemporaryDirectory(prefix="siftline-") as scratch:
        progress(0, "training the first release")
        deployment = deploy(Path(scratch), scenario, plan)
        fleet: Fleet = (
            LiveFleet(deployment) if scenario.live else VirtualFleet(deployment, scenario)
        )
        with project.open_store(deployment.folder) as store:
            with closing(fleet):
                # Only the recorder is given the test data.
                recorder = Recorder(scenario, plan, data, store, fleet.views(), deployment)
                _Feeder(scenario, plan, fleet, store, recorder).run(progress)
                outcome = recorder.outcome(fleet.views(), fleet.zero_s)
            check_stores(deployment, store, plan, recorder.row_of)
    return outcome


def deploy(scratch: Path, scenario: Scenario, plan: Plan, made: Path | None = None) -> Deployment:
    """A project that was `made` from the same initial samples saves training the first release."""
    settings, agent_settings = scenario.settings(len(plan.names))
    folder = scratch / "coordinator"
    if made is None:
        project.create_project(folder, plan.initial, settings, wall=0)
    else:
        shutil.copytree(made, folder)
        own = project.read_settings(folder)
        settings = replace(settings, metric=own.metric, broker=own.broker)
        (folder / config.FILE).write_text(render_settings(settings))
    settings = project.read_settings(folder)
    site_folders = {}
    with project.open_store(folder) as store, store.transaction:
        for number, name in enumerate(plan.names, 1):
            added = invites.new_site(name)
            site = Site(number, name, added.address, added.key)
            store.sites.save(site)
            site_folders[name] = scratch / f"site-{number}"
            site_folders[name].mkdir()
            invite = invites.invite_for(site, store.identity, settings)
            with (
                closing(open_site(site_folders[name], invite, durable=False)) as database,
                database,
            ):
                state = load_state(database)
                if math.isfinite(agent_settings.uplink_limit_bytes):
                    state.tokens = RESERVE_BYTES
                state.private = scenario.is_private(name)
                save_state(database, state)
    load_model = RememberingLoader(FeatureCache(None))
    return Deployment(folder, settings, site_folders, agent_settings, load_model)


class _Feeder:
    """Plays the world: the stream, those who label it, and the operator who asks for rounds."""

    def __init__(
        self, scenario: Scenario, plan: Plan, fleet: Fleet, store: Store, recorder: Recorder
    ) -> None:
        self._scenario = scenario
        self._plan = plan
        self._fleet = fleet
        self._store = store
        self._recorder = recorder
        self._delay_s = parse_duration(scenario.label_delay)
        self._site_labels: deque[tuple[float, int, list[tuple[str, str]]]] = deque()
        self._central_labels: deque[tuple[float, list[tuple[int, str]]]] = deque()
        self._position = len(plan.initial)

    def run(self, progress: Progress) -> None:
        for time_s, rows in self._timetable():
            self._fleet.advance(time_s)
            self._deliver_labels(time_s)
            self._observe(time_s)
            done = time_s / self._scenario.duration_s
            if rows is not None:
                progress(done, self._recorder.headline())
                self._feed(time_s, rows)
            elif self._scenario.rounds:
                progress(done, f"{self._recorder.headline()}, retraining")
                self._fleet.command(Retrain())
        self._observe(self._fleet.settle())
        progress(1, self._recorder.headline())

    def _timetable(self) -> Iterator[tuple[float, Array | None]]:
        """Batches of the stream, each in the middle of its stretch, and the ends of rounds."""
        count, duration_s = len(self._plan.stream), self._scenario.duration_s
        rounds = self._scenario.rounds or 1
        ticks = rounds * max(4, math.ceil(_TICKS / rounds))
        edges = [count * tick // ticks for tick in range(ticks + 1)]
        batches = (
            (duration_s * (tick + 0.5) / ticks, np.arange(start, end))
            for tick, (start, end) in enumerate(itertools.pairwise(edges))
        )
        ends = ((duration_s * number / rounds, None) for number in range(1, rounds + 1))
        return heapq.merge(batches, ends, key=lambda entry: entry[0])

    def _feed(self, time_s: float, batch: Array) -> None:
        plan, at_site = self._plan, self._scenario.labels == "site"
        for site in np.unique(plan.site_of[batch]).tolist():
            rows = batch[plan.site_of[batch] == site]
            labels = plan.given[rows].tolist()
            at_once = at_site and not self._delay_s
            answered = self._fleet.predict(
                site, plan.stream.inputs[rows], labels if at_once else None
            )
            self._recorder.note_answers(site, rows, answered)
            if at_site and not at_once:
                late = [pair for pair in zip(answered.ids, labels, strict=True) if pair[1]]
                self._site_labels.append((time_s + self._delay_s, site, late))

    def _deliver_labels(self, time_s: float) -> None:
        while self._site_labels and self._site_labels[0][0] <= time_s:
            _, site, labels = self._site_labels.popleft()
            self._fleet.label(site, labels)
        if self._scenario.labels != "central":
            return
        arrived = []
        for stored in self._store.samples.after(self._position):
            self._position = stored.position
            if label := self._plan.given[self._recorder.row_of[stored.site - 1, stored.sample.id]]:
                arrived.append((stored.position, label))
        self._central_labels.append((time_s + self._delay_s, arrived))
        due = []
        while self._central_labels and self._central_labels[0][0] <= time_s:
            due += self._central_labels.popleft()[1]
        if due:
            self._fleet.command(LabelSamples(due))

    def _observe(self, time_s: float) -> None:
        views = self._fleet.views()
        for view in views:
            if view.counters.selector_errors:
                raise InputError(f"{self._scenario.selector_name}: {'; '.join(view.problems)}")
        self._recorder.note_fleet(time_s, views)
