"""The command that makes a project."""

import shlex
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from siftline_central.cli.options import folder_argument
from siftline_common import console
from siftline_common.errors import InputError
from siftline_common.units import format_size

if TYPE_CHECKING:
    from siftline_common.samples.readers import Data
    from siftline_common.schema import Images

commands = click.Group()


@commands.command()
@folder_argument
@click.option(
    "--data",
    "source",
    type=console.PATH,
    metavar="DATA",
    help="Samples to start from. With --classes, they need no labels.",
)
@click.option(
    "--shape",
    metavar="SHAPE",
    help="To start from --classes alone: images, images:96x96x3, clips:8x32x32x3, "
    "sequences:100x6 or table:speed,load,mode=text.",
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
    source: Path | None,
    shape: str | None,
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
    """Make a project in DIR, and its first release."""
    from siftline_central import config, project
    from siftline_central.status import describe_release
    from siftline_central.training.class_files import is_list, listed_classes
    from siftline_central.training.own_data import image_size
    from siftline_common.config import load_settings, parse_overrides
    from siftline_common.release.runtime import Model
    from siftline_common.release.scoring import score

    listed = listed_classes(classes) if classes and is_list(classes) else ()
    named = {
        "broker.url": broker,
        "broker.serve": serve,
        "site.budget": budget,
        "site.burst": burst,
        "site.data_cap": data_cap,
        "model.name": model,
        "model.weights": weights,
        "model.classes": None if listed else classes,
    }
    overrides = [(key, value) for key, value in named.items() if value is not None]
    overrides += console.metric_overrides(metric)
    settings = load_settings(config.ProjectSettings, None, overrides + parse_overrides(pairs))
    project.check_vacant(folder)
    size = image_size(config.anchored(settings, Path()))
    named_classes = bool(listed or settings.model.classes)
    data = _first_data(source, shape, label, site_column, ignore, size, named_classes)
    console.tell_about(data)
    cold = named_classes and project.is_cold(data.train)
    doing = "Starting without labels…" if cold else f"Training on {len(data.train):,} samples…"
    release = project.create_project(
        folder, data.train, settings, time.time(), listed, lambda: click.echo(doing, err=True)
    )
    click.echo(describe_release(release))
    if data.test is not None and not release.blank:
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


def _first_data(
    source: Path | None,
    shape: str | None,
    label: str | None,
    site_column: str | None,
    ignore: tuple[str, ...],
    size: "Images",
    named_classes: bool,
) -> "Data":
    import numpy as np

    from siftline_central.cold_start import parse_shape
    from siftline_common.samples.readers import Data, Dataset, read_data

    if source and not shape:
        return read_data(
            source,
            label=label,
            site_column=site_column,
            ignore=ignore,
            image_size=size,
            unlabelled=named_classes,
        )
    if source or not (shape and named_classes):
        raise InputError(
            "give either --data DATA, or --classes and --shape, as in: --classes ok,dent "
            "--shape images"
        )
    if site_column or ignore:
        raise InputError("--site-column and --ignore go with --data")
    layout = parse_shape(shape, size, label)
    return Data(Dataset(layout, np.empty((0, *layout.shape), layout.dtype), np.empty(0, object)))
