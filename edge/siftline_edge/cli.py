"""The `siftline-edge` command. Heavy imports wait for the subcommand that needs them."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from siftline_common import console
from siftline_common.errors import InputError
from siftline_common.units import format_size

log = logging.getLogger(__name__)
_DROPS = ("evicted", "refused", "overflowed", "never_labelled", "labels_expired", "bad_messages")


@click.group(cls=console.Commands)
@click.version_option(package_name="siftline")
def main() -> None:
    """Run a site's agent: predict, send what would teach the model most, and take releases."""


@main.command()
@click.argument("folder", metavar="DIR", type=console.PATH)
@click.option("--invite", type=console.PATH, metavar="FILE", help="Needed the first time only.")
@click.option(
    "--replay",
    type=click.Path(exists=True, path_type=Path),
    metavar="DATA",
    help="Answer these samples, with their labels, as if they were the site's traffic.",
)
@click.option(
    "--rate",
    type=click.FloatRange(min=0, min_open=True),
    metavar="PER_SECOND",
    help="Samples a second to replay.  [default: as fast as possible]",
)
@click.option("--label", metavar="COL", help="A table's label column.  [default: the project's]")
@click.option("--selector", metavar="NAME", help="A built-in one, or file.py:object.")
@click.option(
    "--private/--no-private",
    default=None,
    help="Send updates to the model, and never a sample. It lasts until --no-private.",
)
@console.set_option
def run(
    folder: Path,
    invite: Path | None,
    replay: Path | None,
    rate: float | None,
    label: str | None,
    selector: str | None,
    private: bool | None,
    pairs: tuple[str, ...],
) -> None:
    """Run the agent that lives in DIR, until Ctrl-C or SIGTERM."""
    stop = console.stop_on_signal()
    from siftline_common.config import parse_overrides
    from siftline_common.samples.readers import read_data
    from siftline_edge import replay as replaying
    from siftline_edge.agent import Agent, NoModelError

    if replay is None and (rate or label):
        raise InputError("--rate and --label go with --replay")
    console.start_logging()
    with Agent.open(
        folder, invite, selector=selector, private=private, settings=dict(parse_overrides(pairs))
    ) as agent:
        if agent.release is None:
            log.info("waiting for the first release")
        while agent.release is None and not stop.is_set():
            with suppress(NoModelError):
                agent.wait_for_model(timeout=0.5)
        if replay and not stop.is_set():
            data = read_data(replay, label=label, layout=agent.schema.layout)
            console.tell_about(data)
            answered = sum(map(len, replaying.replay(agent, data.train, rate, stop)))
            log.info("replayed %d samples", answered)
        stop.wait()


@main.command()
@click.argument("folder", metavar="DIR", type=console.PATH)
@console.json_option
def status(folder: Path, as_json: bool) -> None:
    """Show what the site in DIR serves, has seen and has sent."""
    from siftline_edge.status import read_status

    site = read_status(folder)
    if as_json:
        click.echo(json.dumps(site, indent=2))
        return
    link = "connected" if site["connected"] else "not connected"
    shadow = f", trying release {site['shadow']} in shadow" if site["shadow"] else ""
    drops = [f"{site[key]:,} {key.replace('_', ' ')}" for key in _DROPS if site[key]]
    up, down = format_size(site["uplink_bytes"]), format_size(site["downlink_bytes"])
    lines = [
        ("Site", site["site"]),
        ("Agent", f"running, {link}" if site["running"] else "not running"),
        ("Release", f"{site['release'] or 'none yet'}{shadow}"),
        *([("Head", _head_line(site["local_head"]))] if site["local_head"] else []),
        (
            "Samples",
            f"{site['seen']:,} seen, {site['spooled']:,} spooled, {site['waiting']:,} waiting, "
            f"{site['acknowledged']:,} acknowledged",
        ),
        *([("Private", _private_line(site))] if site["private"] else []),
        ("Dropped", ", ".join(drops) or "nothing"),
        ("Link", f"{up} up, {down} down"),
        ("Budget", site["budget"]),
        *(("Problem", problem) for problem in site["problems"]),
    ]
    for name, value in lines:
        click.echo(f"{name:<9}{value}")


def _private_line(site: dict[str, Any]) -> str:
    line = f"{site['private_samples']:,} labelled samples stay here; {site['updates']:,} updates"
    return f"{line}, the last of the {site['private_trained']}" if site["private_trained"] else line


def _head_line(head: dict[str, Any]) -> str:
    line = f"{'answers' if head['answering'] else 'on trial'}, after {head['labels']:,} labels"
    if head["score"] is not None:
        line += f"; lately {head['score']:.1%} against the release's {head['release_score']:.1%}"
    return f"{line}; {head['doubt']}" if head["doubt"] else line
