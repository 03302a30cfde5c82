"""Seeded simulations. A seed decides the settings, the faults and what the operator does."""

import functools
import hashlib
import random
import tempfile
import time
import traceback
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import numpy as np

from siftline_central.store import commands
from siftline_central.store.journal import Kind
from siftline_common.config import load_settings
from siftline_common.samples.readers import Dataset
from siftline_common.schema import Column, Table
from siftline_edge.status import read_status
from siftline_sim.engine import deploy
from siftline_sim.invariants import check_stores, require
from siftline_sim.plan import Plan, make_plan
from siftline_sim.scenario import COORDINATOR, Jump, Scenario
from siftline_sim.virtual import VirtualFleet

SITES = ("site-1", "site-2", "site-3")
RELEASES = 3
_DURATION_S, _BATCHES = 6 * 3600, 18
_INITIAL, _STREAM, _COLUMNS = 90, 1080, 6
_BUDGETS = ("30kB/day", "100kB/day", "1MB/day", "unlimited")
_REST_S = 30 * 86_400
_LONGEST_HOLD_S = 3600
_REPEAT_EVERY = 20
_FIXED = {
    "data": "table",
    "sites": len(SITES),
    "initial": _INITIAL,
    "duration": f"{_DURATION_S}s",
    "model.width": 16,
    "training.steps": 20,
    "tuning.start": "never",  # a study goes by real seconds, so no seed would repeat it
}


@functools.cache
def table() -> Dataset:
    """Three classes: which of the first three columns is the largest."""
    inputs = np.random.default_rng(0).normal(size=(_INITIAL + _STREAM, _COLUMNS)).astype(np.float32)
    layout = Table(tuple(Column(f"x{i}") for i in range(_COLUMNS)), "largest")
    return Dataset(layout, inputs, np.array(["a", "b", "c"], object)[inputs[:, :3].argmax(axis=1)])


def first_project(scratch: Path) -> Path:
    """All seeds start from one release, which is trained once."""
    scenario = load_settings(Scenario, None, _FIXED.items())
    return deploy(scratch, scenario, make_plan(table(), scenario)).folder


def draw_scenario(seed: int) -> Scenario:
    rng = random.Random(f"scenario {seed}")

    def moment() -> str:
        return f"{rng.uniform(0, _DURATION_S):.3f}s"

    def span(shortest_s: float, longest_s: float) -> str:
        return f"{shortest_s * (longest_s / shortest_s) ** rng.random():.3f}s"

    def machine() -> str:
        return rng.choice([*SITES, COORDINATOR, COORDINATOR, ""])

    jumps: list[dict[str, Any]] = []
    for _ in range(rng.randint(2, 6)):
        jump: dict[str, Any] = {"at": moment(), "by": rng.choice("+-") + span(5, 3e8)}
        jump |= {"clock": rng.choice(["wall", "monotonic"]), "site": machine()}
        if not any(Jump(**jump).mimics_time(Jump(**other)) for other in jumps):
            jumps.append(jump)
    drawn = {
        "seed": seed,
        "budget": rng.choice(_BUDGETS),
        "site.burst": rng.choice(["auto", "2kB"]),
        "site.share": rng.choice([1.0, 1.0, 0.3]),
        "site.downlink": rng.choice(["auto", "20kB/day"]),
        "site.data_cap": rng.choice(["unlimited", "unlimited", "30MB/month"]),
        "selector": rng.choice(["auto", "random", "margin"]),
        "agent.spool_samples": rng.choice([40, 2048]),
        "agent.local_head": rng.random() < 0.1,
        "label_delay": rng.choice(["0s", "0s", "30min"]),
        "train_time": span(5, 1200),
        "retraining.policy": rng.choice(["auto", "never"]),
        "link.rate": rng.choice(["unlimited", "64kbit/s", "2kbit/s"]),
        "link.delay": span(0.01, 2),
        "link.jitter": span(0.01, 30),
        "link.loss": rng.uniform(0.01, 0.3),
        "link.duplication": rng.uniform(0.01, 0.3),
        "outages": [
            {"start": moment(), "length": span(10, _DURATION_S / 2), "site": machine()}
            for _ in range(rng.randint(1, 4))
        ],
        "restarts": [{"at": moment(), "site": machine()} for _ in range(rng.randint(2, 6))],
        "jumps": jumps,
    }
    return load_settings(Scenario, None, (_FIXED | drawn).items())


