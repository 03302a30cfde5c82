"""CPU time as Siftline's clock, in this process and in the trial workers that it starts.

With one thread on an idle core it is the wall time. On a shared core it leaves out the waiting.
"""

import functools
import os
import runpy
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock


@contextmanager
def cpu_clock() -> Iterator[None]:
    from siftline_central.tuning import search

    here = Path(__file__)
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(here.parent)]))
    runner = functools.partial(search.LocalRunner, module=here.stem)
    with (
        mock.patch.object(time, "perf_counter", time.process_time),
        mock.patch.object(search, "LocalRunner", runner),
        mock.patch.dict(os.environ, PYTHONPATH=path),
    ):
        yield


if __name__ == "__main__":
    time.perf_counter = time.process_time
    runpy.run_module("siftline_central.tuning.worker", run_name="__main__")
