"""Feeding a data set to an agent, as if it were the site's traffic."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path

from siftline_common import console
from siftline_common.errors import InputError
from siftline_common.samples.readers import read_data
from siftline_edge.sources.feed import Feed, UnsuitableError

log = logging.getLogger(__name__)
_BATCH_S = 0.1
_SUFFIXES = (".npz", *(f".{kind}{gz}" for kind in ("csv", "tsv", "svm") for gz in ("", ".gz")))


@dataclass(frozen=True)
class Replay:
    """Answers the training part of the data at `path`, in order and with its labels."""

    path: Path
    label_column: str | None
    rate_per_s: float | None

    def __post_init__(self) -> None:
        if not (self.path.is_dir() or self.path.name.lower().endswith(_SUFFIXES)):
            raise InputError(
                f"--replay {self.path}: give a folder of images, or an .npz, .csv, .tsv or .svm "
                "file; a video goes with --video"
            )

    def run(self, feed: Feed) -> None:
        try:
            data = read_data(self.path, label=self.label_column, layout=feed.layout)
        except InputError as error:
            raise UnsuitableError(str(error)) from None
        console.tell_about(data)
        rate, step = self.rate_per_s, feed.batch_samples
        step = max(1, int(min(step, rate * _BATCH_S))) if rate else step
        began = time.monotonic()
        for start in range(0, len(data.train), step):
            feed.stop.wait(began + start / rate - time.monotonic() if rate else 0)
            rows = slice(start, start + step)
            feed.predict_batch(data.train.inputs[rows], data.train.labels[rows])
            feed.flush()
        log.info("replayed %d samples", len(data.train))
