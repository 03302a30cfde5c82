"""What a run leaves in its folder, and says in the terminal."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from siftline_common.units import format_size
from siftline_sim import engine
from siftline_sim.pages import counted
from siftline_sim.report import write_report
from siftline_sim.results import Outcome, Result

_COUNTED = {
    "drift": "drift alarm",
    "retrain": "retrain",
    "reject": "rejection",
    "recall": "recall",
    "rollback": "rollback",
}


def write_outcome(outcome: Outcome, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    result = msgspec.json.format(msgspec.json.encode(outcome.result))
    (out / "result.json").write_bytes(result + b"\n")
    (out / "model.onnx").write_bytes(outcome.model)
    write_report(outcome, out / "report.html")


def summary(result: Result) -> str:
    lines = []
    if result.accuracy is not None:
        lines.append(
            ("Test accuracy", f"{result.initial_accuracy:.2%} before, {result.accuracy:.2%} after")
        )
    if result.stream_accuracy is not None:
        never = f"{result.initial_stream_accuracy:.2%} without updates"
        lines.append(("Stream accuracy", f"{result.stream_accuracy:.2%}, against {never}"))
    scores = {"the test data": result.score, "the stream": result.stream_score}
    scored = [f"{score:.2%} on {where}" for where, score in scores.items() if score is not None]
    if result.metric != "accuracy" and scored:
        lines.append(("Metric", f"{result.metric}: {', '.join(scored)}"))
    releases, sites = counted(result.releases, "release"), counted(len(result.sites), "site")
    up, down, everything = result.uplink_bytes, result.downlink_bytes, result.everything_bytes
    lines += [
        ("Samples sent", f"{result.samples_sent:,} of {result.samples_seen:,}"),
        ("Uplink", f"{format_size(up)}, against {format_size(everything)} for sending everything"),
        ("Downlink", f"{format_size(down)}, for {releases} to {sites}"),
        (
            "Both directions",
            f"{format_size(up + down)}, {(up + down) / everything:.0%} of sending everything",
        ),
    ]
    counts = (counted(result.count(kind), name) for kind, name in _COUNTED.items())
    lines.append(("Decisions", ", ".join(counts)))
    if rejections := [each for each in result.decisions if each.kind == "reject"]:
        lines.append(("Last rejection", rejections[-1].reason))
    if not result.retrains:
        lines.append(("Note", "nothing was retrained; the report says why, and --rounds forces it"))
    if behind := [site.name for site in result.sites if site.release != result.release]:
        lines.append(("Note", f"the uplink ran out before the last release at {', '.join(behind)}"))
    return "\n".join(f"{name:<17}{value}" for name, value in lines)


@contextmanager
def progress_bar(title: str) -> Iterator[engine.Progress]:
    doing = TextColumn("{task.fields[doing]}", markup=False)
    columns = TextColumn("{task.description}", markup=False), BarColumn(24), TaskProgressColumn()
    with Progress(
        *columns, TimeElapsedColumn(), doing, console=Console(stderr=True), refresh_per_second=2
    ) as bar:
        task = bar.add_task(title, total=1, doing="")
        yield lambda done, doing: bar.update(task, completed=done, doing=doing)
