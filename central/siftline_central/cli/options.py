"""Arguments and checks that several commands share."""

from collections.abc import Callable
from pathlib import Path

import click

from siftline_common import console
from siftline_common.errors import InputError, SiftlineError

folder_argument = click.argument("folder", metavar="DIR", type=console.PATH)
canary_option = click.option("--canary", is_flag=True, help="Have one site try it in shadow first.")


def check_output(path: Path, read: Callable[[Path], object]) -> None:
    """A file may be overwritten only by another of its kind: one that `read` accepts."""
    if not path.parent.is_dir() or path.is_dir():
        raise InputError(f"{path}: name a file in a folder that exists")
    try:
        if path.is_file() and path.stat().st_size:
            read(path)
    except SiftlineError:
        raise InputError(f"{path} exists and holds something else; choose another name") from None
