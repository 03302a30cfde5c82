"""The latest study, as JSON and in words."""

from collections.abc import Callable
from pathlib import Path

import click
import msgspec
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from siftline_central.logbook import Json, moment
from siftline_central.store.database import Store
from siftline_central.store.records import Release
from siftline_central.store.snapshots import snapshot
from siftline_central.store.studies import Stage, Study
from siftline_central.tuning.records import Candidate, Trial
from siftline_common.units import format_duration


def read_study(folder: Path) -> Json | None:
    with snapshot(folder) as store:
        study = store.studies.latest()
        return study_status(store, study) if study else None


def trial_printer() -> Callable[[Store, int], None]:
    """It prints to stderr the new trials of the study that a command has started."""
    printed = 0

    def print_new(store: Store, command: int) -> None:
        nonlocal printed
        if (study := store.studies.latest()) and study.command == command:
            for trial in store.studies.trials(study.number)[printed:]:
                printed += 1
                click.echo(f"Trial {printed}: {_describe_trial(trial)}", err=True)

    return print_new


def _describe_trial(trial: Trial) -> str:
    what = f"{trial.state}, {trial.reason}"
    if trial.accuracy is not None and trial.seconds is not None:
        what = f"{trial.accuracy:.1%} in {format_duration(trial.seconds)}"
    return f"{trial.choice.describe()}: {what}"


def print_study(study: Json | None) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if study is None:
        console.print("The tuner has not run yet; start it with `siftline-central tune`.")
        return
    doing = study["outcome"] if study["stage"] == Stage.ENDED else f"it is {study['stage']}"
    trials = f"{len(study['trials'])} trial{'' if len(study['trials']) == 1 else 's'}"
    console.print(f"Study {study['study']}, {trials}: {doing}", soft_wrap=True)
    if not study["top"]:
        return
    ranked = [(str(rank), each) for rank, each in enumerate(study["top"], 1)]
    ranked += [("now", study["incumbent"])] if study["incumbent"] else []
    console.print("", _table("Best", study["metric"], ranked))
    console.print("", _table("Front", study["metric"], [("", each) for each in study["front"]]))
    for rank, each in ranked:
        if made := each["deployed"]:
            console.print(
                f"Candidate {rank} made release {made['release']} ({made['standing']}): "
                f"{made['accuracy']:.1%} in {format_duration(made['seconds'])}"
            )


def _table(title: str, metric: str, rows: list[tuple[str, Json]]) -> Table:
    figures = (
        Column(h, justify="right") for h in (metric.split()[0].title(), "Loss", "Time", "Score")
    )
    table = Table(title, *figures, "Recipe", box=None, pad_edge=False)
    for name, each in rows:
        table.add_row(
            name,
            f"{each['accuracy']:.1%}",
            f"{each['loss']:.3f}",
            format_duration(each["seconds"]),
            f"{each['score']:.4f}",
            Text(each["recipe"]),
        )
    return table


def study_status(store: Store, study: Study) -> Json:
    releases = [store.history.release(number) for number in reversed(store.history.numbers())]

    def described(candidate: Candidate) -> Json:
        made = (
            each
            for each in releases
            if each.tuned
            and (each.tuned.study, each.tuned.choice) == (study.number, candidate.choice)
        )
        figures: Json = msgspec.to_builtins(candidate)
        return figures | {
            "recipe": candidate.choice.describe(),
            "deployed": next(map(_measured, made), None),
        }

    findings = study.findings
    return {
        "study": study.number,
        "began_at": moment(study.began_at),
        "stage": study.stage,
        "outcome": study.outcome,
        "metric": store.history.current().metric.title,
        "top": [described(each) for each in findings.top],
        "front": [described(each) for each in findings.front],
        "incumbent": findings.incumbent and described(findings.incumbent),
        "trials": msgspec.to_builtins(store.studies.trials(study.number)),
    }


def _measured(release: Release) -> Json:
    return {
        "release": release.number,
        "standing": release.standing,
        "accuracy": release.score or 0,
        "seconds": release.train_seconds,
    }
