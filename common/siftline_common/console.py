"""What the three commands share: exit codes, logging, signals and options."""

import errno
import logging
import re
import signal
import sqlite3
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from siftline_common.errors import InputError, SiftlineError

if TYPE_CHECKING:
    from siftline_common.samples.readers import Data

Function = TypeVar("Function", bound=Callable[..., Any])
PATH = click.Path(path_type=Path)
_EXTRAS = {
    **dict.fromkeys(["amqtt", "onnx", "safetensors", "scipy", "sklearn", "torch"], "central"),
    **dict.fromkeys(["fastapi", "jinja2", "plotly"], "central"),
    **dict.fromkeys(["prometheus_client", "python_multipart", "starlette", "uvicorn"], "http"),
    "av": "video",
    **dict.fromkeys(["huggingface_hub", "transformers"], "pretrained"),
    **dict.fromkeys(["dask", "distributed"], "cluster"),
}
_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class Commands(click.Group):
    """A group whose commands end a known failure with one message and no traceback."""

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except InputError as error:
            message, code = str(error), 2
        except (SiftlineError, sqlite3.DatabaseError) as error:
            from siftline_common.database import explain, is_damage

            message, code = explain(error), 2 if is_damage(error) else 1
        except ModuleNotFoundError as error:
            extra = _EXTRAS.get((error.name or "").partition(".")[0])
            if extra is None:
                raise
            message, code = f"{error.name} is missing; install Siftline with [{extra}]", 2
        except OSError as error:
            if error.filename is not None:
                message, code = f"{error.filename}: {error.strerror}", 2
            elif error.errno in _NO_ROOM:  # a failed write names no file
                message, code = f"a file cannot be written: {error.strerror}", 1
            else:
                raise
        click.echo(f"Error: {message}", err=True)
        sys.exit(code)


def options(*decorators: Callable[[Any], Any]) -> Callable[[Function], Function]:
    """Several click options as one decorator."""

    def apply(function: Function) -> Function:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


table_options = options(
    click.option("--label", metavar="COL", help="The column of a table that holds the label."),
    click.option("--site-column", metavar="COL", help="The column that names each row's site."),
    click.option("--ignore", metavar="COL", multiple=True, help="A column to leave out. Repeats."),
)
set_option = click.option(
    "--set", "pairs", metavar="KEY=VALUE", multiple=True, help="Change any setting. Repeats."
)
metric_option = click.option(
    "--metric",
    metavar="NAME",
    help="accuracy, balanced, or recall:CLASS@1% for one class's recall at a rate of false alarms."
    "  [default: balanced for skewed data, else accuracy]",
)
model_options = options(
    click.option(
        "--model",
        metavar="NAME",
        help="conv, dense, rnn, lstm or gru; the linear pac or fsol; your own as module:factory; "
        "or a pretrained backbone: a Hugging Face name or folder, or an ONNX file.  "
        "[default: dense for tables, pac for sparse rows, else conv]",
    ),
    click.option("--weights", metavar="FILE", help="Your own model's trained weights."),
    click.option(
        "--classes",
        metavar="NAMES|FILE",
        help="A file of the model's classes, in order. `init` also takes names, such as ok,dent.",
    ),
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON.")


def metric_overrides(text: str | None) -> list[tuple[str, Any]]:
    """
    >>> metric_overrides("recall:dent@0.5%")
    [('metric.name', 'recall'), ('metric.of', 'dent'), ('metric.false_alarms', 0.005)]
    """
    if text is None:
        return []
    match = re.fullmatch(
        r"(auto|accuracy|balanced)|(recall):(.+?)(?:@(\d*\.?\d+)(%?))?", text, re.I
    )
    if match is None:
        raise InputError(f"--metric {text}: write accuracy, balanced, or such as recall:dent@1%")
    plain, recall, of, rate, percent = match.groups()
    named = {"name": (plain or recall).lower(), "of": of}
    named["false_alarms"] = rate and float(rate) / (100 if percent else 1)
    return [(f"metric.{key}", value) for key, value in named.items() if value is not None]


def tell_about(data: "Data") -> None:
    """Name the files that were skipped, and pass on what the reader noticed."""
    if data.skipped:
        click.echo(f"Skipped {len(data.skipped)} unreadable file(s):", err=True)
    for line in [f"  {line}" for line in data.skipped] + [f"Note: {n}" for n in data.notes]:
        click.echo(line, err=True)


def start_logging() -> None:
    logging.basicConfig(
        level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S"
    )


def stop_on_signal() -> threading.Event:
    """An event that SIGINT and SIGTERM set, in place of ending the process."""
    from siftline_common.children import end_stragglers

    def stopping() -> None:
        stop.set()
        end_stragglers()

    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        # Another thread sets it: the main one may be holding the event's lock when interrupted.
        signal.signal(number, lambda *_: threading.Thread(target=stopping, daemon=True).start())
    return stop
