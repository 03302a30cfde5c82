"""The virtual fleet: shells that join the real cores to a virtual clock and simulated links."""

import functools
import random
import weakref
from collections.abc import Sequence
from pathlib import Path

from siftline_central import core as central
from siftline_central.core import CoordinatorCore
from siftline_central.jobs import CancelJob, Job, JobNews, TrainJob, TuneJob
from siftline_central.store import database
from siftline_central.store.commands import Command
from siftline_central.store.database import Store
from siftline_central.training.attempts import attempt
from siftline_common.protocol.framing import Broker
from siftline_common.release.manifest import digest_of
from siftline_common.release.runtime import Model
from siftline_common.schema import Array
from siftline_common.units import format_duration, parse_duration
from siftline_edge import core as edge
from siftline_edge.core import AgentCore, first_sample_id
from siftline_edge.local_head.head import answers
from siftline_edge.predictor import observe
from siftline_edge.private.duty import LocalJob
from siftline_edge.private.training import train_locally
from siftline_edge.selectors import load_selector
from siftline_edge.state import open_site
from siftline_sim.clock import Clock
from siftline_sim.fleet import Answered, Deployment, SiteView
from siftline_sim.invariants import BudgetMeter, InvariantError, check_issued, require, unconverged
from siftline_sim.links import SimulatedBroker, SimulatedLink
from siftline_sim.machine import Machine
from siftline_sim.scenario import COORDINATOR, Link, Scenario

_SETTLE_S = 30 * 86_400.0


class VirtualSite:
    def __init__(self, fleet: "VirtualFleet", name: str, folder: Path) -> None:
        self.name = name
        self._fleet = fleet
        self._rng = random.Random(fleet.rng.getrandbits(64))
        self.machine = Machine(fleet.clock, self.step)
        self.database = open_site(folder, None, durable=False)
        self.meter = BudgetMeter(name, fleet.deployment.settings.site)
        self._boot()
        self.link = SimulatedLink(
            self.core.state.invite.endpoint,
            self.step,
            fleet.broker,
            fleet.clock,
            fleet.scenario.link,
            random.Random(fleet.rng.getrandbits(64)),
            lambda size_bytes: self.meter.add(size_bytes, fleet.clock.now, fleet.clock.now),
        )

    def restart(self) -> None:
        self.link.close()
        self._boot()

    def step(self, *events: edge.Event) -> None:
        fleet, served = self._fleet, self.core.model
        actions = self.core.step(events, self.machine.steady())
        if self.core.model and self.core.model is not served:
            check_issued(fleet.coordinator.store, self.name, self.core.model)
        self.meter.follow(self.core.state.settings, fleet.clock.now)
        for action in actions:
            if isinstance(action, LocalJob):
                self._train(action)
            else:
                self.link.send(action)
        self.machine.wake_at(self.core.wake_at)

    def predict(self, inputs: Array, labels: Sequence[str | None] | None) -> Answered:
        if self.core.model is None:
            raise InvariantError(f"{self.name} had a model, and now has none")
        observed = observe(self.core.model, self._next_id, inputs, labels)
        self._next_id += len(inputs)
        answered = Answered.of(answers(observed, self.core.head))
        self.step(observed)
        return answered

    def view(self) -> SiteView:
        state = self.core.state
        return SiteView(state.release, state.counters, list(state.problems.values()))

    def _train(self, job: LocalJob) -> None:
        fleet, core = self._fleet, self.core
        result = train_locally(self.database, job, fleet.load_model)

        def deliver() -> None:
            if self.core is core:  # a restart ends the worker too
                self.step(result)

        fleet.clock.at(fleet.clock.now + fleet.scenario.train_time_s, deliver)

    def _boot(self) -> None:
        fleet, settings = self._fleet, self._fleet.deployment.agent_settings
        selector = load_selector(settings.selector) if settings.selector else None
        self.machine.boot()
        self.core = AgentCore(
            self.database, settings, selector, fleet.load_model, self.machine.steady(), self._rng
        )
        self._next_id = first_sample_id(self._rng)


