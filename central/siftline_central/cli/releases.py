"""Commands that make and choose releases."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from siftline_central.cli.options import canary_option, folder_argument
from siftline_common import console

if TYPE_CHECKING:
    from siftline_central.store.commands import Command

commands = click.Group()
RELEASE = click.IntRange(1, 2**31)


@commands.command()
@folder_argument
@canary_option
def retrain(folder: Path, canary: bool) -> None:
    """Retrain now, and issue the result to every site unless the gate finds it worse."""
    from siftline_central.store.commands import Retrain

    _make_release(folder, Retrain(canary))


@commands.command()
@folder_argument
@click.option("--budget", metavar="TIME", help="The longest that the study takes.")
@click.option("--target-latency", metavar="TIME", help="How long a retrain should take.")
@click.option("--ask", is_flag=True, help="Deploy nothing; `deploy` takes your choice.")
@canary_option
@click.option(
    "--set",
    "pairs",
    metavar="KEY=VALUE",
    multiple=True,
    help="Change a [tuning] setting for this study, such as epochs=1..10. Repeats.",
)
@console.json_option
def tune(
    folder: Path,
    budget: str | None,
    target_latency: str | None,
    ask: bool,
    canary: bool,
    pairs: tuple[str, ...],
    as_json: bool,
) -> None:
    """Search for the best trade of accuracy for training time, and deploy it through the gate."""
    from siftline_central import project
    from siftline_central.store.commands import Tune
    from siftline_central.study_report import trial_printer
    from siftline_common.config import parse_overrides
    from siftline_common.plugins import relative_to

    named = {"budget": budget, "target_latency": target_latency, "deploy": ask and "ask"}
    changes = {key: value for key, value in named.items() if value}
    for key, value in parse_overrides(pairs):
        changes[key.removeprefix("tuning.")] = relative_to(Path.cwd(), value)
    project.run_command(folder, Tune(changes, canary), trial_printer())
    _show_study(folder, as_json)


@commands.command()
@folder_argument
@console.json_option
def study(folder: Path, as_json: bool) -> None:
    """Show the tuner's latest study: its best three candidates and its Pareto front."""
    _show_study(folder, as_json)


@commands.command()
@folder_argument
@click.argument("rank", type=click.IntRange(1, 3), default=1)
@canary_option
def deploy(folder: Path, rank: int, canary: bool) -> None:
    """Retrain by the tuner's candidate RANK, or else its best. Later retrains follow it too."""
    from siftline_central.store.commands import Deploy

    _make_release(folder, Deploy(rank, canary))


@commands.command()
@folder_argument
@console.json_option
def releases(folder: Path, as_json: bool) -> None:
    """List the releases that are kept, what became of each, and the evidence."""
    from siftline_central.logbook import describe_releases, read_releases

    listed = read_releases(folder)
    click.echo(json.dumps(listed, indent=2) if as_json else describe_releases(listed))


@commands.command()
@folder_argument
@click.option("--to", type=RELEASE, metavar="N", help="[default: the one that served before]")
def rollback(folder: Path, to: int | None) -> None:
    """Withdraw the serving release, and have every site serve an earlier one."""
    from siftline_central.project import run_command
    from siftline_central.store.commands import Rollback

    number = run_command(folder, Rollback(to)).release
    click.echo(f"Sites will serve release {number}. Unless it is pinned, a retrain may replace it.")


@commands.command()
@folder_argument
@click.argument("release", type=RELEASE, required=False)
def pin(folder: Path, release: int | None) -> None:
    """Have every site serve RELEASE, or else the serving one, until `unpin`."""
    from siftline_central.project import run_command
    from siftline_central.store.commands import Pin

    click.echo(f"Release {run_command(folder, Pin(release)).release} is pinned.")


@commands.command()
@folder_argument
def unpin(folder: Path) -> None:
    """Let retraining, recall and rollback replace the serving release again."""
    from siftline_central.project import run_command
    from siftline_central.store.commands import Unpin

    click.echo(f"Release {run_command(folder, Unpin()).release} serves, and is not pinned.")


def _make_release(folder: Path, command: "Command") -> None:
    from siftline_central import project
    from siftline_central.status import describe_release

    number = project.run_command(folder, command).release
    assert number is not None
    with project.open_store(folder) as store:
        release = store.history.release(number)
    click.echo(f"{describe_release(release)}\n{release.standing.capitalize()}: {release.reason}")


def _show_study(folder: Path, as_json: bool) -> None:
    from siftline_central.study_report import print_study, read_study

    if as_json:
        click.echo(json.dumps(read_study(folder), indent=2))
    else:
        print_study(read_study(folder))
