"""The `siftline-edge` command. Heavy imports wait for the subcommand that needs them."""

import json
import logging
import os
import sys
from pathlib import Path
from typing import Any

import click

from siftline_common import console
from siftline_common.errors import InputError
from siftline_common.units import format_size

log = logging.getLogger(__name__)
_DROPS = (
    "evicted",
    "refused",
    "overflowed",
    "damaged",
    "never_labelled",
    "labels_expired",
    "bad_messages",
)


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
@click.option("--watch", metavar="FOLDER", multiple=True, help="Answer its files. Repeats.")
@click.option(
    "--watch-labels",
    is_flag=True,
    default=None,
    help="A watched file in a subfolder that is named like a class has that label.",
)
@click.option("--http", metavar="HOST:PORT", help="Serve POST /predict and POST /label.")
@click.option("--video", metavar="FILE_OR_URL", multiple=True, help="Answer its frames. Repeats.")
@click.option(
    "--fps",
    type=float,
    metavar="N",
    help="Frames to take from a second of video.  [default: all; 1 for images from a live stream]",
)
@click.option("--topic", metavar="TOPIC", multiple=True, help="Answer its messages. Repeats.")
@click.option(
    "--local-broker",
    metavar="URL",
    help="For --topic and --predictions-topic.  [default: mqtt://127.0.0.1:1883]",
)
@click.option("--source", metavar="FILE.py:OBJECT", multiple=True, help="Your own input. Repeats.")
@click.option("--predictions", metavar="FILE", help="Append each answer as JSON; - is stdout.")
@click.option("--predictions-topic", metavar="TOPIC", help="Publish each answer as JSON.")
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
    **input_options: Any,
) -> None:
    """Run the agent that lives in DIR, until Ctrl-C or SIGTERM.

    Any inputs may be combined. All but --replay may also stand in DIR/agent.toml.
    """
    stop = console.stop_on_signal()
    from siftline_common.config import parse_overrides
    from siftline_edge.agent import Agent
    from siftline_edge.replay import Replay
    from siftline_edge.sources.choice import choose_inputs
    from siftline_edge.sources.runner import Runner

    if replay is None and (rate or label):
        raise InputError("--rate and --label go with --replay")
    console.start_logging()
    settings = dict(parse_overrides(pairs))
    settings |= {key: value for key, value in input_options.items() if value not in (None, ())}
    inputs = choose_inputs(folder, invite, settings)
    if replay:
        inputs.sources["replay"] = Replay(replay, label, rate)
    with Agent.open(folder, invite, selector=selector, private=private, settings=settings) as agent:
        if agent.release is None:
            log.info("waiting for the first release")
        runner = Runner(folder, agent, inputs, stop)
        runner.run()
    if runner.stuck:  # Python's own exit can hang or crash on a thread that is inside a library
        os._exit(0)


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
        *(("Input", _input_line(name, counts)) for name, counts in site["inputs"].items()),
        ("Dropped", ", ".join(drops) or "nothing"),
        ("Link", f"{up} up, {down} down"),
        ("Budget", site["budget"]),
        *(("Problem", problem) for problem in site["problems"]),
    ]
    for name, value in lines:
        click.echo(f"{name:<9}{value}")


@main.command()
@click.argument("folder", metavar="DIR", type=console.PATH)
@click.option("--invite", type=console.PATH, metavar="FILE", help="To check before a first start.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 3600, min_open=True),
    default=5,
    show_default=True,
    metavar="SECONDS",
    help="For each check.",
)
@console.json_option
def doctor(folder: Path, invite: Path | None, timeout: float, as_json: bool) -> None:
    """Check broker, credentials, coordinator, clock, disk and model. Exits 1 if one fails."""
    import msgspec

    from siftline_edge.doctor import examine

    findings = examine(folder, invite, timeout)
    healthy = all(finding.result != "failed" for finding in findings)
    if as_json:
        click.echo(json.dumps({"ok": healthy, "checks": msgspec.to_builtins(findings)}, indent=2))
    for finding in [] if as_json else findings:
        click.echo(f"{finding.result:<9}{finding.check}: {finding.detail}")
        if finding.advice:
            click.echo(f"{'':<9}{finding.advice}")
    sys.exit(0 if healthy else 1)


def _input_line(name: str, counts: dict[str, Any]) -> str:
    others = [f"{counts[key]:,} {key}" for key in ("labels", "rejected", "dropped") if counts[key]]
    line = ", ".join([f"{name}: {counts['state']}", f"{counts['answered']:,} answered", *others])
    return f"{line}; last rejected: {counts['last_rejection']}" if counts["rejected"] else line


def _private_line(site: dict[str, Any]) -> str:
    line = f"{site['private_samples']:,} labelled samples stay here; updates: {site['updates']:,}"
    return f"{line}, the last of the {site['private_trained']}" if site["private_trained"] else line


def _head_line(head: dict[str, Any]) -> str:
    line = f"{'answers' if head['answering'] else 'on trial'}, after {head['labels']:,} labels"
    if head["score"] is not None:
        line += f"; lately {head['score']:.1%} against the release's {head['release_score']:.1%}"
    return f"{line}; {head['doubt']}" if head["doubt"] else line
