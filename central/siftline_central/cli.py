"""The `siftline-central` command. Heavy imports wait for the subcommand that needs them."""

import json
import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from siftline_common import console
from siftline_common.errors import InputError, SiftlineError
from siftline_common.units import format_size

if TYPE_CHECKING:
    from siftline_central.store.commands import Command

folder_argument = click.argument("folder", metavar="DIR", type=console.PATH)
canary_option = click.option("--canary", is_flag=True, help="Have one site try it in shadow first.")
RELEASE = click.IntRange(1, 2**31)


@click.group(cls=console.Commands)
@click.version_option(package_name="siftline")
def main() -> None:
    """Coordinate a fleet: store what sites send, retrain, and release."""


@main.command()
@folder_argument
@click.option(
    "--data",
    "source",
    required=True,
    type=console.PATH,
    metavar="DATA",
    help="Labelled samples to start from.",
)
@console.table_options
@click.option(
    "--broker",
    metavar="URL",
    help="mqtt://HOST:PORT.  [default: an embedded one, for this machine only]",
)
@click.option("--budget", metavar="RATE", help="The most that each site sends, such as 5MB/day.")
@click.option("--burst", metavar="SIZE", help="How much unused budget a site may save up.")
@click.option("--data-cap", metavar="RATE", help="A metered plan's allowance, such as 500MB/month.")
@console.model_options
@console.metric_option
@console.set_option
def init(
    folder: Path,
    source: Path,
    label: str | None,
    site_column: str | None,
    ignore: tuple[str, ...],
    broker: str | None,
    budget: str | None,
    burst: str | None,
    data_cap: str | None,
    model: str | None,
    weights: str | None,
    classes: str | None,
    metric: str | None,
    pairs: tuple[str, ...],
) -> None:
    """Make a project in DIR, and train its first release."""
    from siftline_central import config, project
    from siftline_central.status import describe_release
    from siftline_central.training.own_data import image_size
    from siftline_common.config import load_settings, parse_overrides
    from siftline_common.release.runtime import Model
    from siftline_common.release.scoring import score
    from siftline_common.samples.readers import read_data

    named = {
        "broker.url": broker,
        "site.budget": budget,
        "site.burst": burst,
        "site.data_cap": data_cap,
        "model.name": model,
        "model.weights": weights,
        "model.classes": classes,
    }
    overrides = [(key, value) for key, value in named.items() if value is not None]
    overrides += console.metric_overrides(metric)
    settings = load_settings(config.ProjectSettings, None, overrides + parse_overrides(pairs))
    project.check_vacant(folder)
    size = image_size(config.anchored(settings, Path()))
    data = read_data(source, label=label, site_column=site_column, ignore=ignore, image_size=size)
    console.tell_about(data)
    click.echo(f"Training on {len(data.train):,} samples…", err=True)
    release = project.create_project(folder, data.train, settings, time.time())
    click.echo(describe_release(release))
    if data.test is not None:
        with project.open_store(folder) as store:
            tested = score(Model(store.history.model(1)), data.test.inputs, data.test.labels)
        if tested is not None:
            click.echo(
                f"On the {len(data.test):,} test samples: {release.metric.title} {tested:.2%}"
            )
    click.echo(f"Uplink budget for each site: {settings.site.describe_budget()}")
    downlink = settings.site.describe_downlink()
    click.echo(f"Downlink budget: {downlink}; data cap: {settings.site.data_cap}")
    size_text = format_size(release.size_bytes)
    click.echo(f"The first release costs each site {size_text}; later ones are smaller patches")
    if slow := settings.site.describe_slow_download(release.size_bytes, first=True):
        click.echo(f"Warning: {slow}", err=True)
    click.echo(f"Settings: {folder / config.FILE}")
    click.echo(f"Next: siftline-central invite {shlex.quote(str(folder))} SITE --out SITE.invite")


@main.command()
@folder_argument
@click.argument("site")
@click.option("--out", required=True, type=console.PATH, metavar="FILE", help="The file to write.")
@click.option(
    "--broker",
    default="",
    metavar="URL",
    help="How this site reaches the broker.  [default: as the coordinator does]",
)
@click.option(
    "--with-model",
    is_flag=True,
    help="Include the serving release, so that the site need not download it.",
)
def invite(folder: Path, site: str, out: Path, broker: str, with_model: bool) -> None:
    """Write the invite with which SITE joins. It holds the site's secret key."""
    from siftline_central import project
    from siftline_common.protocol.framing import Broker
    from siftline_common.protocol.invite import Invite

    if broker:
        Broker.from_url(broker)
    _check_output(out, Invite.read)
    project.invite_site(folder, site, broker, with_model=with_model).write(out)
    click.echo(f"At the site: siftline-edge run STATE_DIR --invite {shlex.quote(str(out))}")


@main.command()
@folder_argument
def run(folder: Path) -> None:
    """Run the coordinator, until Ctrl-C or SIGTERM."""
    stop = console.stop_on_signal()
    from siftline_central.project import read_settings
    from siftline_central.service import serve
    from siftline_common.database import own_folder

    settings = read_settings(folder)
    console.start_logging()
    with own_folder(folder):
        serve(folder, settings, stop.is_set)