@dataclass
class Run:
    """What a simulation came to. The same seed must give the same."""

    counts: Counter[str] = field(default_factory=Counter)
    held_back_s: float = 0.0
    fingerprint: str = ""


class _World:
    """The stream, its labels, an operator, and crashes in the thick of things."""

    def __init__(self, scenario: Scenario, plan: Plan, fleet: VirtualFleet) -> None:
        self.run = Run()
        self.row_of: dict[tuple[int, int], int] = {}
        self._scenario = scenario
        self._plan = plan
        self._fleet = fleet
        self._store = fleet.coordinator.store
        self._rng = random.Random(f"world {scenario.seed}")
        self._refusals = dict.fromkeys(SITES, (0, 0, 0.0))

    def live(self) -> None:
        rng, fleet = self._rng, self._fleet
        batches = np.array_split(np.arange(_STREAM), _BATCHES)
        for number, rows in enumerate(batches):
            self._at(_DURATION_S * (number + 0.5) / _BATCHES, self._feed, rows)
        for _ in range(RELEASES - 1):
            retrain = commands.Retrain(canary=rng.random() < 0.3)
            self._at(rng.uniform(0.05, 0.7) * _DURATION_S, self._order, retrain)
        for _ in range(rng.randint(2, 5)):
            self._at(rng.uniform(0.2, 1) * _DURATION_S, self._meddle)
        fleet.advance(_DURATION_S)
        self._rest()
        # A pin may have forbidden a retrain. What the gate has rejected, the operator pins.
        for _ in range(4 * RELEASES):
            if len(issued := self._issued()) < RELEASES:
                unused = set(self._store.history.numbers()) - issued
                self._order(commands.Unpin())
                self._order(commands.Pin(max(unused)) if unused else commands.Retrain())
                self._rest()
        self.run.counts["releases"] = len(self._issued())
        require(self.run.counts["releases"] >= RELEASES, "too few releases were issued")

    def _at(self, time_s: float, call: Any, *arguments: Any) -> None:
        self._fleet.clock.at(self._fleet.zero_s + time_s, functools.partial(call, *arguments))

    def _soon(self, longest_s: float, call: Any, *arguments: Any) -> None:
        clock = self._fleet.clock
        self._at(clock.now - self._fleet.zero_s + longest_s * self._rng.random(), call, *arguments)

    def _feed(self, batch: np.ndarray) -> None:
        plan, late = self._plan, self._scenario.label_delay != "0s"
        for site in range(len(SITES)):
            rows = batch[plan.site_of[batch] == site]
            labels = plan.given[rows].tolist()
            ids = self._fleet.predict(site, plan.stream.inputs[rows], None if late else labels).ids
            self.row_of |= {(site, int(i, 16)): row for i, row in zip(ids, rows, strict=True)}
            if late:
                self._soon(1800, self._fleet.label, site, list(zip(ids, labels, strict=True)))
        self._maybe_crash(0.15, 3)
        self._watch_admission()

    def _meddle(self) -> None:
        rng, numbers = self._rng, self._store.history.numbers()
        budget = commands.SetSite(rng.choice(SITES), budget=rng.choice(["", *_BUDGETS]))
        choices = [commands.Rollback(), commands.Pin(rng.choice(numbers)), commands.Unpin()]
        self._order(command := rng.choice([*choices, budget, budget]))
        if isinstance(command, commands.Pin):
            self._soon(3600, self._order, commands.Unpin())

    def _order(self, command: commands.Command) -> None:
        self._fleet.command(command)
        self.run.counts["commands"] += 1
        retrains = isinstance(command, commands.Retrain)
        self._maybe_crash(0.25, 3 + retrains * 1.1 * self._scenario.train_time_s)

    def _maybe_crash(self, chance: float, within_s: float) -> None:
        """A restart at any moment of the day would seldom meet a packet in flight."""
        if self._rng.random() < chance:
            victim = self._rng.choice([*self._fleet.sites, self._fleet.coordinator])
            self._soon(within_s, victim.restart)
            self.run.counts["restarts"] += 1

    def _watch_admission(self) -> None:
        """A site is held back from a refusal until a look that finds samples, or no refusal."""
        now = self._fleet.clock.now
        for site in self._store.sites.all():
            refused, samples, since = self._refusals[site.name]
            if site.over_budget == refused or site.samples > samples:
                since = now
            self._refusals[site.name] = site.over_budget, site.samples, since
            self.run.held_back_s = max(self.run.held_back_s, now - since)

    def _rest(self) -> None:
        """Links go on losing packets, and still everything must come to its end."""
        fleet, began = self._fleet, self._fleet.clock.now
        while problem := self._unfinished():
            require(fleet.clock.now - began < _REST_S, f"after a month, {problem}")
            fleet.clock.run(fleet.clock.now + 600)
            self._watch_admission()
        fleet.settle()

    def _unfinished(self) -> str:
        rollout = self._store.history.rollout()
        if self._store.commands.open_after(0) or rollout.canary:
            return "a command or a canary is still open"
        for site, record in zip(self._fleet.sites, self._store.sites.all(), strict=True):
            state = site.core.state
            if state.settings != record.settings(self._fleet.deployment.settings.site):
                return f"{site.name} lacks its settings"
            if state.release != rollout.current or record.release != rollout.current:
                return f"{site.name} is not known to serve its release"
            if state.counters.acknowledged < state.counters.sent or (
                state.waiting and state.share_credit >= 1
            ):
                return f"{site.name} has samples that it may send"
        return ""

    def _issued(self) -> set[int]:
        entries = self._store.journal.entries(keeps=False).values()
        served = (entry.release for entry in entries if entry.kind in (Kind.ISSUE, Kind.PIN))
        return {1, *served}


