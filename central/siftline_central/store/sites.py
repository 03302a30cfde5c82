"""What the coordinator knows of each site: its record, its reports, and its unfinished parcels."""

import sqlite3
from collections.abc import Iterable, Iterator

import msgspec
from msgspec.structs import replace

from siftline_common.protocol.messages import Backlog, Piece
from siftline_common.protocol.reports import Report, Tally
from siftline_common.site_settings import SiteSettings

KEPT_REPORTS = 3000  # for each site: a month, at one every 15 minutes
_KEPT_PARCELS = 8  # for each site; more than it has in flight


class Span(msgspec.Struct, frozen=True):
    """The samples of one site whose positions are above `after`, and at most `until`."""

    site: int
    after: int
    until: int


class Site(msgspec.Struct):
    number: int
    name: str
    address: str
    key: bytes
    revoked: bool = False
    login: str = ""
    client_id: str = ""
    own_budget: str = ""
    own_selector: str = ""
    desired_number: int = 0
    desired_content: bytes = b""  # a hash of what that number stands for
    confirmed: bool = False  # the site has said that it holds that desired state
    release: int | None = None
    highest_release: int = 0
    shadow: int = 0
    refused_release: int = 0
    problem: str = ""
    start: int = -1
    serial: int = 0
    earlier_start: int = -1
    alternations: int = 0  # how often check-ins went back to the earlier start
    heard_at: float | None = None
    samples: int = 0
    seen: int = 0
    latest: Tally | None = None  # all that was reported on the newest release
    labelled: float = 0  # of late, under any release
    wrong: float = 0
    lopsided: bool = False  # its labels favour some answers, and so say little of the others
    apart_for: int = 0  # periods in a row with far more mistakes than other sites report
    apart_after: int = 0  # the store's last position before those
    suspect_span: Span | None = None  # what it sent when it was last suspect
    alarm: str = ""
    alarm_at: float | None = None
    drifting: bool = False
    budget: str = ""  # its part of the fleet's, if there is one
    private: bool = False
    answered_call: int = 0
    late: bool = False  # with its last answer, so that retrains do not wait for it
    excuse: str = ""  # why that answer had no update
    updates: int = 0
    refused: int = 0
    bad_messages: int = 0
    uplink_bytes: int = 0
    downlink_bytes: int = 0
    hourly_bytes: dict[int, int] = {}  # of uplink, by the hour since 1970, for the last day
    over_budget: int = 0  # messages that were ignored
    backlog: Backlog = Backlog()

    def settings(self, project: SiteSettings) -> SiteSettings:
        budget, selector = self.budget or self.own_budget, self.own_selector
        if not (budget or selector):
            return project
        return replace(
            project, budget=budget or project.budget, selector=selector or project.selector
        )

    def revoke(self) -> None:
        """What it has sent stays. Nothing waits for it any more."""
        self.revoked, self.heard_at, self.drifting = True, None, False

    def count_uplink(self, size_bytes: int, wall: float) -> None:
        self.uplink_bytes += size_bytes
        if (hour := int(wall // 3600)) not in self.hourly_bytes:
            self.hourly_bytes = self._last_day(wall) | {hour: 0}
        self.hourly_bytes[hour] += size_bytes

    def day_bytes(self, wall: float) -> int:
        return sum(self._last_day(wall).values())

    def _last_day(self, wall: float) -> dict[int, int]:
        return {hour: n for hour, n in self.hourly_bytes.items() if 0 <= wall // 3600 - hour < 24}

    @property
    def least_seen(self) -> int:
        """Reports lag, but a site has seen at least what it has sent."""
        return max(self.seen, self.samples)

    @property
    def suspect(self) -> bool:
        return self.apart_for >= 3

    @property
    def credible(self) -> bool:
        """Whether its labels may decide between releases."""
        return not (self.suspect or self.lopsided)

    @property
    def cloned(self) -> bool:
        """A late packet from before a restart alternates twice. Two live agents go on."""
        return self.alternations > 4


def keys_by_address(sites: Iterable[Site]) -> dict[str, bytes]:
    """Of those that are not revoked."""
    return {site.address: site.key for site in sites if not site.revoked}


class SiteStore:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def all(self) -> list[Site]:
        rows = self._database.execute("SELECT record FROM sites ORDER BY number")
        return [msgspec.msgpack.decode(record, type=Site) for (record,) in rows]

    def save(self, site: Site) -> None:
        record = msgspec.msgpack.encode(site)
        self._database.execute("REPLACE INTO sites VALUES (?, ?)", [site.number, record])

    def add_report(self, site: int, report: Report, wall: float) -> bool:
        """False if it is a repeat."""
        added = self._database.execute(
            "INSERT OR IGNORE INTO reports VALUES (NULL, ?, ?, ?, ?)",
            [site, report.id, wall, msgspec.msgpack.encode(report)],
        ).rowcount
        self._database.execute(
            "DELETE FROM reports WHERE position IN (SELECT position FROM reports WHERE site = ? "
            "ORDER BY position DESC LIMIT -1 OFFSET ?)",
            [site, KEPT_REPORTS],
        )
        return bool(added)

    def latest_report(self, site: int) -> Report | None:
        query = "SELECT report FROM reports WHERE site = ? ORDER BY position DESC LIMIT 1"
        row = self._database.execute(query, [site]).fetchone()
        return msgspec.msgpack.decode(row[0], type=Report) if row else None

    def reports_after(self, position: int) -> Iterator[tuple[int, int, float, Report]]:
        """Each one's position, site, time of arrival and content, in order."""
        query = "SELECT position, site, received_at, report FROM reports WHERE position > ?"
        for place, site, at, content in self._database.execute(f"{query} ORDER BY 1", [position]):
            yield place, site, at, msgspec.msgpack.decode(content, type=Report)

    def held_bytes(self, site: int, parcel: bytes) -> int:
        query = "SELECT max(reach) FROM pieces WHERE site = ? AND parcel = ?"
        return int(self._database.execute(query, [site, parcel]).fetchone()[0] or 0)

    def add_piece(self, site: int, piece: Piece) -> None:
        self._database.execute(
            "INSERT INTO pieces VALUES (NULL, ?, ?, ?, ?)",
            [site, piece.parcel, piece.offset + len(piece.data), piece.data],
        )
        self._database.execute(
            "DELETE FROM pieces WHERE site = :site AND parcel IN (SELECT parcel FROM pieces "
            "WHERE site = :site GROUP BY parcel ORDER BY max(position) DESC LIMIT -1 OFFSET :kept)",
            {"site": site, "kept": _KEPT_PARCELS},
        )

    def join_pieces(self, site: int, parcel: bytes) -> bytes:
        """The whole parcel. Its rows stay, emptied, so that a repeat learns that all is held."""
        where, names = "WHERE site = ? AND parcel = ?", [site, parcel]
        rows = self._database.execute(f"SELECT data FROM pieces {where} ORDER BY reach", names)
        content = b"".join(data or b"" for (data,) in rows)
        self._database.execute(f"UPDATE pieces SET data = NULL {where}", names)
        return content

    def forget_pieces(self, site: int, parcel: bytes) -> None:
        self._database.execute("DELETE FROM pieces WHERE site = ? AND parcel = ?", [site, parcel])
