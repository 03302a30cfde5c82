"""The options that every benchmark takes."""

from collections.abc import Callable
from pathlib import Path

import click

from siftline_common import console


def benchmark_options(*parts: str) -> Callable[[console.Function], console.Function]:
    return console.options(
        click.option(
            "--data", required=True, metavar="FOLDER", type=click.Path(True, path_type=Path)
        ),
        click.option(
            "--quick", is_flag=True, help="Small runs of one seed: the same keys, rough figures."
        ),
        click.option(
            "--only",
            multiple=True,
            default=parts,
            type=click.Choice(parts),
            help="A part to run. Repeats.",
        ),
        click.option(
            "--out", default="benchmark-results", type=console.PATH, help="For caches and plots."
        ),
    )
