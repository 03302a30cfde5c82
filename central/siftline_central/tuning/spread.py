"""Trials spread over a Dask cluster.

A Dask thread only minds a trial, which runs in a child process as it does on the coordinator. Dask
cannot end a task, and when one crashes its worker, Dask lets it crash three more.
"""

import dataclasses
import math
import queue
import time
import weakref
from contextlib import suppress
from typing import Any

import msgspec
from distributed import Client, Future

from siftline_central.tuning import worker
from siftline_central.tuning.records import Trial
from siftline_central.tuning.runners import OUT_OF_TIME, LocalRunner
from siftline_central.tuning.trials import Ground, Order
from siftline_common.errors import SiftlineError
from siftline_common.learning.settings import Recipe

_START_S = 120  # for a worker to fetch the samples and load torch


class ClusterRunner:
    """As many trials at once as the cluster has threads. Closing `client` ends them all."""

    def __init__(
        self, client: Client, ground: Ground, recipe: Recipe, module: str = worker.__name__
    ) -> None:
        self._client = client
        self.slots = max(1, sum(client.nthreads().values()))
        crew = _Crew(dataclasses.replace(ground, folder=None), recipe, module)
        try:
            # On every worker, so that the study survives the loss of any.
            self._crew = client.scatter(crew, broadcast=True, hash=False, direct=False)
        except Exception as error:  # Dask raises whatever the workers did
            raise SiftlineError(
                f"the cluster's workers cannot take the samples; each needs this version of "
                f"siftline[cluster]: {error!r}"
            ) from error
        self._running: dict[Future[Any], tuple[Order, float]] = {}
        self._ended: queue.Queue[Future[Any]] = queue.Queue()

    def start(self, order: Order) -> None:
        future = self._client.submit(_attempt, self._crew, msgspec.json.encode(order), pure=False)
        self._running[future] = order, time.monotonic()
        future.add_done_callback(self._ended.put)

    def wait(self) -> Trial:
        while True:
            due = min(self._running, key=self._deadline)
            left_s = max(0, self._deadline(due) - time.monotonic())
            try:
                future = self._ended.get(timeout=left_s if math.isfinite(left_s) else None)
            except queue.Empty:
                return self._abandon(due)
            if future in self._running:  # or it was abandoned
                order, began = self._running.pop(future)
                try:
                    return msgspec.json.decode(future.result(_START_S), type=Trial)
                except Exception as error:  # Dask raises whatever the worker did
                    reason = f"the cluster lost it: {error!r}"
                    return order.ended("failed", time.monotonic() - began, reason=reason)

    def _deadline(self, future: Future[Any]) -> float:
        order, began = self._running[future]
        left_s = math.inf if order.left_s is None else order.left_s
        return began + min(left_s, (order.limit_s or math.inf) + _START_S)

    def _abandon(self, future: Future[Any]) -> Trial:
        order, began = self._running.pop(future)
        with suppress(OSError):
            future.cancel()
        wall_s = time.monotonic() - began
        if order.left_s is not None and wall_s >= order.left_s:
            return order.ended("stopped", wall_s, reason=OUT_OF_TIME)
        return order.ended("failed", wall_s, reason="its worker fell silent")


class _Crew:
    """A worker's children. They end when Dask drops it, which it does when the client is gone."""

    def __init__(self, ground: Ground, recipe: Recipe, module: str) -> None:
        self.arguments = ground, recipe, module
        self.idle: list[LocalRunner] = []
        weakref.finalize(self, _dismiss, self.idle)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Crew, self.arguments


def _dismiss(runners: list[LocalRunner]) -> None:
    for runner in runners:
        runner.close()


def _attempt(crew: _Crew, order: bytes) -> bytes:
    try:
        runner = crew.idle.pop()
    except IndexError:
        runner = LocalRunner(*crew.arguments)
    try:
        runner.start(msgspec.json.decode(order, type=Order))
        return msgspec.json.encode(runner.wait())
    finally:
        crew.idle.append(runner)