@main.command()
@folder_argument
@console.json_option
def status(folder: Path, as_json: bool) -> None:
    """Show the serving release, the store, every site and the latest decisions."""
    from siftline_central.status import print_status, read_status

    if as_json:
        click.echo(json.dumps(read_status(folder), indent=2))
    else:
        print_status(read_status(folder))


@main.command()
@folder_argument
@canary_option
def retrain(folder: Path, canary: bool) -> None:
    """Retrain now, and issue the result to every site unless the gate finds it worse."""
    from siftline_central.store.commands import Retrain

    _make_release(folder, Retrain(canary))


@main.command()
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


@main.command()
@folder_argument
@console.json_option
def study(folder: Path, as_json: bool) -> None:
    """Show the tuner's latest study: its best three candidates and its Pareto front."""
    _show_study(folder, as_json)


@main.command()
@folder_argument
@click.argument("rank", type=click.IntRange(1, 3), default=1)
@canary_option
def deploy(folder: Path, rank: int, canary: bool) -> None:
    """Retrain by the tuner's candidate RANK, or else its best. Later retrains follow it too."""
    from siftline_central.store.commands import Deploy

    _make_release(folder, Deploy(rank, canary))


@main.command()
@folder_argument
@console.json_option
def releases(folder: Path, as_json: bool) -> None:
    """List the releases that are kept, what became of each, and the evidence."""
    from siftline_central.logbook import describe_releases, read_releases

    listed = read_releases(folder)
    click.echo(json.dumps(listed, indent=2) if as_json else describe_releases(listed))


@main.command()
@folder_argument
@click.option(
    "--last",
    type=click.IntRange(1, 10**9),
    default=50,
    show_default=True,
    metavar="N",
    help="How many.",
)
@console.json_option
def decisions(folder: Path, last: int, as_json: bool) -> None:
    """Show each alarm, keep, retrain, rejection, recall and rollback, with its reason."""
    from siftline_central.logbook import describe_entries, entry_status
    from siftline_central.project import open_store

    with open_store(folder) as store:
        entries = [entry_status(entry) for entry in store.journal.entries(last=last).values()]
    lines = describe_entries(entries) or ["Nothing has been decided yet."]
    click.echo(json.dumps(entries, indent=2) if as_json else "\n".join(lines))


@main.command()
@folder_argument
@click.option("--to", type=RELEASE, metavar="N", help="[default: the one that served before]")
def rollback(folder: Path, to: int | None) -> None:
    """Withdraw the serving release, and have every site serve an earlier one."""
    from siftline_central.project import run_command
    from siftline_central.store.commands import Rollback

    number = run_command(folder, Rollback(to)).release
    click.echo(f"Sites will serve release {number}. Unless it is pinned, a retrain may replace it.")


@main.command()
@folder_argument
@click.argument("release", type=RELEASE, required=False)
def pin(folder: Path, release: int | None) -> None:
    """Have every site serve RELEASE, or else the serving one, until `unpin`."""
    from siftline_central.project import run_command
    from siftline_central.store.commands import Pin

    click.echo(f"Release {run_command(folder, Pin(release)).release} is pinned.")


@main.command()
@folder_argument
def unpin(folder: Path) -> None:
    """Let retraining, recall and rollback replace the serving release again."""
    from siftline_central.project import run_command
    from siftline_central.store.commands import Unpin

    click.echo(f"Release {run_command(folder, Unpin()).release} serves, and is not pinned.")


@main.command()
@folder_argument
@click.option("--model", type=console.PATH, metavar="FILE", help="The serving release, as ONNX.")
@click.option(
    "--samples",
    type=console.PATH,
    metavar="PATH",
    help="All stored samples: a .npz file, a .csv file for tables, a folder for images, or a .svm "
    "file for sparse rows.",
)
def export(folder: Path, model: Path | None, samples: Path | None) -> None:
    """Write out the serving release, the stored samples, or both."""
    from siftline_central.project import open_store
    from siftline_central.sample_export import export_samples
    from siftline_common.release.runtime import Model

    if model is None and samples is None:
        raise InputError("name what to export: --model FILE, --samples PATH, or both")
    with open_store(folder) as store:
        if model is not None:
            _check_output(model, lambda path: Model(path.read_bytes()))
            number = store.history.current().number
            model.write_bytes(store.history.model(number))
            click.echo(f"Wrote release {number} to {model}")
        if samples is not None:
            click.echo(f"Wrote {export_samples(store, samples):,} samples to {samples}")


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


def _check_output(path: Path, read: Callable[[Path], object]) -> None:
    """A file may be overwritten only by another of its kind: one that `read` accepts."""
    if not path.parent.is_dir() or path.is_dir():
        raise InputError(f"{path}: name a file in a folder that exists")
    try:
        if path.is_file() and path.stat().st_size:
            read(path)
    except SiftlineError:
        raise InputError(f"{path} exists and holds something else; choose another name") from None
