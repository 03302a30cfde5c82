"""The command that makes a project."""

import shlex
import time
from pathlib import Path

import click

from siftline_central.cli.options import folder_argument
from siftline_common import console
from siftline_common.units import format_size

commands = click.Group()


@commands.command()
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
@click.option(
    "--serve",
    metavar="HOST[:PORT]",
    help="Run Mosquitto for the network, with TLS and a login for each site. Sites reach it here.",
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
    serve: str | None,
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
        "broker.serve": serve,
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
