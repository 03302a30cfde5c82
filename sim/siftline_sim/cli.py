"""The `siftline-sim` command. Heavy imports wait for the subcommand that needs them."""

import logging
import resource
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from siftline_common import console
from siftline_common.errors import InputError
from siftline_common.plugins import relative_to
from siftline_common.site_settings import SELECTORS

if TYPE_CHECKING:
    from siftline_common.samples.readers import Data
    from siftline_sim.plan import Plan
    from siftline_sim.scenario import Scenario

Options = list[tuple[str, Any]]
OUT = click.Path(file_okay=False, path_type=Path)
FRACTION = click.FloatRange(0, 1)
_SETTINGS = {
    "broker": "broker.url",
    "policy": "retraining.policy",
    "model": "model.name",
    "weights": "model.weights",
    "classes": "model.classes",
    "cluster": "tuning.cluster",
}


def _from_here(name: str) -> str:
    """`module:object` may name a module in the current folder."""
    return relative_to(Path(), name)


def scenario_options(*, repeat: bool) -> Callable[[console.Function], console.Function]:
    """With `repeat`, the selector and the limits may be given several times."""
    return console.options(
        click.argument("file", metavar="[SCENARIO.toml]", required=False, type=console.PATH),
        click.option("--data", metavar="DATA", help="An image folder, a .npz file or a table."),
        click.option("--test", metavar="DATA", help="Test data, if DATA has none."),
        click.option("--out", required=True, type=OUT, metavar="DIR", help="Where results go."),
        console.table_options,
        click.option("--sites", type=int, metavar="N", help="[default: 4, or those in DATA]"),
        click.option(
            "--private",
            multiple=True,
            metavar="SITE",
            help='A site that sends updates and no samples, or "all". Repeats.',
        ),
        click.option(
            "--skew",
            type=float,
            metavar="ALPHA",
            help="Uneven classes at the sites; 0.3 is strong, 100 is nearly even.",
        ),
        click.option(
            "--initial",
            type=int,
            metavar="N",
            help="Labelled samples to start from.  [default: a fifth, 1,000 at most]",
        ),
        click.option(
            "--rounds",
            type=int,
            metavar="N",
            help="Retrain at N even intervals.  [default: by the retraining policy]",
        ),
        click.option("--seed", type=int, metavar="N", help="[default: 0]"),
        click.option("--live", is_flag=True, default=None, help="Run real processes over MQTT."),
        click.option("--broker", metavar="URL", help="With --live.  [default: the embedded one]"),
        click.option(
            "--share",
            type=FRACTION,
            multiple=repeat,
            metavar="F",
            help="The most samples to send, as a fraction of the stream.",
        ),
        click.option(
            "--uplink",
            multiple=repeat,
            metavar="SIZE",
            help="The most bytes that all sites may send in the run.",
        ),
        click.option("--budget", multiple=repeat, metavar="RATE", help="A rate for each site."),
        click.option(
            "--selector",
            type=_from_here,
            multiple=repeat,
            metavar="NAME",
            help=f"{', '.join(SELECTORS)}, or file.py:object.",
        ),
        click.option(
            "--duration", metavar="TIME", help="How long the stream lasts.  [default: 1day]"
        ),
        click.option(
            "--labels",
            type=click.Choice(["site", "central"]),
            help="Where labels are given.  [default: site]",
        ),
        click.option(
            "--label-noise", type=FRACTION, metavar="F", help="The share of wrong labels."
        ),
        click.option("--label-delay", metavar="TIME", help="How late labels come."),
        console.model_options,
        console.metric_option,
        click.option(
            "--policy",
            metavar="NAME",
            help="auto, cara-t, cara-ct, cara-p, on-drift, periodic, never, or file.py:object.",
        ),
        console.set_option,
    )


@click.group(cls=console.Commands)
@click.version_option(package_name="siftline")
def main() -> None:
    """Simulate a fleet on your data, and measure accuracy against bytes."""
    logging.disable(logging.CRITICAL)  # the cores would log every simulated fault
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that scratch files are removed
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # each site keeps three files open
    wanted = max(soft, 8192)
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


@main.command()
@scenario_options(repeat=False)
def run(file: Path | None, out: Path, **given: Any) -> None:
    """Run one scenario. Writes report.html, result.json and model.onnx."""
    from siftline_sim.plan import make_plan
    from siftline_sim.scenario import load_scenario

    scenario = load_scenario(file, _options(given))
    data = _read(scenario)
    _run(scenario, make_plan(data.train, scenario), data, out)


