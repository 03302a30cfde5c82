"""A live agent's database: building cores on it, and coming back when it fails.

A disk that fails is waited for. A database that is damaged is salvaged. Meanwhile there is no core,
and the site answers with the model that it has, or with the spare one.
"""

import logging
import math
import sqlite3
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from siftline_common import database as common
from siftline_common.errors import InputError, ReleaseError, SiftlineError
from siftline_common.protocol.invite import Invite
from siftline_common.release.manifest import digest_of
from siftline_common.release.runtime import Model
from siftline_common.repeats import Repeats
from siftline_edge.core import AgentCore
from siftline_edge.salvage import salvage
from siftline_edge.settings import AgentSettings
from siftline_edge.shelf import Shelf
from siftline_edge.spares import Spares
from siftline_edge.state import FILE, NotEnrolledError, open_site

log = logging.getLogger(__name__)
_SPARE_S = 60.0
_ATTEMPTS = 3  # to fail twice, and then to succeed on what is salvaged
# The label window streams through the database. It must not push the spool out of the cache, and
# the pages that it frees are filled again at once, so some builds' wiping of them is wasted.
_TUNING = "PRAGMA cache_size = -8000; PRAGMA wal_autocheckpoint = 3500; PRAGMA secure_delete = FAST"

Builder = Callable[[sqlite3.Connection, AgentSettings], AgentCore]


class Custody:
    """`failure` says why nothing can be saved, from a failure until a step succeeds."""

    def __init__(
        self, folder: Path, invite: Invite | None, settings: AgentSettings, build: Builder
    ) -> None:
        self.failure = ""
        self._folder = folder
        self._invite = invite
        self._build = build
        self._spares = Spares(folder)
        # A damaged write-ahead log takes the latest commits with it, and nothing shows that.
        stays_private = settings.private is None and self._spares.private
        self._settings = replace(settings, private=True) if stays_private else settings
        self._database: sqlite3.Connection | None = None
        self._repeats = Repeats()
        self._damaged = self._announced = False
        self._mended = ""
        self._puzzles = 0
        self._spared: tuple[object, ...] = ()
        self._spared_at = -math.inf

    def start(self) -> tuple[AgentCore | None, Model | None, Invite]:
        """Raises only if the user is at fault, or nothing says which site this is."""
        try:
            core = self._new_core()
        except Exception as error:
            spare = self._spares.state()
            if spare is None or _is_mistake(error):
                raise
            self.note_failure(error)
            with suppress(ReleaseError):
                return None, Model(self._spares.model() or b""), self._invite or spare.invite
            return None, None, self._invite or spare.invite
        return core, core.model, core.state.invite

    def recover(self) -> AgentCore | None:
        """A core from what was last committed, if there can be one by now."""
        try:
            if common.has_room(self._folder):  # or each try would connect, and pay for it
                return self._new_core()
        except Exception as error:
            self.note_failure(error)
        return None

    def note_failure(self, error: Exception) -> None:
        known = self._diagnose(error)
        self.failure = f"the agent cannot save its state: {self._explain(error)}"
        if self._repeats.allows(self.failure, time.monotonic()):
            self._announced = True
            log.error("%s; it goes on predicting", self.failure, exc_info=None if known else error)

    def note_success(self, core: AgentCore, *, last: bool = False) -> None:
        if self._announced:
            log.info("the agent can save its state again")
        self.failure, self._announced, now = "", False, time.monotonic()
        news = core.state.desired_tag, core.model and core.model.digest
        if last or news != self._spared or now - self._spared_at > _SPARE_S:
            self._spared, self._spared_at = news, now
            try:
                self._spares.keep_state(core.state)
                if core.model and self._database:
                    self._spares.keep_model(core.model.digest, self._database)
            except (OSError, sqlite3.DatabaseError) as error:
                if self._repeats.allows(cause := self._explain(error), now):
                    log.warning("the spare copies are out of date: %s", cause)

    def close(self) -> None:
        if self._database:
            self._database.close()
            self._database = None

    def _new_core(self) -> AgentCore:
        for _ in range(_ATTEMPTS - 1):
            try:
                return self._attempt()
            except Exception as error:
                if isinstance(error, NotEnrolledError) and self._spares.state():
                    self._damaged = True
                elif common.is_disk_failure(error) or _is_mistake(error):
                    raise
                else:
                    self._diagnose(error)
        return self._attempt()

    def _attempt(self) -> AgentCore:
        self.close()
        if self._damaged:
            self._mended = salvage(self._folder, self._spares, self._invite)
            self._damaged = False
            log.warning("%s", self._mended)
        elif self._invite and (self._spares.private or self._spares.state()):
            self._require_enrolment()
        self._database = database = open_site(self._folder, self._invite)
        database.executescript(_TUNING)
        core = self._build(database, self._settings)
        self._spares.keep_private(core.state.private)
        if self._restore_model(core, database):
            core = self._build(database, self._settings)
        core.state.note_problem("storage", self._mended)
        return core

    def _require_enrolment(self) -> None:
        """Or an invite would enrol afresh a site that has lost its database, and not as private."""
        try:
            open_site(self._folder, None).close()
        except NotEnrolledError:
            raise common.DamagedError(f"{self._folder / FILE} is gone") from None

    def _restore_model(self, core: AgentCore, database: sqlite3.Connection) -> bool:
        """If the stored one was damaged, the core has an earlier release, or none."""
        wanted = core.state.desired and core.state.desired.release.digest
        if core.model and wanted in (None, core.model.digest):
            return False
        if (onnx := self._spares.model()) is None:
            return False
        if (digest := digest_of(onnx)) != wanted and core.model:
            return False
        with database:
            shelf = Shelf(database)
            shelf.put(digest, onnx)
            shelf.note_serving(digest)
        log.warning("the model is restored from its spare copy")
        return True

    def _diagnose(self, error: Exception) -> bool:
        """False if the error is a puzzle: a bug, or a row that SQLite reads though it is garbled.

        A salvage loses no sound sample, so it is tried on the 2nd, 4th, 8th… of those.
        """
        if common.is_disk_failure(error):
            return True
        if common.is_damage(error):
            self._damaged = True
            return True
        self._puzzles += 1
        self._damaged |= self._puzzles > 1 and self._puzzles.bit_count() == 1
        return False

    def _explain(self, error: Exception) -> str:
        if common.is_damage(error) and not isinstance(error, SiftlineError):
            return f"{self._folder / FILE} is damaged ({error}), and will be mended"
        return common.explain(error, self._folder / FILE)


def _is_mistake(error: Exception) -> bool:
    return isinstance(error, InputError) and not common.is_damage(error)
