"""When the tuner runs, and what becomes of its findings.

    searching -> deploying -> ended

Each trial and each change of stage is stored, so a study carries on after a restart.
"""

from collections.abc import Callable

import msgspec

from siftline_central.config import NEVER, ProjectSettings
from siftline_central.jobs import CancelJob, JobFailed, Studied, TrialEnded, TuneJob, tuned_by
from siftline_central.retraining import Request, Retraining
from siftline_central.store.commands import Deploy, Outcome, Tune
from siftline_central.store.database import Store
from siftline_central.store.journal import Entry, Kind
from siftline_central.store.studies import Stage, Study
from siftline_central.tuning.settings import TuningSettings
from siftline_common.config import changed_settings
from siftline_common.errors import InputError

_SINCE = "watched since"


class Studies:
    """A study takes the place of a retrain: only one job runs at a time."""

    def __init__(
        self, store: Store, settings: ProjectSettings, retraining: Retraining, *, deciding: bool
    ) -> None:
        self._store = store
        self._settings = settings
        self._retraining = retraining
        self._deciding = deciding
        self._study = store.studies.latest()
        self._asked: dict[int, Tune] = {}
        self._deploying = False  # `retraining` has been asked for the best candidate
        self._gained = False  # a trial has ended in the present job

    @property
    def searching(self) -> bool:
        return self._retraining.lent

    def ask(self, number: int, command: Tune) -> None:
        self._tuning(command.changes)
        if not (self._study and self._study.command == number):
            self._asked[number] = command

    def deploy(self, command: Deploy, answer: Callable[[Outcome, float], None]) -> None:
        study = next((each for each in self._store.studies.all() if each.findings.top), None)
        if study is None:
            raise InputError("the tuner has found no candidates yet; run `siftline-central tune`")
        if not 0 < command.rank <= len(study.findings.top):
            raise InputError(f"study {study.number} has {len(study.findings.top)} candidate(s)")
        tuned = tuned_by(self._settings.recipe, study, command.rank)
        reason = f"the operator chose candidate {command.rank} of study {study.number}"
        self._retraining.ask(Request(answer, command.canary, tuned, reason))

    def poll(self, wall: float) -> TuneJob | CancelJob | None:
        study = self._study
        if study is None or study.stage is Stage.ENDED:
            study = self._begin(wall) if self._retraining.idle else None
        if study is None or self._deploying:
            return None
        if self._store.commands.outcome(study.command):
            running = self.searching
            self._end("it was cancelled", wall)
            return CancelJob() if running else None
        if self.searching:
            return None
        if not (self._deciding or study.command):  # only a running coordinator goes on with it
            if self._asked:
                self._end("the operator asked for another", wall)
        elif study.stage is Stage.DEPLOYING:
            self._deploy_best(study)
        elif self._retraining.idle:
            self._gained = False
            return TuneJob(study.number, self._retraining.lend(), self._tuning(study.changes))
        return None

    def hear(self, event: TrialEnded | Studied | JobFailed, wall: float) -> None:
        study = self._study
        if study is None or not self.searching:
            return
        if isinstance(event, TrialEnded):
            self._store.studies.add_trial(study.number, event.trial)
            self._gained = True
            return
        self._retraining.take_back()
        if isinstance(event, Studied):
            study.findings = event.findings
            self._conclude(study, wall)
        elif not (event.crashed and self._gained):  # or the next poll goes on with it
            self._end(f"it failed: {event.reason}", wall, event.outcome)

    def _begin(self, wall: float) -> Study | None:
        number, command = 0, Tune(canary=True)
        if self._asked:
            number = min(self._asked)
            command = self._asked.pop(number)
        elif not self._drift_calls(wall):
            return None
        self._study = study = Study(
            number=self._study.number + 1 if self._study else 1,
            began_at=wall,
            command=number,
            changes=command.changes,
            canary=command.canary,
        )
        self._store.studies.save(study)
        cause = "the operator asked for it" if number else "conditions have drifted"
        self._note(wall, f"study {study.number} begins, as {cause}")
        return study

    def _drift_calls(self, wall: float) -> bool:
        """Only after the retrain that answered the drift: by then its samples have come. And only
        once its release serves or is rejected, as a tuned one would take a candidate's place."""
        tuning, job, journal = self._settings.tuning, self._retraining.last_job, self._store.journal
        if not self._deciding or tuning.start == NEVER or self._settings.retraining.policy == NEVER:
            return False
        if self._study:
            since = self._study.began_at
        elif saved := journal.memory(_SINCE):
            since = msgspec.msgpack.decode(saved, type=float)
        else:
            journal.remember(_SINCE, msgspec.msgpack.encode(since := wall))
        due = job.began_at > since and job.began_at - since >= tuning.every_s
        if not (due and job.drifted):
            return False
        rollout = self._store.history.rollout()
        return not (rollout.pinned or rollout.candidate)

    def _conclude(self, study: Study, wall: float) -> None:
        findings = study.findings
        if not findings.top:
            trials = self._store.studies.trials(study.number)
            cause = trials[-1].reason if trials else "the budget is too short for one"
            failure = f"no trial was done: {cause}"
            self._end(failure, wall, Outcome(failure))
        elif self._tuning(study.changes).deploy == "ask":
            self._end("its candidates wait for the operator's choice", wall)
        elif not findings.improves:
            self._end("no candidate is clearly better than the present recipe", wall)
        else:
            study.stage = Stage.DEPLOYING
            self._store.studies.save(study)

    def _deploy_best(self, study: Study) -> None:
        def answer(outcome: Outcome, wall: float) -> None:
            cause = outcome.rejection or outcome.mistake or outcome.failure
            became = f"was not deployed: {cause}" if cause else f"is release {outcome.release}"
            self._end(f"its best candidate {became}", wall, Outcome(outcome.failure))

        most_loss = self._tuning(study.changes).max_loss / 100
        tuned = tuned_by(self._settings.recipe, study, 1, most_loss)
        reason = f"study {study.number} found a better recipe"
        self._deploying = True
        self._retraining.ask(Request(answer, study.canary, tuned, reason))

    def _end(self, words: str, wall: float, outcome: Outcome | None = None) -> None:
        study = self._study
        assert study is not None
        study.stage, study.outcome, self._deploying = Stage.ENDED, words, False
        self._retraining.take_back()
        self._store.studies.save(study)
        self._note(wall, f"study {study.number} has ended, and {words}")
        self._store.commands.finish(study.command, outcome or Outcome())

    def _tuning(self, changes: dict[str, str]) -> TuningSettings:
        return changed_settings(self._settings.tuning, changes)

    def _note(self, wall: float, reason: str) -> None:
        current = self._store.history.rollout().current
        self._store.journal.note(Entry(wall, Kind.TUNE, current, reason))
