"""How long the dashboard's pages take, with 200 sites and a million stored samples.

A page's time is that of its HTML and of every API call that it makes to show its data, one after
another, from a real `siftline-central run`. `slowest_page_s` is the longest of all those loads,
with the coordinator at rest or retraining. If Chromium is installed, it also opens each page.
No site sends meanwhile.
"""

import json
import logging
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click
import httpx
from dashboard_store import fill_project
from options import benchmark_options
from rich.console import Console
from rich.table import Table

from siftline_central.store.history import KEPT_RELEASES
from siftline_central.web.keeper import sign_in_link
from siftline_central.web.routing import API
from siftline_common.errors import SiftlineError
from siftline_common.samples.readers import read_data

SITES, SAMPLES = 200, 1_000_000
_SHEET = "?thumbnails=true&count=50"
CALLS = {
    "/": ["/fleet", "/predictions"],
    "/training": ["/training", "/decisions?last=100&keeps=false", f"/releases/{KEPT_RELEASES}"],
    "/tuner": ["/tuner"],
    "/releases": ["/releases", f"/releases/{KEPT_RELEASES}"],
    "/labelling": ["/labelling", f"/labelling/queue{_SHEET}&labeller=benchmark"],
}
# The Labelling page's other views, which a click brings.
VIEWS = {
    "labelled": f"/labelling/labelled{_SHEET}",
    "one class of one site": f"/labelling/labelled{_SHEET}&label=3&site=line-7",
    "probably wrong": f"/labelling/doubted{_SHEET}",
}
_START_S = 120

Times = dict[str, list[float]]


@click.command(help=__doc__)
@benchmark_options("server", "browser")
def main(data: Path, quick: bool, only: tuple[str, ...], out: Path) -> None:
    logging.disable(logging.CRITICAL)
    with tempfile.TemporaryDirectory(prefix="siftline-") as scratch:
        click.echo(f"Storing {SAMPLES:,} samples from {SITES} sites…", err=True)
        fill_project(Path(scratch), read_data(data / "mnist.npz").train, SITES, SAMPLES)
        report(Path(scratch), 5 if quick else 30, only)


def report(folder: Path, rounds: int, parts: tuple[str, ...]) -> None:
    columns: dict[str, Times] = {}
    with _coordinator(folder) as (client, link):
        status = client.get(f"{API}/status").json()
        if "server" in parts:
            columns["At rest"] = _load_pages(client, lambda done: done < rounds)
        if "browser" in parts and (chromium := shutil.which("chromium")):
            columns["In Chromium"] = _open_pages(chromium, link, rounds // 3 + 1)
        if "server" in parts:
            columns["While training"] = _load_pages(client, _retraining(client, rounds))
    table = Table("Page", *columns, title="Seconds: the median, and the longest", box=None)
    for page in dict.fromkeys(page for times in columns.values() for page in times):
        times = (each.get(page) for each in columns.values())
        table.add_row(page, *(t and f"{statistics.median(t):.3f}  {max(t):.3f}" for t in times))
    Console().print(table)
    keys = {"At rest": "idle_s", "While training": "training_s", "In Chromium": "browser_s"}
    longest = {f"slowest_{keys[name]}": max(map(max, t.values())) for name, t in columns.items()}
    if "server" in parts:
        longest["slowest_page_s"] = max(longest["slowest_idle_s"], longest["slowest_training_s"])
    click.echo(json.dumps(longest | {"sites": len(status["sites"]), "samples": status["samples"]}))


@contextmanager
def _coordinator(folder: Path) -> Iterator[tuple[httpx.Client, str]]:
    command = [Path(sys.executable).with_name("siftline-central"), "run", folder]
    with subprocess.Popen(command) as process:
        try:
            deadline = time.monotonic() + _START_S
            while process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.5)
                with suppress(SiftlineError):
                    address, _, token = (link := sign_in_link(folder)).partition("/login#")
                    break
            else:
                raise click.ClickException("the coordinator did not start")
            headers = {"Authorization": f"Bearer {token}"}
            with httpx.Client(
                base_url=address, headers=headers, timeout=60, trust_env=False
            ) as web:
                while web.get("/health").is_error and time.monotonic() < deadline:
                    time.sleep(0.5)
                yield web, link
        finally:
            process.terminate()


def _load_pages(client: httpx.Client, going_on: Callable[[int], bool]) -> Times:
    loads = {page: [page, *(API + call for call in calls)] for page, calls in CALLS.items()}
    loads |= {f"  {view}": [API + call] for view, call in VIEWS.items()}
    times: Times = {page: [] for page in loads}
    while going_on(len(times["/"])):
        for page, paths in loads.items():
            began = time.perf_counter()
            for path in paths:
                client.get(path).raise_for_status()
            times[page].append(time.perf_counter() - began)
        time.sleep(0.5)
    return times


def _retraining(client: httpx.Client, rounds: int) -> Callable[[int], bool]:
    """Starts a retrain. Loads go on from its start until it is well into its epochs."""
    number = client.post(f"{API}/retrain").raise_for_status().json()["command"]

    def training() -> dict:
        if (ticket := client.get(f"{API}/commands/{number}").json())["state"] != "open":
            raise click.ClickException(f"the retrain ended too soon: {ticket}")
        return client.get(f"{API}/training").json()

    while not training()["running"]:
        time.sleep(0.1)
    return lambda done: not training()["curve"] or done < rounds


def _open_pages(chromium: str, link: str, rounds: int) -> Times:
    """Until the page's figures and tables are there. Charts follow once plotly has loaded."""
    from playwright.sync_api import sync_playwright

    address, times = link.partition("/login#")[0], {page: [] for page in CALLS}
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=chromium).new_context()
        context.add_init_script(
            "new MutationObserver(() => { window.readyAt ??= performance.now(); })"
            ".observe(document, {subtree: true, attributeFilter: ['data-ready']})"
        )
        context.add_init_script("sessionStorage.labeller = 'benchmark'")
        tab, asked = context.new_page(), set()
        tab.goto(link)
        tab.wait_for_selector(".chart svg")
        tab.on("request", lambda request: asked.add(request.url.partition(API)[2]))
        for page in [*CALLS] * rounds:
            tab.goto("about:blank")
            asked.clear()
            tab.goto(address + page)
            tab.wait_for_selector("body[data-ready]")
            times[page].append(tab.evaluate("readyAt") / 1000)
            if unknown := asked - {"", *CALLS[page]}:
                raise click.ClickException(f"{page} also asks for {unknown}; add that to CALLS")
    return times


if __name__ == "__main__":
    main()
