"""A project's status, read from its folder whether or not the coordinator runs."""

import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from siftline_central.store import database
from siftline_central.store.database import Store
from siftline_central.store.history import Release
from siftline_central.store.sites import Site
from siftline_common.database import is_owned
from siftline_common.units import format_duration, format_size


def read_status(folder: Path) -> dict[str, Any]:
    store = Store(folder / database.FILE)
    try:
        store.transaction.execute("BEGIN")  # one snapshot, while the coordinator writes on
        release, job = store.history.latest(), store.history.last_job()
        samples, labelled, audits = store.samples.counts()
        running = is_owned(folder)
        return {
            "running": running,
            "training": store.history.training() if running else None,
            "release": release.number,
            "release_bytes": release.size_bytes,
            "fidelity": release.fidelity,
            "classes": release.classes,
            "summary": describe_release(release),
            "audit_accuracy": release.audit_accuracy,
            "samples": samples,
            "labelled_samples": labelled,
            "audit_samples": audits,
            "new_labels": store.samples.labels_taken() - job.labels_taken,
            "release_waits": job.waits or None,
            "training_failure": job.failure or None,
            "sites": {site.name: _site_status(site) for site in store.sites.all()},
        }
    finally:
        store.close()


def describe_release(release: Release) -> str:
    text = (
        f"Release {release.number}: trained on {release.training_samples:,} samples in "
        f"{format_duration(release.train_seconds)}, {len(release.classes)} classes, "
        f"{format_size(release.size_bytes)} a site"
    )
    if release.audit_accuracy is not None:
        text += f", {release.audit_accuracy:.1%} on {release.audit_samples:,} audit samples"
    return text


def print_status(status: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    doing = f", training release {status['training']}" if status["training"] else ""
    lines = [
        f"Coordinator: {'running' if status['running'] else 'not running'}{doing}",
        status["summary"],
        f"Store: {status['samples']:,} samples, {status['labelled_samples']:,} labelled, "
        f"{status['audit_samples']:,} audit; {status['new_labels']:,} labels are new",
        f"Fidelity at sites that are short of bytes: {status['fidelity']}",
    ]
    if status["release_waits"]:
        lines.append(f"The next release waits: {status['release_waits']}")
    if status["training_failure"]:
        lines.append(f"The last retrain failed: {status['training_failure']}")
    console.print("\n".join(lines), soft_wrap=True)
    if not status["sites"]:
        console.print("No sites yet; add one with `siftline-central invite`.")
        return
    table = Table("Site", box=None, pad_edge=False)
    for heading in ("Release", "Heard", "Seen", "Stored", "Accuracy", "Up", "Down"):
        table.add_column(heading, justify="right", no_wrap=True)
    for name, site in status["sites"].items():
        table.add_row(
            name,
            str(site["release"] or "none"),
            _ago(site["heard_at"]),
            f"{site['seen']:,}",
            f"{site['samples']:,}",
            "" if site["accuracy"] is None else f"{site['accuracy']:.1%}",
            format_size(site["uplink_bytes"]),
            format_size(site["downlink_bytes"]),
        )
    console.print("", table)
    for name, site in status["sites"].items():
        for problem in site["problems"]:
            console.print(f"{name}: {problem}", soft_wrap=True)


def _site_status(site: Site) -> dict[str, Any]:
    tally = site.latest if site.latest and site.latest.release == site.release else None
    labelled = sum(tally.labelled) + tally.unknown if tally else 0
    problems = [
        "".join(filter(str.isprintable, site.problem)),
        site.cloned and "two agents run as this site; give each an invite of its own",
        site.refused and f"{site.refused:,} parcels were refused",
        site.bad_messages and f"{site.bad_messages:,} messages on its topic were unreadable",
    ]
    heard = None if site.heard_at is None else datetime.fromtimestamp(site.heard_at, UTC)
    return {
        "release": site.release,
        "heard_at": heard and heard.isoformat(timespec="seconds"),
        "seen": site.least_seen,
        "samples": site.samples,
        "accuracy": sum(tally.correct) / labelled if tally and labelled else None,
        "accuracy_labels": labelled,
        "uplink_bytes": site.uplink_bytes,
        "downlink_bytes": site.downlink_bytes,
        "problems": [problem for problem in problems if problem],
    }


def _ago(moment: str | None) -> str:
    if moment is None:
        return "never"
    seconds = round(max(0, time.time() - datetime.fromisoformat(moment).timestamp()))
    return f"{format_duration(seconds)} ago"
