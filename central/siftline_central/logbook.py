"""Releases and decisions, as JSON and in words."""

import itertools
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from siftline_central.decisions.gate import compare, held_out
from siftline_central.store.journal import Entry, Kind
from siftline_central.store.records import Release, Rollout
from siftline_central.store.snapshots import snapshot
from siftline_common.protocol.reports import Duel
from siftline_common.units import format_size

Json = dict[str, Any]


def moment(wall: float | None) -> str | None:
    return None if wall is None else datetime.fromtimestamp(wall, UTC).isoformat(timespec="seconds")


def printable(text: str) -> str:
    """Sites and labels have a say in reasons, and must have none over a terminal."""
    return "".join(filter(str.isprintable, text))


def entry_status(entry: Entry) -> Json:
    return {
        "at": moment(entry.at),
        "kind": entry.kind,
        "release": entry.release,
        "reason": printable(entry.reason),
    }


def describe_entries(entries: list[Json]) -> list[str]:
    """A line each, but one for a run of keeps."""
    lines = []
    for kind, group in itertools.groupby(entries, key=lambda entry: entry["kind"]):
        run = list(group)
        for entry in run[-1:] if kind == Kind.KEEP else run:
            again = f" ({len(run)} times in a row)" if kind == Kind.KEEP and run[1:] else ""
            what = kind if kind in (Kind.DRIFT, Kind.TUNE) else f"{kind} {entry['release']}{again}:"
            lines.append(f"{_local(entry['at'])}  {what} {entry['reason']}")
    return lines


def read_releases(folder: Path) -> list[Json]:
    with snapshot(folder) as store:
        rollout = store.history.rollout()
        names = {site.number: site.name for site in store.sites.all()}
        return [
            release_status(release, rollout) | {"evidence": evidence_status(release, names)}
            for release in map(store.history.release, store.history.numbers())
        ]


def release_status(release: Release, rollout: Rollout) -> Json:
    return {
        "release": release.number,
        "serving": release.number == rollout.current,
        "pinned": release.number == rollout.current and rollout.pinned,
        "recallable": release.number in rollout.rivals,
        "standing": release.standing,
        "reason": printable(release.reason),
        "trained_at": moment(release.trained_at),
        "training_samples": release.training_samples,
        "outdated_samples": release.outdated_samples,
        "train_seconds": release.train_seconds,
        "tuned": release.tuned and release.tuned.choice.describe(),
        "size_bytes": release.size_bytes,
        "classes": release.classes,
        "metric": release.metric.title,
        "score": release.score,
        "scored_on": release.scored_on,
    }


def describe_releases(releases: list[Json]) -> str:
    lines = []
    for each in releases:
        standing = (
            "pinned" if each["pinned"] else "serving" if each["serving"] else each["standing"]
        )
        score = "" if each["score"] is None else f", {each['metric']} {each['score']:.1%}"
        lines += [
            f"{each['release']:>4}  {standing:<10}{_local(each['trained_at'])}, "
            f"{each['training_samples']:,} samples, {format_size(each['size_bytes'])}{score}",
            f"{'':16}{each['reason']}",
        ]
    return "\n".join(lines)


def judged(release: Release, duel: Duel) -> Json | None:
    """`release` is the rival in `duel`."""
    if (found := compare(release, duel)) is None:
        return None
    return {
        "samples": round(found.labelled),
        "score": found.rival,
        "serving_score": found.serving,
        "standard_error": found.error,
    }


def evidence_status(release: Release, names: dict[int, str]) -> Json | None:
    if not release.base:
        return None
    table = held_out(release).table(len(release.classes)).tolist()
    outcomes = "both_wrong", "only_this_right", "only_serving_right", "both_right"
    return {
        "against": release.base,
        "overall": judged(release, held_out(release)),
        "canary": judged(release, release.evidence.canary),
        "sites": {
            names.get(n, str(n)): judged(release, duel)
            for n, duel in release.evidence.by_site.items()
        },
        "classes": {
            name: dict(zip(outcomes, row, strict=True))
            for name, row in zip(release.classes, table, strict=True)
        },
    }


def _local(when: str) -> str:
    return f"{datetime.fromisoformat(when).astimezone():%Y-%m-%d %H:%M}"
