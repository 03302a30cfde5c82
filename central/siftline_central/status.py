"""A project's status, read from its folder whether or not the coordinator runs."""

import time
from datetime import datetime
from pathlib import Path

import msgspec
from rich.console import Console
from rich.table import Table

from siftline_central.federation.settings import NO_FLOWER, has_flower
from siftline_central.fleet import SITE_SETTINGS
from siftline_central.labelling.standing import describe_labelling, labelling_status
from siftline_central.logbook import Json, describe_entries, entry_status, moment, printable
from siftline_central.removal import retention_status
from siftline_central.store.records import Release, Standing
from siftline_central.store.sites import Site
from siftline_central.store.snapshots import snapshot
from siftline_common.database import is_owned
from siftline_common.site_settings import UNLIMITED, SiteSettings
from siftline_common.units import format_duration, format_size

_DECISIONS, _PRINTED_DECISIONS = 20, 8


def read_status(folder: Path) -> Json:
    with snapshot(folder) as store:
        saved = store.journal.memory(SITE_SETTINGS)
        settings = msgspec.msgpack.decode(saved, type=SiteSettings) if saved else SiteSettings()
        rollout, job = store.history.rollout(), store.history.last_job()
        release = store.history.release(rollout.current)
        candidate = store.history.release(rollout.candidate) if rollout.candidate else None
        journal, study = store.journal, store.studies.latest()
        entries = journal.entries(last=_DECISIONS, keeps=False) | journal.entries(last=_DECISIONS)
        samples, labelled, audits = store.samples.counts()
        running = is_owned(folder)
        return {
            "running": running,
            "training": store.history.training() if running else None,
            "release": release.number,
            "blank": release.blank,
            "release_bytes": release.size_bytes,
            "fidelity": release.fidelity,
            "classes": release.classes,
            "private_classes": _private_classes(release),
            "summary": describe_release(release),
            "metric": release.metric.title,
            "score": release.score,
            "pinned": rollout.pinned,
            "tuned": release.tuned and release.tuned.choice.describe(),
            "study": study
            and {"study": study.number, "stage": study.stage, "outcome": study.outcome},
            "candidate": candidate
            and {
                "release": candidate.number,
                "standing": candidate.standing,
                "reason": candidate.reason,
            },
            "samples": samples,
            "labelled_samples": labelled,
            "audit_samples": audits,
            "new_labels": store.samples.labels_taken() - job.labels_taken,
            "retention": retention_status(store),
            "labelling": labelling_status(store),
            "training_failure": job.failure or None,
            "sites": {
                site.name: _site_status(site, release, settings) for site in store.sites.all()
            },
            "decisions": [entry_status(entries[number]) for number in sorted(entries)],
        }


def describe_release(release: Release) -> str:
    if release.blank:
        return (
            f"Release {release.number}: it knows nothing yet, and gives each of "
            f"{len(release.classes)} classes the same chance. Training begins with the first labels"
        )
    text = (
        f"Release {release.number}: trained on {release.training_samples:,} samples in "
        f"{format_duration(release.train_seconds)}, {len(release.classes)} classes, "
        f"{format_size(release.size_bytes)} a site"
    )
    if release.score is not None:
        text += f", {release.metric.title} {release.score:.1%}"
        text += f" on {release.scored_on:,} held-out samples"
    if release.outdated_samples:
        text += f"; {release.outdated_samples:,} from before a change of concept were left out"
    if release.merged and (count := len(release.merged.sites)):
        text += f"; with updates from {count} private site{'s' * (count > 1)}"
    if private := _private_classes(release):
        text += f"; {len(private)} of its classes are measured only at private sites"
    return text


def _private_classes(release: Release) -> list[str]:
    return [release.classes[k] for k in (release.merged.private_classes if release.merged else ())]


