"""What HTTP costs beside the library call, and what a large watched folder costs.

FOLDER holds mnist.npz, flowers/ and gas.csv.gz. Times are CPU time of the process that answers,
with its scoring and its disk work, so other work on the machine matters little.
"""

import base64
import csv
import gzip
import http.client
import io
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import click
import numpy as np
import psutil
from options import benchmark_options
from PIL import Image

from siftline_central.brokers.embedded import free_port
from siftline_edge import Agent
from siftline_edge.status import read_status


def _command(role: str, *arguments: object) -> list[str]:
    return [str(Path(sys.executable).with_name(f"siftline-{role}")), *map(str, arguments)]


def _invite(out: Path, name: str, *data: object) -> Path:
    invite, project = out / f"inputs-{name}.invite", out / f"inputs-{name}"
    if not invite.exists():
        for arguments in (
            ["init", project, "--data", *data, "--set", "training.steps=20"],
            ["invite", project, "site", "--out", invite, "--with-model"],
        ):
            subprocess.run(_command("central", *arguments), check=True, capture_output=True)
    return invite


@contextmanager
def _daemon(*arguments: object) -> Iterator[Callable[[], float]]:
    """Gives the CPU seconds that it has used."""
    with psutil.Popen(_command("edge", "run", *arguments), stderr=subprocess.DEVNULL) as process:
        try:
            yield lambda: sum(process.cpu_times()[:2])
        finally:
            process.terminate()


def _until(condition: Callable[[], object]) -> None:
    while True:
        try:
            if condition():
                return
        except (OSError, ValueError):  # it has not started yet
            pass
        time.sleep(0.05)


def _encoded(image: Image.Image, kind: str) -> bytes:
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


def _compare(invite: Path, cases: dict[str, tuple[Any, Any, int]], scale: float) -> dict[str, Any]:
    """A case is what the library is given, what is posted, and how often."""
    figures, link = {}, http.client.HTTPConnection("127.0.0.1", free_port())

    def ask(path: str, body: bytes | None = None) -> bool:
        try:
            link.request("POST" if body else "GET", path, body)
        except OSError:
            link.close()
            raise
        return bool((response := link.getresponse()).read()) and response.status == 200

    with (
        tempfile.TemporaryDirectory() as scratch,
        _daemon(f"{scratch}/a", "--invite", invite, "--http", f":{link.port}") as used_s,
        Agent.open(f"{scratch}/b", invite) as agent,
    ):
        _until(lambda: ask("/health"))
        for name, (sample, posted, times) in cases.items():
            call = agent.predict_batch if isinstance(sample, list) else agent.predict
            body = posted if isinstance(posted, bytes) else json.dumps(posted).encode()
            times, library_s = int(times * scale), -time.process_time()
            for _ in range(times):
                call(sample)
            agent.flush()
            library_s += time.process_time()
            http_s = -used_s()
            assert all(ask("/predict", body) for _ in range(times))
            ask("/status")  # which flushes
            http_s += used_s()
            figures[name] = [round(1000 * s / times, 3) for s in (library_s, http_s)]
            click.echo(
                f"{name:<28} library {figures[name][0]:>8} ms, HTTP {figures[name][1]:>8} ms"
            )
    return figures


def _http(data: Path, out: Path, digits: Path, quick: bool) -> dict[str, Any]:
    digit = _encoded(Image.fromarray(np.load(digits)["x_train"][0]), "PNG")
    photo = Image.open(min((data / "flowers/test").glob("*/*.jpg")))
    large, pixels = _encoded(photo.resize((4000, 3000)), "JPEG"), np.array(photo.resize((224, 224)))
    with gzip.open(data / "gas.csv.gz", "rt") as file:
        rows = [
            {k: float(v) for k, v in row.items() if k != "gas"}
            for row in islice(csv.DictReader(file), 1000)
        ]
    images = {
        "PNG, 28×28": (digit, digit, 2000),
        "1,000 of those in JSON": ([digit] * 1000, [base64.b64encode(digit).decode()] * 1000, 6),
        "JPEG, 4000×3000": (large, large, 40),
        "224×224×3 pixels in JSON": (pixels, pixels.tolist(), 60),
    }
    table = {"Row of 128 columns": (rows[0], rows[0], 2000), "1,000 of those": (rows, rows, 10)}
    gas = data / "gas.csv.gz", "--label", "gas", "--ignore", "batch"
    scale = 0.5 if quick else 2
    return {
        "library_and_http_ms": _compare(_invite(out, "digits", digits), images, scale)
        | _compare(_invite(out, "gas", *gas), table, scale)
    }


def _folder(_: Path, out: Path, digits: Path, quick: bool) -> dict[str, Any]:
    count, rest_s = (10_000, 5) if quick else (100_000, 15)
    files = [_encoded(Image.fromarray(pixels), "PNG") for pixels in np.load(digits)["x_train"]]
    with tempfile.TemporaryDirectory() as scratch:
        site, watched = Path(scratch, "site"), Path(scratch, "watched")
        watched.mkdir()
        for number in range(count):
            (watched / f"{number}.png").write_bytes(files[number % len(files)])
        arguments = site, "--invite", _invite(out, "digits", digits), "--watch", watched

        def add_one(name: str) -> float:
            seen, began = read_status(site)["seen"], time.monotonic()
            (watched / name).write_bytes(files[0])
            _until(lambda: read_status(site)["seen"] > seen)
            return time.monotonic() - began

        with _daemon(*arguments) as used_s:
            _until(lambda: time.sleep(0.5) or read_status(site)["seen"] == count)
            backlog_s = used_s()
        with _daemon(*arguments) as used_s:
            add_one("first.png")
            restart_s = used_s()
            time.sleep(5)
            idle_s = -used_s()
            time.sleep(rest_s)
            idle_s += used_s()
            delays = [add_one(f"new-{number}.png") for number in range(5)]
        figures = {
            "files": count,
            "repeated": read_status(site)["seen"] - count - 6,
            "backlog_cpu_s": round(backlog_s, 1),
            "restart_cpu_s": round(restart_s, 1),
            "idle_share_of_a_core": round(idle_s / rest_s, 3),
            "new_file_wall_s": round(float(np.median(delays)), 2),
            "ledger_bytes": sum(map(os.path.getsize, (site / "inputs").glob("*.db"))),
        }
    for key, value in figures.items():
        click.echo(f"{key:<28} {value:,}")
    return figures


PARTS = {"http": _http, "folder": _folder}


@click.command(help=__doc__)
@benchmark_options(*PARTS)
def main(data: Path, quick: bool, only: tuple[str, ...], out: Path) -> None:
    logging.disable(logging.CRITICAL)
    out.mkdir(parents=True, exist_ok=True)
    mnist, digits = np.load(data / "mnist.npz"), out / "inputs-digits.npz"
    np.savez(digits, **{name: mnist[name][:500] for name in ("x_train", "y_train")})
    figures = {}
    for name in only:
        figures |= PARTS[name](data, out, digits, quick)
    click.echo(json.dumps(figures))


if __name__ == "__main__":
    main()
