"""A watched folder. Its files are only ever read.

A file is read once it has stood still from one look to the next. If it is not whole, it is tried
again whenever it changes, and counts as rejected only after it has stood still for a long while.
Times are this machine's monotonic ones, because a file server's clock may be anything.
"""

import json
import logging
import math
import os
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from siftline_common.errors import InputError
from siftline_common.samples.labels import label_text, respelled
from siftline_common.schema import Array
from siftline_common.units import format_size, parse_duration
from siftline_edge.settings import AgentSettings
from siftline_edge.sources import contents
from siftline_edge.sources.feed import Feed, id_for
from siftline_edge.sources.ledger import (
    UNFINISHED,
    Entry,
    Ledger,
    Stamp,
    ledger_path,
    open_ledger,
    stamp_of,
)
from siftline_edge.sources.scanner import Scanner

log = logging.getLogger(__name__)
LABELS_FOLDER = "_labels/"
MAX_FILE_BYTES = 256_000_000
_POLL_S = 0.1
_RESTLESS_S = 0.5  # a file that never stands still, as a camera's one name, is tried this often
_BATCH_S = 0.25
_READ_REST = 10  # a large table that keeps growing is read a tenth of the time at most
_MOST_WAITING = 200_000
_LINES = (".csv", ".tsv", ".svm")


@dataclass(frozen=True)
class WatchedFolder:
    """A file's id is `id_prefix` and its path below `root`."""

    root: Path
    id_prefix: str
    ledger: Path
    settings: AgentSettings

    def run(self, feed: Feed) -> None:
        with open_ledger(self.ledger) as ledger:
            watch = _Watch(self, ledger, feed)
            log.info("watching %s", self.root)
            while True:
                watch.turn()
                feed.stop.wait(_POLL_S)
                feed.check_stop()


def watch_all(roots: list[Path], state: Path, settings: AgentSettings) -> list[WatchedFolder]:
    """With several folders, ids start where their paths part, so that no two files share one."""
    places = {Path(os.path.normpath(root.absolute())): root for root in roots}
    common = Path(os.path.commonpath(list(places)))
    watched = []
    for place, root in places.items():
        ledger = ledger_path(state, str(place.resolve()))
        # One that has been watched before may be a share that is mounted late.
        if not (root.is_dir() or ledger.exists()):
            raise InputError(f"watch {root}: there is no such folder")
        if outer := next((places[p] for p in place.parents if p in places), None):
            raise InputError(f"watch {root}: it is inside {outer}, whose subfolders are watched")
        prefix = "" if place == common else f"{place.relative_to(common)}/"
        watched.append(WatchedFolder(root, prefix, ledger, settings))
    return watched


@dataclass(slots=True)
class _Waiting:
    stamp: Stamp
    still_since: float
    restless_since: float
    tried: bool = False  # with this stamp
    rest_until: float = 0.0
    unreadable_since: float = math.inf
    failed: bool = False  # and counted as rejected, though it is still tried