class VirtualCoordinator:
    """A job is computed when it is asked for, and its result arrives `train_time` later."""

    def __init__(self, fleet: "VirtualFleet") -> None:
        self._fleet = fleet
        self._rng = random.Random(fleet.rng.getrandbits(64))
        self.machine = Machine(fleet.clock, self.step)
        self.store = Store(fleet.deployment.folder / database.FILE, durable=False)
        self._job: Job | None = None
        self._boot()
        endpoint = self._core.topics.coordinator(Broker("simulated", 0))
        near = Link(delay="1ms")
        self.link = SimulatedLink(endpoint, self.step, fleet.broker, fleet.clock, near, self._rng)

    def restart(self) -> None:
        self.link.close()
        self._boot()

    def step(self, *events: central.Event) -> None:
        for action in self._core.step(events, self.machine.steady(), self.machine.wall()):
            if isinstance(action, TrainJob | TuneJob):
                self._train(action)
            elif isinstance(action, CancelJob):
                self._job = None
            else:
                self.link.send(action)
        self.machine.wake_at(self._core.wake_at)

    @property
    def training(self) -> bool:
        """A retrain may also be waiting for private sites."""
        return self._job is not None or self.store.history.training() is not None

    def _train(self, job: Job) -> None:
        news: list[JobNews] = []
        news.append(attempt(self.store, job, news.append))
        self._job, clock = job, self._fleet.clock

        def deliver(count: int) -> None:
            if self._job is job:  # a restart ends the worker too
                self._job = job if count < len(news) else None
                self.step(news[count - 1])

        for count in range(1, len(news) + 1):
            at = clock.now + self._fleet.scenario.train_time_s * count / len(news)
            clock.at(at, functools.partial(deliver, count))

    def _boot(self) -> None:
        self.machine.boot()
        settings, now = self._fleet.deployment.settings, self.machine.steady()
        self._core = CoordinatorCore(
            self.store, settings, now, self._rng, load_model=self._fleet.load_model
        )
        self._job = None


class VirtualFleet:
    def __init__(self, deployment: Deployment, scenario: Scenario) -> None:
        self.deployment = deployment
        self.scenario = scenario
        self.clock = Clock()
        self.broker = SimulatedBroker()
        self.rng = random.Random(scenario.seed)
        self._models = weakref.WeakValueDictionary[bytes, Model]()
        self.coordinator = VirtualCoordinator(self)
        self.sites = [VirtualSite(self, *site) for site in deployment.site_folders.items()]
        self._faults_end = self.zero_s = 0.0
        self.settle()
        self.zero_s = self.clock.now
        for outage in scenario.outages:
            start, end = (self.zero_s + seconds for seconds in outage.span_s)
            self._faults_end = max(self._faults_end, end)
            for member in self._named(outage.site):
                self.clock.at(start, functools.partial(member.link.cut, end))
        for restart in scenario.restarts:
            for member in self._named(restart.site):
                self.clock.at(self.zero_s + parse_duration(restart.at), member.restart)
        for jump in scenario.jumps:
            for member in self._named(jump.site):
                moment = self.zero_s + parse_duration(jump.at)
                self.clock.at(moment, functools.partial(member.machine.jump, jump))

    def load_model(self, onnx: bytes) -> Model:
        """All who hold a release share one session, which goes when the last lets it go."""
        digest = digest_of(onnx)
        model = self._models[digest] = self._models.get(digest) or self.deployment.load_model(onnx)
        return model

    def advance(self, time_s: float) -> None:
        self.clock.run(self.zero_s + time_s)

    def settle(self) -> float:
        self.clock.run(self.clock.now)
        if not self.clock.run(max(self.clock.now, self._faults_end) + _SETTLE_S, self._settled):
            raise unconverged(self.views(), format_duration(_SETTLE_S))
        for site in self.sites:
            counted, metered = site.core.state.counters.uplink_bytes, site.meter.total_bytes
            require(counted == metered, f"{site.name} counted {counted} bytes, and sent {metered}")
        return self.clock.now - self.zero_s

    def predict(self, site: int, inputs: Array, labels: Sequence[str | None] | None) -> Answered:
        return self.sites[site].predict(inputs, labels)

    def label(self, site: int, labels: list[tuple[str, str]]) -> None:
        self.sites[site].core.label(labels)
        self.sites[site].step()

    def command(self, command: Command) -> None:
        self.coordinator.store.commands.submit(command)
        self.coordinator.step()

    def views(self) -> list[SiteView]:
        return [site.view() for site in self.sites]

    def close(self) -> None:
        self.coordinator.store.close()
        for site in self.sites:
            site.database.close()

    def _settled(self) -> bool:
        latest = self.coordinator.store.history.rollout().current
        return not self.coordinator.training and all(s.view().settled(latest) for s in self.sites)

    def _named(self, name: str) -> Sequence[VirtualSite | VirtualCoordinator]:
        if name == COORDINATOR:
            return [self.coordinator]
        return [site for site in self.sites if name in ("", site.name)]