@main.command()
@scenario_options(repeat=True)
@click.option(
    "--seeds",
    type=click.IntRange(1),
    default=3,
    show_default=True,
    metavar="N",
    help="Seeds for each arm.",
)
@click.option(
    "--fedavg",
    type=click.IntRange(1, 1000),
    multiple=True,
    metavar="EPOCHS",
    help="Add stock Flower FedAvg with so many local epochs as an arm. Repeats.",
)
@click.option("--cluster", metavar="ADDRESS", help="A Dask scheduler to spread the runs over.")
def compare(
    file: Path | None, out: Path, seeds: int, fedavg: tuple[int, ...], **given: Any
) -> None:
    """Compare selectors and budgets on the same splits. Writes report.html and results.csv.

    --selector, --share, --uplink and --budget repeat, and every pairing is an arm. Without
    --selector, the arms are the scenario's selector, by default auto, and random.
    """
    from rich.console import Console

    from siftline_sim.plan import make_plan
    from siftline_sim.scenario import LIMITS, Baseline, load_scenario

    selectors = [[("selector", name)] for name in given.pop("selector")]
    limits = [[(limit, value)] for limit in LIMITS for value in given.pop(limit)]
    scenarios = [
        load_scenario(file, _options(given) + selector + limit)
        for limit in limits or [[]]
        for selector in selectors or [[], [("selector", "random")]]
    ]
    arms = {f"{scenario.selector_name}, {scenario.limit}": scenario for scenario in scenarios}
    baselines = [Baseline.beside(scenarios[0], epochs) for epochs in fedavg]
    arms |= {baseline.title: baseline for baseline in baselines}
    data = _read(scenarios[0])
    sites = len(make_plan(data.train, scenarios[0]).names)
    for scenario in arms.values():
        scenario.settings(sites)  # a mistake in the last arm should not wait for all the others
    out.mkdir(parents=True, exist_ok=True)

    from siftline_sim.arms import run_arms
    from siftline_sim.comparison import comparison_table, write_comparison

    results = run_arms(arms, seeds, data)
    Console().print(comparison_table(write_comparison(results, out)))
    click.echo(f"Report: {out / 'report.html'}")


@main.command()
@click.option(
    "--out", type=OUT, default="demo", show_default=True, metavar="DIR", help="Where results go."
)
@click.option(
    "--watch",
    is_flag=True,
    help="Keep a drifting fleet running behind the dashboard, until Ctrl-C. Writes no report.",
)
@click.option("--http", metavar="HOST:PORT", help="With --watch: where to serve the dashboard.")
def demo(out: Path, watch: bool, http: str | None) -> None:
    """Have three simulated cameras teach one model, as live processes."""
    if watch:
        _watch(http)
        return
    if http:
        raise InputError("--http goes with --watch")
    from siftline_sim.demo import demo_run

    click.echo(
        "A model has seen handwritten digits in a studio only. Three sites now film digits with a\n"
        "tilted, a dim and a glaring camera. The test is on digits that no site sees.\n"
        "To see such a fleet in the dashboard, run `siftline-sim demo --watch`.\n"
    )
    _run(*demo_run(), out.absolute())


@main.command()
@click.argument("kind", type=click.Choice(["photos", "telemetry"]))
@click.option("--out", required=True, type=OUT, metavar="DIR", help="A new or empty folder.")
def practice(kind: str, out: Path) -> None:
    """Write made-up data for a tutorial."""
    from siftline_sim.practice import write_photos, write_telemetry

    if out.exists() and any(out.iterdir()):
        raise InputError(f"{out} is not empty; choose a new folder")
    (write_photos if kind == "photos" else write_telemetry)(out)
    click.echo(f"Wrote {kind} to {out}")


def _watch(http: str | None) -> None:
    from siftline_common.web_guard import parse_address

    address = parse_address(http) if http else None
    click.echo("Training the first release on digits from a studio…")
    stop = console.stop_on_signal()
    from siftline_sim.watch import CHANGE_EVERY_S, FIRST_CHANGE_S, watch

    with tempfile.TemporaryDirectory(prefix="siftline-") as scratch:

        def ready(link: str) -> None:
            click.echo(
                f"Three sites film digits. A camera changes after {FIRST_CHANGE_S:.0f} s, and "
                f"another every {CHANGE_EVERY_S:.0f} s.\n"
                "The yard has no labels, so its samples wait for you on the Labelling page.\n"
                f"Ctrl-C ends the demo, and removes its project, {Path(scratch, 'project')}.\n\n"
                f"Dashboard: {link}\n"
            )
            logging.disable(logging.NOTSET)
            console.start_logging()

        watch(Path(scratch), address, stop, ready)


def _options(given: dict[str, Any]) -> Options:
    from siftline_common.config import parse_overrides

    named = [
        (_SETTINGS.get(key, key), value)
        for key, value in given.items()
        if key not in ("pairs", "metric") and value not in (None, ())
    ]
    if given["policy"] and given["rounds"] is not None:
        raise InputError("--rounds takes the place of the policy; give only one of them")
    return named + console.metric_overrides(given["metric"]) + parse_overrides(given["pairs"])


def _read(scenario: "Scenario") -> "Data":
    from siftline_sim.plan import read_scenario_data

    data = read_scenario_data(scenario)
    console.tell_about(data)
    return data


def _run(scenario: "Scenario", plan: "Plan", data: "Data", out: Path) -> None:
    from siftline_central.config import suited

    settings, _ = scenario.settings(len(plan.names))  # refuse a mistake before torch is loaded
    suited(settings, plan.initial.layout)
    out.mkdir(parents=True, exist_ok=True)

    from siftline_sim.engine import simulate
    from siftline_sim.output import progress_bar, summary, write_outcome

    with progress_bar("Simulating") as progress:
        outcome = simulate(scenario, plan, data, progress)
    write_outcome(outcome, out)
    click.echo(summary(outcome.result))
    click.echo(f"Report: {out / 'report.html'}")
