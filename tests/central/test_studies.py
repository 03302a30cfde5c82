"""From `tune` or drift to a tuned release, with real cores at both ends."""

import random
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from msgspec.structs import replace

from siftline_central.config import ProjectSettings
from siftline_central.core import CoordinatorCore
from siftline_central.jobs import JobFailed, TrainJob, TuneJob, plan_job, tuned_by
from siftline_central.project import run_command
from siftline_central.store.commands import Deploy, Outcome, Pin, Retrain, Rollback, Tune
from siftline_central.store.studies import Stage, Study
from siftline_central.training import study_job
from siftline_central.training.job import run_job
from siftline_central.tuning.records import Candidate, Choice, Findings, Trial
from siftline_common.database import own_folder
from siftline_common.errors import InputError, ReleaseError, SiftlineError
from siftline_common.learning.model_settings import ModelSettings
from siftline_sim import virtual
from tests.central.test_rollout import LIVE, swapped
from tests.rigs import points

SMALL = Choice(size=320, epochs=30, family="dense", depth=1, width=4)
OTHER = Choice(size=320, epochs=35, family="dense", depth=2, width=5)


class Search:
    """Stands in for the tuner: three trials, and the findings that a test wants."""

    def __init__(self):
        self.calls, self.top, self.improves = [], [SMALL, OTHER], True
        self.rehearses = False

    def run_job(self, store, job):
        """A study makes releases only to time them."""
        timed = SimpleNamespace(release=store.history.current())
        return run_job(store, job) if self.rehearses else timed

    def __call__(self, ground, recipe, settings, *, done, earlier, seed, hear):
        self.calls.append({"ground": ground, "done": done, "earlier": earlier, "set": settings})
        for _ in range(3 - len(done)):
            hear(Trial(SMALL, "done", 0.9, 0.2, 1.0))
        top = tuple(Candidate(each, 0.9 - i / 5, 0.2, 1.0, 0) for i, each in enumerate(self.top))
        return Findings(top, top, None, self.improves)


@pytest.fixture
def search():
    stand_in = Search()
    with mock.patch.multiple(study_job, search=stand_in, run_job=stand_in.run_job):
        yield stand_in


@pytest.fixture
def project(rig):
    def make(**options):
        defaults = {"initial": 400, "gate__held_out": 0.2, "tuning__max_loss": 5, "model__width": 8}
        return rig(data=points(500), **defaults | options)

    return make


def ask(rig, command, *, wait=True):
    number = rig.store.commands.submit(command)
    rig.fleet.coordinator.step()
    if wait:
        rig.wait(120)
    return lambda: rig.store.commands.outcome(number)


def recipe_of(rig):
    tuned = rig.store.history.current().tuned
    return tuned and tuned.choice


def test_the_best_candidate_reaches_sites_and_later_retrains_follow_it(project, search):
    rig, search.rehearses = project(), True
    assert ask(rig, Tune())() == Outcome()
    assert (rig.serving(), recipe_of(rig)) == ({2}, SMALL)
    assert rig.decided() == ["tune", "retrain", "issue", "tune"]
    ground = search.calls[0]["ground"]  # trials are judged on samples that they do not train on
    assert (len(ground.pool), len(ground.check)) == (320, 80)
    assert not np.intersect1d(ground.pool.keys, ground.check.keys).size
    rig.retrain()
    assert (rig.serving(), recipe_of(rig)) == ({3}, SMALL)
    assert rig.site.core.model.run(points(1).inputs)[1].shape == (1, 4 * SMALL.width)


def test_a_rollback_or_an_edit_by_hand_ends_a_tuned_recipe(project, search):
    rig = project()
    ask(rig, Tune())
    settings, tuned = rig.fleet.deployment.settings, rig.store.history.current().tuned
    assert plan_job(settings, 3, 2, tuned=tuned).recipe.model.width == SMALL.width
    edited = replace(settings, model=replace(settings.model, width=7))
    assert plan_job(edited, 3, 2, tuned=tuned).recipe == edited.recipe
    ask(rig, Rollback())
    rig.retrain()
    assert (rig.serving(), recipe_of(rig)) == ({3}, None)


def test_a_tuned_recipe_stays_with_a_model_that_moves_and_not_with_another():
    def own(name):
        return ProjectSettings(model=ModelSettings(name))

    found = Findings((Candidate(Choice(320, 60), 0.9, 0.2, 1.0, 0),))
    tuned = tuned_by(own("/a/net.py:Net").recipe, Study(number=1, began_at=0, findings=found), 1)
    assert plan_job(own("/b/net.py:Net"), 3, 2, tuned=tuned).tuned == tuned
    assert plan_job(own("facebook/dinov2-small"), 3, 2, tuned=tuned).tuned is None


def test_candidates_can_wait_for_the_operator(project, search):
    rig = project()
    assert "no candidates" in ask(rig, Deploy(1))().mistake
    ask(rig, Tune({"deploy": "ask", "epochs": "2..3"}))
    assert (rig.serving(), search.calls[0]["set"].epochs) == ({1}, "2..3")
    assert "has 2 candidate" in ask(rig, Deploy(3))().mistake
    assert ask(rig, Deploy(2))().release == 2
    assert (rig.serving(), recipe_of(rig)) == ({2}, OTHER)


def test_a_recipe_that_is_no_better_is_not_deployed(project, search):
    rig, search.improves = project(), False
    ask(rig, Tune())
    assert rig.serving() == {1}
    assert "no candidate is clearly better" in rig.store.studies.latest().outcome


def test_a_candidate_that_loses_more_than_allowed_is_rejected(project, search, monkeypatch):
    monkeypatch.setattr("siftline_central.decisions.gate.CLEAR", 100)  # the rest of the gate
    rig, search.top = project(), [replace(SMALL, size=2, epochs=1)]
    ask(rig, Tune())
    assert rig.serving() == {1}
    assert "tuning.max_loss" in rig.store.studies.latest().outcome