class _Watch:
    def __init__(self, folder: WatchedFolder, ledger: Ledger, feed: Feed) -> None:
        self._folder = folder
        self._ledger = ledger
        self._feed = feed
        self._layout = feed.layout
        self._suffixes = contents.suffixes_for(self._layout)
        self._patience_s = parse_duration(folder.settings.watch_patience)
        self._scanner = Scanner(folder.root, ledger, self._notice, feed.check_stop)
        self._waiting: dict[str, _Waiting] = {}
        self._batch: list[tuple[str, Entry, Array, object]] = []  # files of one sample each
        self._batch_due = 0.0
        self._told_of_strays = False

    def turn(self) -> None:
        # Oldest first, and labels after the samples that they may be for.
        for name in sorted(
            self._waiting, key=lambda n: (n.startswith(LABELS_FOLDER), self._waiting[n].stamp[1], n)
        ):
            self._feed.check_stop()
            self._consider(name, self._waiting[name])
            if len(self._batch) >= self._feed.batch_samples or time.monotonic() > self._batch_due:
                self._answer_batch()
        self._answer_batch()
        self._scanner.poll()
        self._feed.problem(self._ledger.save() or self._scanner.trouble)

    def _suffix(self, name: str) -> str:
        lower = name.lower()
        wanted = contents.TABLES if name.startswith(LABELS_FOLDER) else self._suffixes
        return next((suffix for suffix in wanted if lower.endswith(suffix)), "")

    def _notice(self, name: str, stamp: Stamp) -> bool:
        if not self._suffix(name):
            if not self._told_of_strays:
                kinds = " ".join(self._suffixes)
                log.info("%s: left out, like any file that is none of %s", ascii(name), kinds)
            self._told_of_strays = True
        elif name not in self._waiting and self._ledger.get(name).stamp != stamp:
            if len(self._waiting) >= _MOST_WAITING:
                return False
            now = time.monotonic()
            self._waiting[name] = _Waiting(stamp, now, now)
        return True

    def _consider(self, name: str, file: _Waiting) -> None:
        began = time.monotonic()
        if began < file.rest_until:
            return
        try:
            stamp = self._scanner.stamp(name)
            if stamp is None:
                del self._waiting[name]
                return
            if stamp != file.stamp:
                file.stamp, file.still_since, file.tried = stamp, began, False
                if began < file.restless_since + _RESTLESS_S:
                    return
            last_try = began >= file.still_since + self._patience_s
            if last_try or not file.tried:
                self._try(name, file, last_try)
                file.restless_since = now = time.monotonic()
                file.rest_until = now + _READ_REST * (now - began)
        except OSError as error:  # it may mend without changing, so it is never given up
            if began >= file.still_since + self._patience_s and not file.failed:
                self._feed.reject(f"{name}: {error.strerror}")
                file.failed = True
            file.rest_until = began + (self._patience_s if file.failed else _RESTLESS_S)

    def _try(self, name: str, file: _Waiting, last_try: bool) -> None:
        earlier = self._ledger.get(name)
        try:
            content = self._read(name, file.stamp)
            if content is None:
                return
            file.tried = True
            whole = content if last_try else _safe_part(content, self._suffix(name))
            if last_try and not content:
                raise InputError("the file is empty")
            if whole:
                self._take(name, whole, file.stamp if whole == content else UNFINISHED, earlier)
            if not content or whole != content:
                file.unreadable_since, file.failed = math.inf, False
                return
        except InputError as error:
            file.tried, now = True, time.monotonic()
            file.unreadable_since = min(file.unreadable_since, now)
            # A log with a bad line may never stand still.
            overdue = (
                self._suffix(name) in _LINES and now > file.unreadable_since + self._patience_s
            )
            if (last_try or overdue) and not file.failed:
                self._feed.reject(f"{name}: {error}")
                file.failed = True
            if not last_try:
                return
            self._ledger.put(name, earlier._replace(stamp=file.stamp))
        del self._waiting[name]
        self._scanner.follow(name, file.stamp)

    def _read(self, name: str, stamp: Stamp) -> bytes | None:
        """None if it changed meanwhile, unless lines were appended."""
        if stamp[0] > MAX_FILE_BYTES:
            raise InputError(f"the file is over the limit of {format_size(MAX_FILE_BYTES)}")
        with open(f"{self._folder.root}/{name}", "rb") as file:  # noqa: PTH123
            content = file.read(stamp[0])
            after = stamp_of(os.fstat(file.fileno()))
        grown = after[0] > stamp[0] and self._suffix(name) in _LINES
        return content if len(content) == stamp[0] and (after == stamp or grown) else None

    def _take(self, name: str, content: bytes, stamp: Stamp, earlier: Entry) -> None:
        """Answers what is new in `content`. A file that was only touched or copied has nothing."""
        suffix, id_column = self._suffix(name), self._folder.settings.id_column
        continues = zlib.crc32(memoryview(content)[: earlier.taken_bytes]) == earlier.checksum
        if continues and len(content) == earlier.taken_bytes and earlier.stamp != UNFINISHED:
            self._ledger.put(name, earlier._replace(stamp=stamp))
            return
        done = earlier.samples if continues else 0
        entry = Entry(stamp, len(content), zlib.crc32(content))
        if name.startswith(LABELS_FOLDER):
            pairs = contents.read_labels(content, suffix, self._layout, id_column)
            self._answer_batch()
            self._feed.label_from(name, pairs[done:])
            self._ledger.put(name, entry._replace(samples=len(pairs)))
            return
        samples = contents.read_samples(content, suffix, self._layout, id_column)
        if not samples.single:
            self._answer_rows(name, samples, entry, done)
        elif done:
            self._ledger.put(name, entry._replace(samples=1))
        else:
            if not self._batch:
                self._batch_due = time.monotonic() + _BATCH_S
            self._batch.append((name, entry._replace(samples=1), samples.inputs, self._label(name)))

    def _label(self, name: str) -> str | None:
        """Only a class that the release has, so that a folder of dates never becomes one."""
        if not (self._folder.settings.watch_labels and "/" in name):
            return None
        classes = self._feed.agent.schema.classes
        (label,) = respelled([label_text(name.partition("/")[0][:200])], classes)
        return label if label in classes else None

    def _answer_rows(self, name: str, samples: contents.Samples, entry: Entry, done: int) -> None:
        self._answer_batch()
        count, step = len(samples.inputs), self._feed.batch_samples
        whole_id, label = self._folder.id_prefix + name, self._label(name)
        for start in range(done, count, step):
            rows = range(start, min(start + step, count))
            own = samples.ids
            self._feed.predict_batch(
                samples.inputs[start : rows.stop],
                [(samples.labels and samples.labels[row]) or label for row in rows],
                ids=[id_for(str((own and own[row]) or f"{whole_id}#{row + 1}")) for row in rows],
            )
            self._feed.flush()
            self._ledger.put(name, entry._replace(stamp=UNFINISHED, samples=rows.stop))
            self._ledger.save()
        self._ledger.put(name, entry._replace(samples=max(count, done)))

    def _answer_batch(self) -> None:
        if not self._batch:
            return
        (names, entries, inputs, labels), self._batch = zip(*self._batch, strict=True), []
        ids = [id_for(self._folder.id_prefix + name) for name in names]
        self._feed.predict_batch(np.concatenate(inputs), labels, ids=ids)
        self._feed.flush()  # in this order, a crash repeats a batch and never loses one
        for name, entry in zip(names, entries, strict=True):
            self._ledger.put(name, entry)
        self._ledger.save()


def _safe_part(content: bytes, suffix: str) -> bytes:
    """What can be taken from a file whose writer may only have paused."""
    if contents.may_be_unwritten(content):
        return b""
    if suffix not in _LINES:
        return content
    newline = "\n".encode(_without_mark(json.detect_encoding(content), content))
    return content[: content.rfind(newline) + len(newline)] if newline in content else b""


def _without_mark(encoding: str, content: bytes) -> str:
    if encoding in ("utf-16", "utf-32"):
        return f"{encoding}-{'le' if content[0] == 0xFF else 'be'}"
    return encoding.removesuffix("-sig")