def simulate_seed(seed: int, made: Path) -> Run:
    """Raises InvariantError, or whatever a core raised."""
    scenario = draw_scenario(seed)
    plan = make_plan(table(), scenario)
    with tempfile.TemporaryDirectory(prefix="siftline-chaos-") as scratch:
        deployment = deploy(Path(scratch), scenario, plan, made)
        with closing(VirtualFleet(deployment, scenario)) as fleet:
            world, store = _World(scenario, plan, fleet), fleet.coordinator.store
            world.live()
            check_stores(deployment, store, plan, world.row_of)
            run = world.run
            require(run.held_back_s <= _LONGEST_HOLD_S, "an honest site was held back for long")
            sites = [read_status(folder) for folder in deployment.site_folders.values()]
            for site in sites:
                require(not site["refused"], f"{site['site']} had a parcel refused")
                require(
                    site["spooled"] == site["acknowledged"] + site["evicted"] + site["waiting"],
                    f"{site['site']} lost a sample without counting it",
                )
                run.counts["acknowledged"] += site["acknowledged"]
            require(not any(s.cloned for s in store.sites.all()), "a restart passed for a clone")
            run.counts.update(
                outages=len(scenario.outages),
                restarts=len(scenario.restarts),
                clock_jumps=len(scenario.jumps),
                over_budget=sum(site.over_budget for site in store.sites.all()),
            )
            outcome = sites, list(store.samples.after()), store.history.current().offer.digest
            run.fingerprint = hashlib.sha256(repr(outcome).encode()).hexdigest()
    return run


def simulation_figures(seeds: range, scratch: Path) -> dict[str, float]:
    """Every twentieth seed runs twice, and must give the same."""
    made, runs, violations = first_project(scratch), [], 0
    began = time.process_time()
    for seed in seeds:
        try:
            run = simulate_seed(seed, made)
            if seed % _REPEAT_EVERY == 0:
                require(run == simulate_seed(seed, made), "the same seed gave another result")
            runs.append(run)
        except Exception:  # a core that raises has broken a promise too
            violations += 1
            click.echo(f"Seed {seed} failed; repeat it with --seed {seed}.", err=True)
            traceback.print_exc(limit=-4)
        if (done := len(runs) + violations) % 50 == 0:
            click.echo(f"{done} simulations, {violations} violations", err=True)
    totals = sum((run.counts for run in runs), Counter())
    return {
        "simulations": len(seeds),
        "violations": violations,
        "simulation_cpu_s": (time.process_time() - began) / len(seeds),
        "fewest_releases": min((run.counts["releases"] for run in runs), default=0),
        "longest_held_back_s": max((run.held_back_s for run in runs), default=0),
        **{f"simulated_{name}": count for name, count in totals.items()},
    }
