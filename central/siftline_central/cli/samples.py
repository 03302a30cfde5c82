"""Commands that move samples in and out of the store."""

from pathlib import Path

import click

from siftline_central.cli.options import check_output, folder_argument
from siftline_common import console
from siftline_common.errors import InputError

commands = click.Group()
_KINDS = ("unlabelled", "labelled", "model-labelled", "audit")


@commands.command()
@folder_argument
@click.option("--model", type=console.PATH, metavar="FILE", help="The serving release, as ONNX.")
@click.option(
    "--samples",
    type=console.PATH,
    metavar="PATH",
    help="Stored samples: a .npz file, a .csv file for tables, a folder for images, or a .svm "
    "file for sparse rows.",
)
@click.option("--labels", type=console.PATH, metavar="FILE", help="Their ids and labels, as CSV.")
@click.option(
    "--label-studio", type=console.PATH, metavar="FOLDER", help="Tasks, and a labelling config."
)
@click.option("--only", type=click.Choice(_KINDS), multiple=True, help="Only these. Repeats.")
@click.option("--site", metavar="SITE", multiple=True, help="Only from this site. Repeats.")
@click.option("--class", "names", metavar="NAME", multiple=True, help="Only this label. Repeats.")
@click.option("--last", type=click.IntRange(1, 10**12), metavar="N", help="Only the latest N.")
def export(
    folder: Path,
    model: Path | None,
    samples: Path | None,
    labels: Path | None,
    label_studio: Path | None,
    only: tuple[str, ...],
    site: tuple[str, ...],
    names: tuple[str, ...],
    last: int | None,
) -> None:
    """Write out the serving release, stored samples or their labels."""
    from siftline_central.exchange.label_studio import export_tasks
    from siftline_central.exchange.listing import Filter
    from siftline_central.exchange.writing import export_labels, export_samples
    from siftline_central.project import open_store
    from siftline_common.release.runtime import Model

    if not (model or samples or labels or label_studio):
        raise InputError(
            "name what to export: --model FILE, --samples PATH, --labels FILE or "
            "--label-studio FOLDER"
        )
    if len(clashing := sorted(set(only) - {"audit"})) > 1:
        raise InputError(f"--only: no sample is both {clashing[0]} and {clashing[1]}")
    wanted = Filter(only, site, names, last)
    with open_store(folder) as store:
        if model is not None:
            check_output(model, lambda path: Model(path.read_bytes()))
            number = store.history.current().number
            model.write_bytes(store.history.model(number))
            click.echo(f"Wrote release {number} to {model}")
        for path, write, what in (
            (samples, export_samples, "samples"),
            (labels, export_labels, "rows"),
            (label_studio, export_tasks, "tasks"),
        ):
            if path is not None:
                click.echo(f"Wrote {write(store, path, wanted):,} {what} to {path}")


@commands.command("import")
@folder_argument
@click.argument("path", type=console.PATH)
@click.option("--label", metavar="COL", help="The column of a CSV file that holds the label.")
@click.option(
    "--confirm", is_flag=True, help="Take every label as a person's, even one that is as exported."
)
@click.option("--model-labelled", is_flag=True, help="A model gave these labels.")
@click.option(
    "--as-new",
    is_flag=True,
    help="Add samples that another project exported, or that were deleted.",
)
@click.option("--dry-run", is_flag=True, help="Say what would change, and change nothing.")
def import_(
    folder: Path,
    path: Path,
    label: str | None,
    confirm: bool,
    model_labelled: bool,
    as_new: bool,
    dry_run: bool,
) -> None:
    """Take labels and new samples from PATH.

    It is a folder of class folders, a .csv, .npz or .svm file, or Label Studio's JSON export.
    """
    from siftline_central.exchange.importing import Manner, import_path
    from siftline_common.samples.cells import list_names

    if confirm and model_labelled:
        raise InputError("give --confirm or --model-labelled, not both")
    done = import_path(folder, path, Manner(label, confirm, model_labelled, as_new, dry_run))
    notes = [f"{path}: {note}" for note in done.notes]
    if done.new_labels:
        listed = [f"{name!r} ({count:,})" for name, count in done.new_labels.most_common()]
        notes.append(f"these labels are new, and may become classes: {list_names(listed)}")
    if done.kept:
        notes.append(
            f"samples that were relabelled after this export keep that label: {done.kept:,}; "
            "--confirm takes the file's"
        )
    if done.barred:
        notes.append(
            f"samples that equal deleted ones stay out: {done.barred:,}; --as-new adds them again"
        )
    for note in notes:
        click.echo(f"Note: {note}", err=True)
    counts = [f"{done.labelled:,} labels set", f"{done.added:,} samples added"]
    others = {
        "labels removed": done.cleared,
        "unchanged": done.unchanged + done.kept,
        "no longer stored": done.gone + done.barred,
        "unreadable": done.unreadable,
    }
    counts += [f"{count:,} {what}" for what, count in others.items() if count]
    click.echo(f"{'Would import' if dry_run else 'Imported'} {path}: {', '.join(counts)}")


@commands.command()
@folder_argument
@click.option(
    "--sample",
    "samples",
    metavar="ID",
    multiple=True,
    help="Its id or file name in an export, or its number on the dashboard. Repeats.",
)
@click.option("--site", default="", metavar="SITE", help="All that it has sent so far.")
@click.option("--yes", is_flag=True, help="Do not ask before deleting a site's samples.")
@click.option(
    "--thorough", is_flag=True, help="Then rewrite even a large store. Ingest waits meanwhile."
)
def delete(folder: Path, samples: tuple[str, ...], site: str, yes: bool, thorough: bool) -> None:
    """Delete samples for good."""
    from siftline_central.exchange.listing import stored_position
    from siftline_central.project import open_store, run_command
    from siftline_central.removal import Ledger, site_number
    from siftline_central.store.commands import Delete

    if not (samples or site or thorough):
        raise InputError("name what to delete: --sample ID or --site SITE")
    with open_store(folder) as store:
        positions = [stored_position(store, text) for text in samples]
        if site:
            count = len(store.samples.from_site(site_number(store, site)))
            if not yes:
                click.confirm(f"Delete the {count:,} samples from {site} for good?", abort=True)
        outcome = run_command(folder, Delete(positions, site, thorough))
        click.echo(f"Deleted {outcome.count:,} sample{'s' * (outcome.count != 1)}")
        if (ledger := Ledger.of(store)).fragments:
            click.echo(
                "Note: fragments may remain in unused parts of the store's file. "
                "`delete --thorough` rewrites it, and needs free space of twice its size.",
                err=True,
            )
        if ledger.unscrubbed:
            click.echo(
                "Note: a training job or a reader is at work. The coordinator erases the last "
                "copies of their bytes once that has ended.",
                err=True,
            )
