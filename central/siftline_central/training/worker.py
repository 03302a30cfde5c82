"""The training worker: a process that takes jobs on stdin and answers on stdout."""

import sys
import traceback
from contextlib import closing
from pathlib import Path

from siftline_central.jobs import Job, JobFailed, JobResult
from siftline_central.store.database import Store
from siftline_central.store.records import Trained
from siftline_common.children import Parent
from siftline_common.database import naming_failures
from siftline_common.errors import SiftlineError


def main(path: Path) -> None:
    parent: Parent[Job] = Parent(Job)
    # Torch takes seconds to load, and the worker must be able to end with its parent meanwhile.
    from siftline_central.training.attempts import attempt

    for job in parent.requests():
        result: JobResult
        try:
            with naming_failures(path), closing(Store(path)) as store:
                result = attempt(store, job, parent.reply)
                if isinstance(result, Trained):
                    result = store.history.lightened(result)
        except SiftlineError as error:
            result = JobFailed.of(error)
        except Exception as error:
            traceback.print_exc()
            result = JobFailed(f"{type(error).__name__}: {error}")
        parent.reply(result)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
