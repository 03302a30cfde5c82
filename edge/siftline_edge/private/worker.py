"""The process that does one local training: a job on stdin, and its result on stdout."""

import os
import sys
from contextlib import closing
from pathlib import Path

from siftline_common.children import Parent
from siftline_common.release.runtime import Model
from siftline_edge.private.duty import LocalJob, LocalResult
from siftline_edge.private.training import train_locally
from siftline_edge.state import open_site

_NICENESS = 10


def main(folder: Path) -> None:
    parent: Parent[LocalJob] = Parent(LocalJob)
    os.nice(_NICENESS)
    job = next(parent.requests())
    try:
        with closing(open_site(folder, None)) as database:
            result = train_locally(database, job, Model)
    except Exception as error:
        result = LocalResult(failure=f"{type(error).__name__}: {error}")
    parent.reply(result)
    os._exit(0)  # the thread that listens to the parent still blocks on its pipe


if __name__ == "__main__":
    main(Path(sys.argv[1]))
