"""Noticing which files under a folder may be new or changed, at little cost however many there are.

It polls, because a network file system sends no events for what other machines write. There are
two ways of looking, and each rests in proportion to the time that it took:

- A glance lists the folders whose time of change has moved, and so finds new names at once.
- The sweep goes through everything, a little at a time. It finds files that were overwritten or
  deleted, and new ones where a file system does not keep its folders' times.
"""

import os
import stat
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from siftline_common.samples.folders import is_hidden
from siftline_common.schema import Array
from siftline_edge.sources.ledger import Ledger, Stamp, stamp_of

_GLANCE_REST, _SWEEP_REST = 20, 100
_SWEEP_S = 0.003
_SWEEP_PAGE = 100
_COARSE_S = 2.5  # within a tick of a file system's clock, a second change leaves no trace
_RECENT_FILES = 64
# What a disk or a file server keeps beside its users' files.
_NOT_WATCHED = {"lost+found", "system volume information", "$recycle.bin", "#recycle", "#snapshot"}


@dataclass
class _Folder:
    stamp: Stamp | None = None
    unsure_until: float = 0.0
    names: Array = field(default_factory=lambda: np.empty(0, np.int64))  # hashes, to stay small


class Scanner:
    """Names are relative to `root`. `notice` hears of files, and says if it could take note.

    `go_on` is called often, and may raise to end a long look.
    """

    def __init__(
        self,
        root: Path,
        ledger: Ledger,
        notice: Callable[[str, Stamp], bool],
        go_on: Callable[[], None],
    ) -> None:
        self._go_on = go_on
        self._root = f"{root}/"
        self._ledger = ledger
        self._notice = notice
        self._folders = {"": _Folder()}
        self._recent: dict[str, Stamp] = {}
        self._sweep = self._sweeping()
        self._glance_at = self._sweep_at = 0.0
        self._new_names_s = 0.0  # work that any way of looking would have, and so earns no rest
        self._owed_files = 0
        self._troubles: dict[str, str] = {}

    @property
    def trouble(self) -> str:
        return next(iter(self._troubles.values()), "")

    def stamp(self, name: str) -> Stamp | None:
        """None if there is no such file."""
        try:
            status = os.stat(self._root + name)  # noqa: PTH116 (a Path costs thrice the call)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return stamp_of(status) if stat.S_ISREG(status.st_mode) else None

    def follow(self, name: str, stamp: Stamp) -> None:
        """What has just changed is the likeliest to change again."""
        self._recent.pop(name, None)
        self._recent[name] = stamp
        if len(self._recent) > _RECENT_FILES:
            del self._recent[next(iter(self._recent))]
        self._owed_files += 2  # so that forgetting keeps up with any rate of files

    def poll(self) -> None:
        for name, stamp in list(self._recent.items()):
            self._check(name, stamp)
        if (began := time.monotonic()) >= self._glance_at:
            self._new_names_s = 0.0
            for prefix in list(self._folders):
                self._glance(prefix)
            self._glance_at = began + _GLANCE_REST * (time.monotonic() - began - self._new_names_s)
        if (began := time.monotonic()) >= self._sweep_at or self._owed_files:
            while next(self._sweep) and (self._owed_files or time.monotonic() < began + _SWEEP_S):
                self._owed_files = max(0, self._owed_files - _SWEEP_PAGE)
            self._owed_files = 0
            self._sweep_at = began + _SWEEP_REST * min(time.monotonic() - began, 0.6)

    def _glance(self, prefix: str, *, anyway: bool = False) -> None:
        folders = [prefix]
        while folders:
            self._go_on()
            prefix = folders.pop()
            try:
                folders += self._list(prefix, anyway)
                self._troubles.pop(prefix, None)
            except OSError as error:
                self._folders[prefix] = _Folder()
                self._troubles[prefix] = f"{error.filename or self._root}: {error.strerror}"
                if prefix and isinstance(error, FileNotFoundError | NotADirectoryError):
                    del self._folders[prefix], self._troubles[prefix]
                    # If it comes back before its parent is next listed, it must count as new.
                    if parent := self._folders.get(prefix[: prefix.rfind("/", 0, -1) + 1]):
                        parent.names, parent.stamp = _Folder().names, None

    def _list(self, prefix: str, anyway: bool) -> list[str]:
        """Returns the subfolders that are new."""
        folder, path = self._folders.setdefault(prefix, _Folder()), self._root + prefix
        stamp, now = stamp_of(os.stat(path)), time.monotonic()  # noqa: PTH116
        if stamp != folder.stamp:
            folder.stamp, folder.unsure_until = stamp, now + _COARSE_S
        elif not (anyway or folder.unsure_until):
            return []
        if now > folder.unsure_until:
            folder.unsure_until = 0.0
        with os.scandir(path) as scan:
            entries = list(scan)
        # With the inode, a file that was renamed over an old one is a new name.
        names = np.fromiter((hash((e.name, e.inode())) for e in entries), np.int64, len(entries))
        noted, subfolders = np.isin(names, folder.names), []
        listed = time.monotonic()
        for place in np.flatnonzero(~noted).tolist():
            self._go_on()
            entry, name = entries[place], prefix + entries[place].name
            if is_hidden(entry.name) or entry.name.lower() in _NOT_WATCHED:
                noted[place] = True
            elif entry.is_dir(follow_symlinks=False):
                subfolders += [] if f"{name}/" in self._folders else [f"{name}/"]
                noted[place] = True
            else:
                noted[place] = self._check(name, None)
        folder.names = names[noted]
        if not noted.all():
            folder.stamp = None
        self._new_names_s += time.monotonic() - listed
        return subfolders

    def _check(self, name: str, known: Stamp | None) -> bool:
        """False if it must be looked at again."""
        try:
            stamp = self.stamp(name)
        except OSError:
            return self._notice(name, (0, 0))  # reading it will say what is wrong
        return stamp is None or stamp == known or self._notice(name, stamp)

    def _sweeping(self) -> Iterator[bool]:
        """Yields after each piece of work: False at the end of a round."""
        while True:
            last = ""
            # A mount point without its file system is empty, and nothing there has been deleted.
            while len(self._folders[""].names) and (page := self._ledger.after(last, _SWEEP_PAGE)):
                for last, known in page:
                    self._revisit(last, known)
                yield True
            for prefix in list(self._folders):
                self._glance(prefix, anyway=True)
                yield True
            yield False

    def _revisit(self, name: str, known: Stamp) -> None:
        try:
            stamp = self.stamp(name)
        except OSError:
            return
        if stamp is None:
            self._ledger.note_gone(name)
        elif stamp != known:
            self._notice(name, stamp)
