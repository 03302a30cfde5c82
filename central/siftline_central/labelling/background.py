"""The live coordinator's threads for labelling. Each has its own connection, and writes briefly."""

import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from siftline_central.labelling import audit
from siftline_central.labelling.editing import RESTORABLE_S
from siftline_central.labelling.guessing import Guesser
from siftline_central.labelling.settings import LabellingSettings
from siftline_central.labelling.teaching import Progress, Teaching
from siftline_central.store import database
from siftline_central.store.commands import Delete
from siftline_central.store.database import Store
from siftline_central.store.edits import Mark
from siftline_central.training.features import FeatureCache
from siftline_central.training.remembering import RememberingLoader
from siftline_common.release.runtime import ModelLoader

log = logging.getLogger(__name__)
_IDLE_S, _RECOVERY_S = 0.2, 10.0
_REMOVED = 5000  # by one command


class Upkeep:
    """All that keeps the Labelling page ready."""

    def __init__(
        self, store: Store, load_model: ModelLoader, rng: random.Random, wall: Callable[[], float]
    ) -> None:
        self._store = store
        self._guesser = Guesser(store, load_model)
        self._rng = rng
        self._wall = wall
        self._drawn_for: object = None
        self._removal = 0  # the number of the last command

    def step(self, now: float) -> float | None:
        """Returns how long to rest, or None if all is done."""
        store, wall = self._store, self._wall()
        news = store.samples.last_position(), store.samples.labels_taken(), store.edits.latest()
        if news != self._drawn_for:
            audit.draw(store, self._rng, wall)
            self._drawn_for = news
        due = store.edits.marked(Mark.DELETED, _REMOVED, until=wall - RESTORABLE_S)
        if due and self._removal not in dict(store.commands.open_after(self._removal - 1)):
            self._removal = store.commands.submit(Delete(positions=due))
        return self._guesser.step(now)


@contextmanager
def labelling(
    folder: Path, settings: LabellingSettings, wall: Callable[[], float] = time.time
) -> Iterator[None]:
    """For the folder's owner."""
    stop = threading.Event()

    def keep_up() -> None:
        with closing(Store(folder / database.FILE)) as store:
            loader = RememberingLoader(FeatureCache(folder))
            _repeat(Upkeep(store, loader, random.Random(), wall).step, stop)

    def teach() -> None:
        with closing(Store(folder / database.FILE)) as store:
            if settings.teacher:
                with closing(Teaching(store, settings, stop)) as teaching:
                    _repeat(teaching.step, stop)
            elif Progress.of(store).teacher:
                with store.transaction:
                    Progress().save(store)

    threads = [threading.Thread(target=work, daemon=True) for work in (keep_up, teach)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def _repeat(step: Callable[[float], float | None], stop: threading.Event) -> None:
    rest_s: float | None = 0
    said = ""
    while not stop.wait(_IDLE_S if rest_s is None else rest_s):
        try:
            rest_s = step(time.monotonic())
        except InterruptedError:
            return
        except Exception as error:  # a full disk or a release that fails must not end it for good
            if str(error) != said:
                log.error("labelling cannot work for now, and will try again: %s", error)
            rest_s, said = _RECOVERY_S, str(error)
