"""Feeding a data set to an agent, as if it were the site's traffic."""

import threading
import time
from collections.abc import Iterator

from siftline_common.samples.readers import Dataset
from siftline_common.schema import sample_bytes
from siftline_edge.agent import Agent
from siftline_edge.predictor import Answer

_BATCH_BYTES = 1_000_000
_BATCH_SAMPLES = 1024
_BATCH_S = 0.1


def replay(
    agent: Agent, data: Dataset, rate_per_s: float | None, stop: threading.Event
) -> Iterator[list[Answer]]:
    """Answer `data` in order, with its labels, until it ends or `stop` is set."""
    step = min(_BATCH_SAMPLES, _BATCH_BYTES // sample_bytes(data.layout))
    step = max(1, int(min(step, rate_per_s * _BATCH_S)) if rate_per_s else step)
    began = time.monotonic()
    for start in range(0, len(data), step):
        if stop.wait(began + start / rate_per_s - time.monotonic() if rate_per_s else 0):
            return
        rows = slice(start, start + step)
        yield agent.predict_batch(data.inputs[rows], data.labels[rows])
        agent.flush()  # a file can wait, so it never overflows the queue
