"""A trial worker that trains nothing. An order's epochs say what it does instead."""

import os
import signal
import threading

from siftline_central.tuning.trials import Order
from siftline_common.children import Parent

BEHAVES, EXITS, IS_KILLED, HANGS = range(1, 5)

if __name__ == "__main__":
    parent = Parent(Order)
    parent.reply(True)
    for order in parent.requests():
        if order.choice.epochs == EXITS:
            os._exit(3)
        if order.choice.epochs == IS_KILLED:
            os.kill(os.getpid(), signal.SIGKILL)
        if order.choice.epochs == HANGS:
            threading.Event().wait()
        parent.reply(order.ended("done", 0.0, reason=str(os.getpid())))
