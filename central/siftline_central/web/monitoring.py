"""Prometheus metrics, and the health check."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from siftline_central.status import read_status
from siftline_central.web.routing import Answer, Folder, LastPulse

router, open_router = APIRouter(tags=["Monitoring"]), APIRouter(tags=["Monitoring"])

# A metric's name, its key in the status, and what it is. A name in _total is a counter's.
_PROJECT = (
    ("release", "release", "The release that sites should serve."),
    ("release_score", "score", "Its metric on held-out and audit samples."),
    ("pinned", "pinned", "1 if it is pinned."),
    ("training_release", "training", "The release in training, if any."),
    ("training_failed", "training_failure", "1 if the last retrain failed."),
    ("samples", "samples", "Samples in the store."),
    ("labelled_samples", "labelled_samples", "Those of them that have a label."),
    ("audit_samples", "audit_samples", "Those of them that are audit samples."),
    ("new_labels", "new_labels", "Labels since the last retrain began."),
    ("gate_lacking_labels", "gate_lacks", "Labels of audit samples that the gate lacks."),
)
_SITE = (
    ("release", "release", "The release that it serves."),
    ("last_contact_timestamp_seconds", "heard_at", "When it was last heard."),
    ("score", "score", "The project's metric, on its labels since it took its release."),
    ("drifting", "drifting", "1 while it counts as drifting."),
    ("problems", "problems", "How many problems it has."),
    ("budget_used_ratio", "budget_used", "The share of a day's budget sent in the last day."),
    ("spool_samples", "waiting", "Samples in its spool."),
    ("seen_total", "seen", "Samples that it has answered."),
    ("evicted_total", "evicted", "Samples that more valuable ones pushed out of its spool."),
    ("dropped_total", "dropped", "Samples and labels that it lost."),
    ("samples", "samples", "Samples stored from it."),
    ("uplink_bytes_total", "uplink_bytes", "Bytes from it, in whole MQTT packets."),
    ("downlink_bytes_total", "downlink_bytes", "Bytes to it."),
)


class Health(Answer):
    healthy: bool
    problem: str | None


@open_router.get("/health", responses={503: {"model": Health, "description": "It is not."}})
async def check_health(pulse: LastPulse, response: Response) -> Health:
    """Whether the coordinator is at work and connected to its broker. It needs no token."""
    problem = pulse.problem
    response.status_code = 503 if problem else 200
    return Health(healthy=not problem, problem=problem)


@router.get("/metrics", response_class=PlainTextResponse)
def read_metrics(pulse: LastPulse, folder: Folder) -> Response:
    """The project's and each site's figures, for Prometheus."""
    figures = _Figures(read_status(folder), not pulse.problem)
    return Response(generate_latest(figures), media_type="text/plain; version=0.0.4")


@dataclass
class _Figures(Collector):
    status: dict[str, Any]
    healthy: bool

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("siftline_healthy", "1 if /health finds no problem.", self.healthy)
        status = self.status | self.status["labelling"]
        status["training_failure"] = bool(status["training_failure"])
        for name, key, about in _PROJECT:
            if status[key] is not None:
                yield GaugeMetricFamily(f"siftline_{name}", about, status[key])
        for name, key, about in _SITE:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"siftline_site_{name}", about, labels=["site"])
            for site, figures in status["sites"].items():
                if figures[key] is not None and not figures["revoked"]:
                    family.add_metric([site], _number(figures[key]))
            yield family


def _number(value: str | list[str] | float) -> float:
    if isinstance(value, str):
        return datetime.fromisoformat(value).timestamp()
    return len(value) if isinstance(value, list) else value
