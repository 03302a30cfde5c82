"""Commands that move samples in and out of the store."""

from pathlib import Path

import click

from siftline_central.cli.options import check_output, folder_argument
from siftline_common import console
from siftline_common.errors import InputError

commands = click.Group()


@commands.command()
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
            check_output(model, lambda path: Model(path.read_bytes()))
            number = store.history.current().number
            model.write_bytes(store.history.model(number))
            click.echo(f"Wrote release {number} to {model}")
        if samples is not None:
            click.echo(f"Wrote {export_samples(store, samples):,} samples to {samples}")
