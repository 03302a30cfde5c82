"""What every route uses: a view of the store, the command queue, and the bases of its messages.

Routes are plain functions, which FastAPI runs on threads. They never write to the store: a change
is a command, which the coordinator carries out. An `InputError` becomes a 400 with its message.
"""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Annotated, Literal

from fastapi import Depends, HTTPException, Request
from pydantic import BaseModel, ConfigDict

from siftline_central.config import ProjectSettings
from siftline_central.store import database
from siftline_central.store.commands import Command, Outcome
from siftline_central.store.database import Store
from siftline_central.store.snapshots import snapshot
from siftline_central.web.keeper import Pulse

API = "/api/v1"
MOST_OPEN_COMMANDS = 200


class Answer(BaseModel):
    """The docstring under a field describes it in the OpenAPI schema."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class Question(Answer):
    """A request's body. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", strict=True, str_max_length=1000)


class Ticket(Answer):
    """A command in the coordinator's queue. Poll it until it is no longer open."""

    command: int
    """Its number, for `GET /api/v1/commands/{number}`."""
    state: Literal["open", "done", "refused", "rejected", "failed"] = "open"
    """`refused` is for a mistake in the command, and `rejected` for the gate's verdict."""
    message: str = ""
    """Why it was not done."""
    release: int | None = None
    """The release that it made, or that serves after it."""

    @classmethod
    def ended(cls, number: int, outcome: Outcome) -> "Ticket":
        ticket = cls(command=number, state="done", release=outcome.release)
        if outcome.mistake:
            ticket.state, ticket.message = "refused", outcome.mistake
        elif outcome.rejection:
            ticket.state, ticket.message = "rejected", outcome.rejection
        elif outcome.failure:
            ticket.state, ticket.message = "failed", outcome.failure
        return ticket


async def _folder(request: Request) -> Path:
    folder: Path = request.app.state.folder
    return folder


Folder = Annotated[Path, Depends(_folder)]


async def _settings(request: Request) -> ProjectSettings:
    settings: ProjectSettings = request.app.state.settings
    return settings


# Those with which the coordinator started, whatever has since been written to the file.
Settings = Annotated[ProjectSettings, Depends(_settings)]


async def _pulse(request: Request) -> Pulse:
    pulse: Pulse = request.app.state.pulse
    return pulse


LastPulse = Annotated[Pulse, Depends(_pulse)]


def _snapshot(folder: Folder) -> Iterator[Store]:
    with snapshot(folder) as store:
        yield store


# The store as it was at one moment, on a connection that lasts until the answer has been sent.
Snapshot = Annotated[Store, Depends(_snapshot)]


def submit(folder: Path, command: Command) -> Ticket:
    """Queue `command`, and return at once. Give its route `status_code=202`."""
    with closing(Store(folder / database.FILE)) as store:
        if len(store.commands.open_after(0)) >= MOST_OPEN_COMMANDS:
            raise HTTPException(429, f"{MOST_OPEN_COMMANDS} commands wait already; try again later")
        return Ticket(command=store.commands.submit(command))


def cancel(folder: Path, number: int) -> Ticket:
    """End a command in the queue, as Ctrl-C does. The coordinator then stops its study."""
    with closing(Store(folder / database.FILE)) as store, store.transaction:
        store.commands.finish(number, Outcome("cancelled"))
        return Ticket.ended(number, store.commands.outcome(number) or Outcome())
