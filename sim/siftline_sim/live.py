"""The live fleet: a coordinator process and an agent process for each site, over a real broker.

The processes run the same shells as a deployment. Only their clocks are moved on, whenever every
site is at rest, so that a day's stream does not take a day.
"""

import queue
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any

import msgspec

from siftline_central.project import open_store
from siftline_central.store.commands import Command, LabelSamples, Retrain
from siftline_central.store.studies import Stage
from siftline_common.children import Child
from siftline_common.errors import SiftlineError
from siftline_common.schema import Array, to_bytes
from siftline_sim.fleet import Answered, Deployment, SiteView
from siftline_sim.invariants import BudgetMeter, unconverged
from siftline_sim.live_member import Advance, Failed, Label, Predict, Reply, Request, Rested

_POLL_S = 0.02
_PATIENCE_S = 60.0


class _Member:
    def __init__(self, name: str, arguments: list[str]) -> None:
        self.name = name
        self._replies: queue.SimpleQueue[Reply | None] = queue.SimpleQueue()
        self.child = Child("siftline_sim.live_member", arguments, Reply, self._replies.put)

    def reply(self) -> Any:
        reply = self._replies.get()
        if reply is None:
            raise SiftlineError(
                f"the process of {self.name} ended with code {self.child.exit_code}"
            )
        if isinstance(reply, Failed):
            raise SiftlineError(f"{self.name}: {reply.reason}")
        return reply

    def ask(self, request: Request) -> Any:
        self.child.send(request)
        return self.reply()


class LiveFleet:
    def __init__(self, deployment: Deployment) -> None:
        self._time_s = self.zero_s = 0.0
        self._rested: list[Rested] = []
        with ExitStack() as resources:

            def start(name: str, *arguments: str) -> _Member:
                member = _Member(name, list(arguments))
                resources.enter_context(closing(member.child))
                return member

            self._store = resources.enter_context(open_store(deployment.folder))
            self._coordinator = start("the coordinator", "coordinator", str(deployment.folder))
            self._catch_up()
            settings = msgspec.json.encode(deployment.agent_settings).decode()
            self._sites = [
                start(name, "site", str(folder), settings)
                for name, folder in deployment.site_folders.items()
            ]
            self._meters = [
                BudgetMeter(site.name, deployment.settings.site) for site in self._sites
            ]
            self.settle()
            self._resources = resources.pop_all()

    def advance(self, time_s: float) -> None:
        self._time_s = time_s
        self._rest()
        self._coordinator.child.send(Advance(time_s, 0))
        self._catch_up()
        if not self._settled():
            self.settle()

    def settle(self) -> float:
        deadline = time.monotonic() + _PATIENCE_S
        self._rest()
        while not self._settled():  # a report may just have changed the release
            if time.monotonic() > deadline:
                raise unconverged(self.views(), "a wait")
            self._rest()
        return self._time_s

    def predict(self, site: int, inputs: Array, labels: Sequence[str | None] | None) -> Answered:
        request = Predict(to_bytes(inputs), None if labels is None else list(labels))
        answered: Answered = self._sites[site].ask(request).answered
        return answered

    def label(self, site: int, labels: list[tuple[str, str]]) -> None:
        self._sites[site].ask(Label(labels))

    def command(self, command: Command) -> None:
        number = self._store.commands.submit(command)
        self._wait(lambda: self._store.commands.outcome(number) is not None)
        if (outcome := self._store.commands.outcome(number)) and outcome.failure:
            raise SiftlineError(outcome.failure)
        if isinstance(command, Retrain):
            self.settle()

    def views(self) -> list[SiteView]:
        return [rested.view for rested in self._rested]

    def close(self) -> None:
        self._resources.close()

    def _settled(self) -> bool:
        release = self._store.history.rollout().current
        return all(view.settled(release) for view in self.views())

    def _rest(self) -> None:
        release = self._store.history.rollout().current
        for site in self._sites:
            site.child.send(Advance(self._time_s, release))
        earlier, self._rested = self._rested, [site.reply() for site in self._sites]
        for i, (meter, rested) in enumerate(zip(self._meters, self._rested, strict=True)):
            sent_bytes = rested.view.counters.uplink_bytes - meter.total_bytes
            meter.add(sent_bytes, earlier[i].clock_s if earlier else 0, rested.clock_s)

    def _catch_up(self) -> None:
        """Wait until the coordinator has taken a turn, and has finished any job that it began."""
        self.command(LabelSamples([]))
        self._wait(lambda: not self._working())

    def _working(self) -> bool:
        training, study = self._store.history.training(), self._store.studies.latest()
        return training is not None or (study is not None and study.stage is not Stage.ENDED)

    def _wait(self, done: Callable[[], bool]) -> None:
        while not done():
            if self._coordinator.child.exit_code is not None:
                self._coordinator.reply()  # raises, with the cause
            time.sleep(_POLL_S)
