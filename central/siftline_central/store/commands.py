"""Operators' commands, and the durable queue in which they wait for the folder's owner."""

import sqlite3
from collections.abc import Iterable

import msgspec

from siftline_central.store.edits import Editing

_KEPT_COMMANDS = 1000


class AddSite(msgspec.Struct, frozen=True, tag=True):
    """A site that has this name already keeps its address, and its key unless it is revoked.

    `login` and `client_id` are those that it has at somebody else's broker.
    """

    name: str
    address: str
    key: bytes
    login: str = ""
    client_id: str = ""


class Revoke(msgspec.Struct, frozen=True, tag=True):
    name: str


class SetSite(msgspec.Struct, frozen=True, tag=True):
    """A site's own settings. None leaves one as it is, and "" returns to the project's."""

    name: str
    budget: str | None = None
    selector: str | None = None


class Retrain(msgspec.Struct, frozen=True, tag=True):
    canary: bool = False


class Tune(msgspec.Struct, frozen=True, tag=True):
    changes: dict[str, str] = {}  # to the `[tuning]` settings, for this study
    canary: bool = False


class Deploy(msgspec.Struct, frozen=True, tag=True):
    """Retrain by one of the best candidates of the latest study."""

    rank: int = 1
    canary: bool = False


class Rollback(msgspec.Struct, frozen=True, tag=True):
    """Withdraw the serving release, for this one or else the one before."""

    to: int | None = None


class Pin(msgspec.Struct, frozen=True, tag=True):
    """Serve this release, or else the present one, until `Unpin`."""

    release: int | None = None


class Unpin(msgspec.Struct, frozen=True, tag=True):
    pass


class LabelSamples(msgspec.Struct, frozen=True, tag=True):
    labels: list[tuple[int, str]]  # by position in the store


class Delete(msgspec.Struct, frozen=True, tag=True):
    """For good: the samples at these positions, and all that this site has sent so far."""

    positions: list[int] = []
    site: str = ""
    thorough: bool = False  # rewrite the store afterwards, however large it is


class Import(msgspec.Struct, frozen=True, tag=True):
    """One page. Each entry ends in its label, and whether a model gave that."""

    labels: list[tuple[int, str | None, bool]] = []  # by position
    samples: list[tuple[bytes, str | None, bool]] = []
    first_id: int = 0
    categories: dict[int, str] = {}


Command = (
    AddSite
    | Revoke
    | SetSite
    | Retrain
    | Tune
    | Deploy
    | Rollback
    | Pin
    | Unpin
    | LabelSamples
    | Editing
    | Delete
    | Import
)


class Outcome(msgspec.Struct, frozen=True):
    """A `mistake` is the operator's, and a `rejection` the gate's."""

    failure: str = ""
    release: int | None = None
    mistake: str = ""
    rejection: str = ""
    count: int = 0  # of the samples that were deleted


class CommandQueue:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self._decoder: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)

    def submit(self, command: Command) -> int:
        with self._database:
            query = "INSERT INTO commands (command) VALUES (?) RETURNING number"
            return int(
                self._database.execute(query, [msgspec.msgpack.encode(command)]).fetchall()[0][0]
            )

    def submit_all(self, commands: Iterable[Command]) -> None:
        with self._database:
            rows = ([msgspec.msgpack.encode(command)] for command in commands)
            self._database.executemany("INSERT INTO commands (command) VALUES (?)", rows)

    def open_after(self, number: int) -> list[tuple[int, Command]]:
        query = "SELECT number, command FROM commands WHERE outcome IS NULL AND number > ?"
        rows = self._database.execute(f"{query} ORDER BY number", [number])
        return [(number, self._decoder.decode(command)) for number, command in rows]

    def finish(self, number: int, outcome: Outcome) -> None:
        self._database.execute(
            "UPDATE commands SET command = x'', outcome = ? WHERE number = ? AND outcome IS NULL",
            [msgspec.msgpack.encode(outcome), number],
        )
        self._database.execute(
            "DELETE FROM commands WHERE number <= ? AND outcome IS NOT NULL",
            [number - _KEPT_COMMANDS],
        )

    def outcome(self, number: int) -> Outcome | None:
        query = "SELECT outcome FROM commands WHERE number = ?"
        row = self._database.execute(query, [number]).fetchone()
        return msgspec.msgpack.decode(row[0], type=Outcome) if row and row[0] else None