def test_a_leader_that_makes_no_release_drops_out_alone(project, search):
    def export(store, job):
        if job.recipe.model.width == SMALL.width:
            raise ReleaseError("it does not export")
        return search.run_job(store, job)

    rig = project()
    with mock.patch.object(study_job, "run_job", export):
        ask(rig, Tune())
    assert [each.choice for each in rig.store.studies.latest().findings.top] == [OTHER]
    assert rig.serving() == {1}


def test_a_pinned_release_is_not_replaced(project, search):
    rig = project()
    ask(rig, Pin())
    ask(rig, Tune())
    assert rig.serving() == {1}
    assert "pinned" in rig.store.studies.latest().outcome


def test_a_bad_range_is_the_operators_mistake(project):
    assert "runs backwards" in ask(project(), Tune({"epochs": "9..1"}))().mistake


def test_too_few_held_out_samples_are_named(project, search):
    assert "needs 10, and there are 0" in ask(project(gate__held_out=0), Tune())().failure


def test_a_study_resumes_after_a_restart_and_warms_the_next(project, search):
    rig = project(train_time="40s")
    outcome = ask(rig, Tune({"deploy": "ask"}), wait=False)
    rig.wait(25)
    rig.fleet.coordinator.restart()
    rig.wait(100)
    assert outcome() == Outcome()
    assert [len(call["done"]) for call in search.calls] == [0, 2]
    assert len(rig.store.studies.trials(1)) == 3
    ask(rig, Tune())
    assert (search.calls[2]["done"], len(search.calls[2]["earlier"])) == ([], 3)


def test_a_worker_that_dies_costs_a_study_only_if_it_gets_nowhere(project, search, monkeypatch):
    def die(store, job, hear):
        if len(store.studies.trials(job.study)) < 2:
            hear(study_job.TrialEnded(Trial(SMALL, "failed")))
        return JobFailed("it died", crashed=True)

    rig = project()
    monkeypatch.setattr(virtual, "attempt", die)
    assert ask(rig, Tune())().failure == "it died"
    assert len(rig.store.studies.trials(1)) == 2


def test_a_cancelled_study_frees_the_worker(project, search):
    rig = project(train_time="1h")
    ask(rig, Tune())
    retrained = ask(rig, Retrain())
    assert rig.decided() == ["tune"]
    with rig.store.transaction:
        rig.store.commands.finish(rig.store.studies.latest().command, Outcome("cancelled"))
    rig.fleet.coordinator.step()
    rig.wait(3700)
    assert (rig.store.studies.latest().stage, retrained().release) == (Stage.ENDED, 2)
    assert recipe_of(rig) is None


def test_drift_starts_a_study_once_its_answer_has_left_the_canary(project, search):
    rig, search.improves = project(**LIVE, tuning__every="30min"), False
    rig.stream(3)
    assert not search.calls
    rig.stream(3, swapped)
    decided = rig.decided()
    assert decided.index("canary") < decided.index("issue") < decided.index("tune")


@pytest.mark.parametrize("options", [{}, {"tuning__every": "0s", "tuning__start": "never"}])
def test_drift_starts_no_study_before_its_time_or_if_told_not_to(project, search, options):
    rig = project(**LIVE | options)
    rig.stream(3)
    rig.stream(3, swapped)
    assert "issue" in rig.decided()
    assert not search.calls


@pytest.mark.parametrize(("error", "kind"), [(SiftlineError, "failure"), (InputError, "mistake")])
def test_a_failed_search_is_reported(project, monkeypatch, error, kind):
    def fail(*_, **__):
        raise error("no scheduler")

    monkeypatch.setattr(study_job, "search", fail)
    assert ask(project(), Tune())() == Outcome(**{kind: "no scheduler"})


def offline(rig):
    """The core that a command starts for itself when no coordinator runs."""
    settings = rig.fleet.deployment.settings
    core = CoordinatorCore(rig.store, settings, 0, random.Random(0), deciding=False)
    return lambda: [
        action
        for _ in range(3)
        for action in core.step([], 0, rig.fleet.clock.now)
        if isinstance(action, TrainJob | TuneJob)
    ]


@pytest.mark.parametrize("stage", [Stage.SEARCHING, Stage.DEPLOYING])
def test_tune_without_a_coordinator_replaces_a_study_that_drift_began(project, stage):
    rig = project()
    with rig.store.transaction:
        rig.store.studies.save(Study(number=1, began_at=0, stage=stage))
    jobs = offline(rig)
    assert jobs() == []
    rig.store.commands.submit(Tune())
    assert [job.study for job in jobs()] == [2]


def test_a_study_that_was_cancelled_while_deploying_does_not_deploy_later(project):
    rig, found = project(), Findings((Candidate(SMALL, 0.9, 0.2, 1.0, 0),), improves=True)
    number = rig.store.commands.submit(Tune())
    with rig.store.transaction:
        study = Study(number=1, began_at=0, command=number, stage=Stage.DEPLOYING, findings=found)
        rig.store.studies.save(study)
        rig.store.commands.finish(number, Outcome("cancelled"))
    assert offline(rig)() == []
    assert rig.store.studies.latest().outcome == "it was cancelled"


def test_ctrl_c_cancels_a_command_that_a_running_coordinator_has(project, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    rig = project()
    folder = rig.fleet.deployment.folder
    monkeypatch.setattr("siftline_central.project.time", SimpleNamespace(sleep=interrupt))
    with own_folder(folder), pytest.raises(KeyboardInterrupt):
        run_command(folder, Tune())
    assert rig.store.commands.open_after(0) == []
