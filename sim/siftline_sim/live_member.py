"""One process of a live fleet: the real agent or coordinator, on a clock that can be moved on."""

import logging
import sys
import threading
import time
from pathlib import Path

import msgspec

from siftline_central.project import read_settings
from siftline_central.service import serve
from siftline_common.children import Parent
from siftline_common.database import own_folder
from siftline_common.errors import SiftlineError
from siftline_common.schema import from_bytes
from siftline_edge.agent import Agent
from siftline_edge.allowance import LIMIT_REACHED
from siftline_edge.state import Counters
from siftline_sim.fleet import Answered, SiteView

_PATIENCE_S = 60.0
_CONNECT_S = 15.0
_POLL_S = 0.005
_QUIET_S = 0.2


class Advance(msgspec.Struct, tag=True):
    """Move the clock on. A site answers once it serves `release` and is at rest."""

    time_s: float
    release: int


class Predict(msgspec.Struct, tag=True):
    inputs: bytes
    labels: list[str | None] | None


class Label(msgspec.Struct, tag=True):
    labels: list[tuple[str, str]]


class Rested(msgspec.Struct, tag=True):
    view: SiteView
    clock_s: float


class Done(msgspec.Struct, tag=True):
    answered: Answered | None = None


class Failed(msgspec.Struct, tag=True):
    reason: str


Request = Advance | Predict | Label
Reply = Rested | Done | Failed


class ShiftedClock:
    """Real time from zero, which jumps ahead when it is behind the stream."""

    def __init__(self) -> None:
        self._offset_s = -time.monotonic()

    def __call__(self) -> float:
        return time.monotonic() + self._offset_s

    def reach(self, time_s: float) -> None:
        self._offset_s += max(0.0, time_s - self())


def run_site(parent: Parent[Request], folder: Path, settings: str) -> None:
    clock = ShiftedClock()
    with Agent.open(folder, settings=msgspec.json.decode(settings), clock=clock) as agent:
        for request in parent.requests():
            match request:
                case Advance(time_s, release):
                    _rest(agent, clock, release)
                    clock.reach(time_s)
                    _rest(agent, clock, release)
                    status = agent.status()
                    view = SiteView(
                        agent.release, msgspec.convert(status, Counters), status["problems"]
                    )
                    parent.reply(Rested(view, clock()))
                case Predict(inputs, labels):
                    answers = agent.predict_batch(from_bytes(agent.schema.layout, inputs), labels)
                    agent.flush()
                    parent.reply(Done(Answered.of(answers)))
                case Label(labels):
                    agent.label_batch(labels)
                    parent.reply(Done())


def _rest(agent: Agent, clock: ShiftedClock, release: int) -> None:
    began = time.monotonic()
    told_at = began
    while agent.release != release:
        time.sleep(4 * _POLL_S)
        status, now = agent.status(), time.monotonic()
        if LIMIT_REACHED in status["problems"]:
            return
        if now - began > (_PATIENCE_S if status["connected"] else _CONNECT_S):
            raise SiftlineError("; ".join(status["problems"]) or "no release came")
        if status["connected"] and not agent.busy and now - told_at > _QUIET_S:
            if agent.release and agent.release == status["desired_release"]:
                break  # the coordinator has chosen another since, or has yet to be heard
            clock.reach(clock() + 600)  # it waits for its budget
            told_at = now
    while agent.busy:
        if time.monotonic() - began > _PATIENCE_S:
            raise SiftlineError("the coordinator does not answer")
        time.sleep(_POLL_S)


def run_coordinator(parent: Parent[Request], folder: Path) -> None:
    clock = ShiftedClock()

    def follow() -> None:
        for request in parent.requests():
            assert isinstance(request, Advance)
            clock.reach(request.time_s)

    threading.Thread(target=follow, daemon=True).start()
    with own_folder(folder):
        serve(folder, read_settings(folder), done=lambda: False, wall=clock)


def main(role: str, folder: str, settings: str = "") -> None:
    parent: Parent[Request] = Parent(Request)
    logging.disable(logging.CRITICAL)  # problems reach the run through status
    try:
        if role == "site":
            run_site(parent, Path(folder), settings)
        else:
            run_coordinator(parent, Path(folder))
    except SiftlineError as error:
        parent.reply(Failed(str(error)))


if __name__ == "__main__":
    main(*sys.argv[1:])
