"""What was measured in each period, what was decided and why, and what the deciders remember."""

import enum
import logging
import sqlite3

import msgspec

log = logging.getLogger(__name__)
KEPT_PERIODS = 3000
KEPT_DECISIONS = 3000  # of each kind, so that keeps and alarms push out nothing rarer


class Kind(enum.StrEnum):
    DRIFT = "drift"
    KEEP = "keep"
    RETRAIN = "retrain"
    TUNE = "tune"
    FAIL = "fail"
    REJECT = "reject"
    WAIT = "wait"
    CANARY = "canary"
    ISSUE = "issue"
    RECALL = "recall"
    ROLLBACK = "rollback"
    PIN = "pin"
    UNPIN = "unpin"


class Entry(msgspec.Struct, frozen=True):
    """`release` is the one concerned. For a recall or rollback, that is the one to serve."""

    at: float
    kind: Kind
    release: int
    reason: str
    period: int = 0  # that ended with this choice of the policy


class Period(msgspec.Struct, frozen=True, kw_only=True):
    """One round of reports. `loss` is one less the metric; all costs are in mistakes."""

    number: int
    at: float
    duration_s: float
    release: int
    seen: int
    labelled: int
    loss: float
    fresh_loss: float
    staleness: float
    rivals: dict[int, float]  # what earlier releases would have cost instead
    wear: float  # what each period of age adds to staleness, by the gains of past retrains
    returning: bool  # an earlier release has just gained much ground
    retrain_cost: float
    uplink_bytes: int = 0  # of the fleet, since the project began
    downlink_bytes: int = 0


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def note(self, entry: Entry) -> None:
        level = logging.DEBUG if entry.kind is Kind.KEEP else logging.INFO
        log.log(level, "%s, release %d: %s", entry.kind, entry.release, entry.reason)
        names = {"kind": entry.kind, "record": msgspec.msgpack.encode(entry), "n": KEPT_DECISIONS}
        self._database.execute("INSERT INTO decisions VALUES (NULL, :kind, :record)", names)
        self._database.execute(
            "DELETE FROM decisions WHERE number IN (SELECT number FROM decisions "
            "WHERE kind = :kind ORDER BY number DESC LIMIT -1 OFFSET :n)",
            names,
        )

    def entries(self, *, after: int = 0, last: int = -1, keeps: bool = True) -> dict[int, Entry]:
        """By number, in order."""
        rows = self._database.execute(
            "SELECT number, record FROM decisions WHERE number > ? AND (? OR kind != ?) "
            "ORDER BY number DESC LIMIT ?",
            [after, keeps, Kind.KEEP, last],
        ).fetchall()
        return {n: msgspec.msgpack.decode(record, type=Entry) for n, record in reversed(rows)}

    def add_period(self, period: Period) -> None:
        record = msgspec.msgpack.encode(period)
        self._database.execute("INSERT INTO periods VALUES (?, ?)", [period.number, record])
        self._database.execute(
            "DELETE FROM periods WHERE number <= ?", [period.number - KEPT_PERIODS]
        )

    def periods(self, last: int = -1) -> list[Period]:
        query = "SELECT record FROM periods ORDER BY number DESC LIMIT ?"
        rows = self._database.execute(query, [last]).fetchall()
        return [msgspec.msgpack.decode(record, type=Period) for (record,) in reversed(rows)]

    def remember(self, name: str, content: bytes) -> None:
        self._database.execute("REPLACE INTO memories VALUES (?, ?)", [name, content])

    def memory(self, name: str) -> bytes:
        """Empty if there is none."""
        query = "SELECT content FROM memories WHERE name = ?"
        row = self._database.execute(query, [name]).fetchone()
        return bytes(row[0]) if row else b""