def print_status(status: Json) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    doing = f", training release {status['training']}" if status["training"] else ""
    lines = [
        f"Coordinator: {'running' if status['running'] else 'not running'}{doing}",
        status["summary"],
        f"Store: {status['samples']:,} samples, {status['labelled_samples']:,} labelled, "
        f"{status['audit_samples']:,} audit; {status['new_labels']:,} labels are new",
        *describe_labelling(status["labelling"]),
        f"Fidelity at sites that are short of bytes: {status['fidelity']}",
    ]
    if status["retention"]["summary"]:
        lines.append(f"Retention: {status['retention']['summary']}")
    if status["tuned"]:
        lines.append(f"The tuner's recipe: {status['tuned']}")
    if study := status["study"]:
        lines.append(f"Study {study['study']}: {study['outcome'] or study['stage']}")
    if status["pinned"]:
        lines.append(f"Release {status['release']} is pinned")
    if candidate := status["candidate"]:
        stage = "waits" if candidate["standing"] == Standing.WAITING else "is with the canary"
        lines.append(f"Release {candidate['release']} {stage}: {candidate['reason']}")
    if status["training_failure"]:
        lines.append(f"The last retrain failed: {status['training_failure']}")
    console.print("\n".join(lines), soft_wrap=True)
    if not status["sites"]:
        console.print("No sites yet; add one with `siftline-central invite`.")
    else:
        _print_sites(console, status)
    if decisions := describe_entries(status["decisions"])[-_PRINTED_DECISIONS:]:
        console.print("\n".join(["", "Latest decisions:", *decisions]), soft_wrap=True)


def _print_sites(console: Console, status: Json) -> None:
    table = Table("Site", box=None, pad_edge=False)
    metric = status["metric"].split()[0]
    for heading in ("Release", "Heard", "Seen", "Stored", metric.capitalize(), "Up", "Down"):
        table.add_column(heading, justify="right", no_wrap=True)
    for name, site in status["sites"].items():
        table.add_row(
            name,
            str(site["release"] or "none"),
            "revoked" if site["revoked"] else _ago(site["heard_at"]),
            f"{site['seen']:,}",
            "private" if site["private"] else f"{site['samples']:,}",
            "" if site["score"] is None else f"{site['score']:.1%}",
            format_size(site["uplink_bytes"]),
            format_size(site["downlink_bytes"]),
        )
    console.print("", table)
    for name, site in status["sites"].items():
        drift = [f"drift {_ago(site['alarm_at'])}: {site['alarm']}"] if site["drifting"] else []
        updates = [f"updates so far: {site['updates']:,}"] if site["private"] else []
        for problem in [*updates, *drift, *site["problems"]]:
            console.print(f"{name}: {problem}", soft_wrap=True)


def _site_status(site: Site, release: Release, project: SiteSettings) -> Json:
    settings = site.settings(project)
    day_bytes = settings.rate_bytes_per_s * 86_400
    tally = site.latest if site.latest and site.latest.release == site.release else None
    labelled = tally.labelled if tally else 0
    problems = [
        printable(site.problem),
        site.cloned and "two agents run as this site; give each an invite of its own",
        site.suspect and "it finds far more mistakes than the others; check its inputs and labels",
        site.lopsided and "its labels favour some answers, so they cannot judge releases",
        site.over_budget and f"{site.over_budget:,} messages were over its budget, and ignored",
        site.refused and f"{site.refused:,} parcels were refused",
        site.bad_messages and f"{site.bad_messages:,} messages on its topic were unreadable",
        *(_private_problems(site, release) if site.private else ()),
    ]
    return {
        "release": site.release,
        "heard_at": moment(site.heard_at),
        "seen": site.least_seen,
        "samples": site.samples,
        "private": site.private,
        "updates": site.updates,
        "accuracy": sum(tally.correct) / labelled if tally and labelled else None,
        "score": release.metric.measure(release.classes, *tally.confusion()) if tally else None,
        "accuracy_labels": labelled,
        "drifting": site.drifting,
        "alarm": site.alarm or None,
        "alarm_at": moment(site.alarm_at),
        "budget": settings.budget,
        "budget_used": None
        if settings.budget == UNLIMITED
        else site.day_bytes(time.time()) / day_bytes,
        "selector": settings.selector,
        "settings_applied": site.confirmed,
        **msgspec.structs.asdict(site.backlog),
        "revoked": site.revoked,
        "uplink_bytes": site.uplink_bytes,
        "downlink_bytes": site.downlink_bytes,
        "problems": [problem for problem in problems if problem],
    }


def _private_problems(site: Site, release: Release) -> list[str]:
    ignored = release.merged.ignored.get(site.number, "") if release.merged else ""
    problems = [
        "" if has_flower() else NO_FLOWER,
        "its last update did not come in time, so retrains do not wait for it" if site.late else "",
        site.excuse and f"it gave no update, as {site.excuse}",
        ignored and f"release {release.number} left its update out: {ignored}",
    ]
    return list(map(printable, problems))


def _ago(when: str | None) -> str:
    if when is None:
        return "never"
    seconds = round(max(0, time.time() - datetime.fromisoformat(when).timestamp()))
    return f"{format_duration(seconds)} ago"
