"""A site's status in Prometheus's format."""

from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector, CollectorRegistry

from siftline_edge.sources.feed import Feed

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PREFIX = "siftline_edge_"
_COUNTERS = {
    "seen": "Samples answered",
    "labelled": "Samples that got a label",
    "spooled": "Samples that earned a place in the spool",
    "acknowledged": "Samples that the coordinator has stored",
    "evicted": "Samples that better ones pushed out of the spool",
    "overflowed": "Samples answered but never scored",
    "labels_expired": "Labels for ids that were unknown",
    "uplink_bytes": "Whole MQTT packets sent",
    "downlink_bytes": "Whole MQTT packets received",
}
_GAUGES = {
    "release": "The release that serves, or 0",
    "connected": "Whether the link's broker is connected",
    "waiting": "Samples in the spool or unacknowledged",
    "problems": "Things that are wrong now; status names them",
}
_BY_INPUT = {
    "answered": "Samples that an input gave",
    "rejected": "Files and messages that an input could not use",
    "dropped": "Frames and messages that an input had no time for",
}


def render(feed: Feed) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Site(feed))
    return generate_latest(registry)


@dataclass(frozen=True)
class _Site(Collector):
    feed: Feed

    def collect(self) -> Iterator[Metric]:
        status = self.feed.agent.status()
        status["problems"] = len(status["problems"])
        for key, about in _COUNTERS.items():
            yield CounterMetricFamily(_PREFIX + key, about, status[key])
        for key, about in _GAUGES.items():
            yield GaugeMetricFamily(_PREFIX + key, about, status[key] or 0)
        for key, about in _BY_INPUT.items():
            family = CounterMetricFamily(f"{_PREFIX}input_{key}", about, labels=["input"])
            for feed in self.feed.peers:
                family.add_metric([feed.name], getattr(feed.counts, key))
            yield family
        family = CounterMetricFamily(
            f"{_PREFIX}predictions", "Answers since the start", labels=["input", "class"]
        )
        for feed in self.feed.peers:
            for name, count in list(feed.by_class.items()):
                family.add_metric([feed.name, name], count)
        yield family
