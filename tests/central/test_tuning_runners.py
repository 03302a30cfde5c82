"""Trials in child processes, here and on a Dask cluster."""

import dataclasses
import os
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from siftline_central.brokers.embedded import free_port
from siftline_central.tuning.cluster import connect
from siftline_central.tuning.records import Choice, Findings, Trial
from siftline_central.tuning.runners import OUT_OF_TIME, LocalRunner
from siftline_central.tuning.search import search
from siftline_central.tuning.settings import TuningSettings
from siftline_central.tuning.spread import ClusterRunner
from siftline_central.tuning.trials import Order, run_trial
from siftline_common.errors import InputError, SiftlineError
from siftline_common.metric import Metric
from tests import unruly_worker
from tests.recipes import recipe
from tests.rigs import wait_until
from tests.tuning_rigs import ground, local_cluster
from tests.unruly_worker import BEHAVES, EXITS, HANGS, IS_KILLED

GROUND = ground(pooled=400, checked=100)
START = Choice(320, 8).apply(recipe())
SMALL = {"epochs": "1..8", "depth": "1..2", "fewest_steps": 1, "budget": "1h", "trial_limit": "1h"}


@pytest.fixture(autouse=True)
def _children_find_the_tests(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)


@pytest.fixture(params=["here", "cluster"])
def unruly(request):
    if request.param == "here":
        with closing(LocalRunner(GROUND, START, unruly_worker.__name__)) as runner:
            yield runner
        return
    with local_cluster(1) as cluster, connect(cluster.scheduler_address, 120) as client:
        yield ClusterRunner(client, GROUND, START, unruly_worker.__name__)


class InProcess(LocalRunner):
    def wait(self):
        return run_trial(GROUND, START, self._orders.pop(0))


def run(runner, conduct, **limits):
    runner.start(Order(Choice(2, conduct), 0, **limits))
    return runner.wait()


def is_gone(trial):
    try:
        os.kill(int(trial.reason), 0)
    except ProcessLookupError:
        return True
    return False


def test_a_trial_that_crashes_or_hangs_costs_only_itself(unruly):
    for conduct, limits, state, reason in [
        (EXITS, {}, "failed", "ended with code 3"),
        (IS_KILLED, {}, "failed", "want of memory"),
        (HANGS, {"limit_s": 0.05}, "failed", "ran away"),
        (HANGS, {"left_s": 0.05}, "stopped", OUT_OF_TIME),
    ]:
        before = run(unruly, BEHAVES)
        lost = run(unruly, conduct, **limits)
        assert (before.state, lost.state) == ("done", state)
        assert reason in lost.reason
        wait_until(lambda before=before: is_gone(before))
    assert run(unruly, BEHAVES).reason == run(unruly, BEHAVES).reason  # one process serves both


def test_a_worker_that_cannot_start_fails_the_trial_and_leaves_no_samples(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with closing(LocalRunner(GROUND, START, "no_such_module")) as runner:
        assert run(runner, BEHAVES).reason == "its process ended with code 1"
    assert not list(tmp_path.iterdir())


def test_a_study_survives_the_loss_of_a_clusters_worker_and_leaves_no_process():
    with local_cluster(2) as cluster:
        with connect(cluster.scheduler_address, 120) as client:
            runner = ClusterRunner(client, GROUND, START, unruly_worker.__name__)
            assert runner.slots == 2
            cluster.sync(cluster.workers[0].close)
            trial = run(runner, BEHAVES)
            assert trial.state == "done"
        wait_until(lambda: is_gone(trial))


def test_a_search_that_is_cut_off_resumes_on_a_cluster(monkeypatch):
    """Only the cluster's one worker starts a process, as each takes seconds to load torch."""
    heard = []

    def crash_at_the_second(trial):
        heard.append(trial)
        if len(heard) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr("siftline_central.tuning.search.LocalRunner", InProcess)
    with pytest.raises(KeyboardInterrupt):
        search(GROUND, START, TuningSettings(trials=6, **SMALL), hear=crash_at_the_second)
    assert (heard[0].acquisition, heard[0].accuracy) == ("incumbent", 1)

    with local_cluster(1) as cluster:
        settings = TuningSettings(trials=6, cluster=cluster.scheduler_address, **SMALL)
        findings = search(GROUND, START, settings, done=heard[:], hear=heard.append)
        assert cluster.workers[0].state.executed_count == 4
    assert len(heard) == 6
    assert [trial.acquisition for trial in heard].count("incumbent") == 1
    assert "failed" not in {trial.state for trial in heard}
    assert findings.top[0].accuracy > 0.95


def test_time_spent_before_a_crash_counts_against_the_budget():
    done, heard = [Trial(Choice(2, 1), "failed", wall_s=3600)], []
    assert (
        search(GROUND, START, TuningSettings(**SMALL), done=done, hear=heard.append) == Findings()
    )
    assert not heard


def test_a_search_needs_samples_to_train_on_and_to_judge_by():
    with pytest.raises(InputError, match="samples to train on"):
        search(ground(pooled=1), START, TuningSettings())
    blind = dataclasses.replace(ground(checked=1), metric=Metric("recall", "b"))
    with pytest.raises(InputError, match="can tell the recall of “b”"):
        search(blind, START, TuningSettings())


@pytest.mark.parametrize("address", ["", "tcp://127.0.0.1", "tcp://127.0.0.1:99999", "x://y"])
def test_what_is_no_address_is_refused(address):
    with pytest.raises(InputError, match="is not a Dask scheduler"), connect(address):
        pass


def test_a_missing_scheduler_is_one_clear_error():
    address = f"tcp://127.0.0.1:{free_port()}"
    with pytest.raises(SiftlineError, match="no Dask scheduler answers"), connect(address, 0.2):
        pass


def test_without_dask_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match=r"siftline\[cluster\]"), connect(""):
        pass
