"""Where trials run. A trial that fails, crashes or hangs costs only itself."""

import math
import queue
import shutil
import signal
import tempfile
import time
from pathlib import Path
from typing import Protocol

from siftline_central.tuning import worker
from siftline_central.tuning.records import Trial
from siftline_central.tuning.trials import Ground, Order
from siftline_common.children import Child
from siftline_common.learning.settings import Recipe

OUT_OF_TIME = "the study's budget ran out"


class Runner(Protocol):
    @property
    def slots(self) -> int:
        """How many trials may be under way at once."""

    def start(self, order: Order) -> None: ...

    def wait(self) -> Trial:
        """The next of the started trials to end."""


class LocalRunner:
    """One trial at a time, in a child process that runs `module`, and is replaced when it is lost.

    The child ends when this process does, however that ends.
    """

    slots = 1

    def __init__(self, ground: Ground, recipe: Recipe, module: str = worker.__name__) -> None:
        self._ground, self._recipe, self._module = ground, recipe, module
        self._orders: list[Order] = []
        self._child: Child | None = None
        self._replies: queue.Queue[Trial | bool | None] = queue.Queue()

    def start(self, order: Order) -> None:
        self._orders.append(order)

    def wait(self) -> Trial:
        order, began = self._orders.pop(0), time.monotonic()
        budget_ends = deadline = began + (math.inf if order.left_s is None else order.left_s)
        try:
            child = self._ready(deadline)
            child.send(order)
            deadline = min(deadline, time.monotonic() + (order.limit_s or math.inf))
            reply = self._reply(deadline)
        except queue.Empty:
            self.close()
            if deadline == budget_ends:
                return order.ended("stopped", time.monotonic() - began, reason=OUT_OF_TIME)
            reason = f"it ran away, and was ended after {order.limit_s:.3g} s"
            return order.ended("failed", time.monotonic() - began, reason=reason)
        if isinstance(reply, Trial):
            return reply
        self.close()
        return order.ended("failed", time.monotonic() - began, reason=_death(child.exit_code))

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.close()

    def _ready(self, deadline: float) -> Child:
        if self._child and self._child.exit_code is None:
            return self._child
        self.close()
        folder = Path(tempfile.mkdtemp(prefix="siftline-trials-"))
        try:
            worker.hand_over(folder, self._ground, self._recipe)
            self._replies = queue.Queue()  # a lost child's last words must not be heard
            self._child = Child(self._module, [str(folder)], Trial | bool, self._replies.put)
            if self._reply(deadline) is None:
                self._replies.put(None)  # the trial will hear that the child is gone
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        return self._child

    def _reply(self, deadline: float) -> Trial | bool | None:
        left_s = max(0, deadline - time.monotonic())
        return self._replies.get(timeout=left_s if math.isfinite(left_s) else None)


def _death(exit_code: int | None) -> str:
    if exit_code == -signal.SIGKILL:
        return "its process was killed, perhaps for want of memory"
    return f"its process ended with code {exit_code}"
