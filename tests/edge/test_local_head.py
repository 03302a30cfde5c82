"""The local head, at a site with a real coordinator at the other end."""

import numpy as np
import pytest

from siftline_common.metric import Metric
from siftline_edge import Agent
from siftline_edge.local_head.contest import Contest
from siftline_edge.local_head.storage import REMEMBERED, Storage
from tests.rigs import points

DAY = 86_400
TEST = points(500, seed=99)


def turned(data):
    """The boundary turns by a right angle, so the release is right half of the time."""
    return np.where(data.inputs[:, 1] > 0, "right", "left").astype(object)


@pytest.fixture
def offline(rig):
    def make(**options):
        made = rig(agent__local_head=True, **options)
        made.site.link.cut(until=made.fleet.clock.now + DAY)
        return made

    return make


def teach(rig, labels_of, count=200, seed=1):
    data = points(count, seed=seed)
    for start in range(0, count, 10):
        part = data.take(slice(start, start + 10))
        rig.predict(part.inputs, labels_of(part))


def accuracy(rig, labels):
    return np.mean(np.array(rig.site.predict(TEST.inputs, None).labels) == labels)


def status(rig):
    return Storage(rig.site.database).status()


def test_it_takes_over_after_a_change_survives_a_restart_and_gives_way(offline):
    rig = offline()
    teach(rig, lambda data: data.labels, 300)
    assert rig.site.core.head is None
    assert accuracy(rig, turned(TEST)) < 0.6
    teach(rig, turned, seed=2)
    assert accuracy(rig, turned(TEST)) > 0.92
    rig.site.restart()
    assert accuracy(rig, turned(TEST)) > 0.92
    assert (status(rig)["answering"], status(rig)["labels"]) == (True, 500)
    assert rig.site.database.execute("SELECT count(*) FROM head_labels").fetchone()[0] == REMEMBERED
    teach(rig, lambda data: data.labels, 40, seed=3)
    assert rig.site.core.head is None


def test_selection_and_reports_are_the_same_without_it(rig):
    seen = []
    for on in (False, True):
        made = rig(agent__local_head=on)
        made.site.link.cut(until=made.fleet.clock.now + DAY)
        teach(made, turned)
        assert (made.site.core.head is not None) == on
        spool = made.site.database.execute("SELECT id, score FROM spool ORDER BY id").fetchall()
        seen.append((spool, made.state.tallies, made.counters))
    assert seen[0] == seen[1]


def test_it_starts_afresh_when_the_embedding_changes(rig):
    rig = rig(agent__local_head=True, share=0)
    teach(rig, turned)
    assert status(rig)["answering"]
    rig.retrain()
    assert rig.serving() == {2}
    assert (rig.site.core.head, status(rig)["labels"]) == (None, 0)


def test_on_the_same_embedding_it_keeps_what_it_learnt_and_proves_itself_again(rig):
    rig = rig(agent__local_head=True, share=0, model__depth=0)
    teach(rig, turned)
    rig.retrain()
    assert rig.serving() == {2}
    assert (rig.site.core.head, status(rig)["labels"]) == (None, 200)
    teach(rig, turned, 40, seed=2)
    assert accuracy(rig, turned(TEST)) > 0.9


def test_late_labels_test_the_answers_that_it_gave_at_the_time(offline):
    rig = offline()
    for seed in (1, 2):
        data = points(150, seed=seed)
        ids = rig.predict(data.inputs)
        rig.site.restart()
        assert rig.site.core.head is None  # in the first round it knew no more than the release
        rig.label(*zip(ids, turned(data), strict=True))
    assert accuracy(rig, turned(TEST)) > 0.92


def test_it_learns_a_class_that_the_release_lacks_whatever_typos_came_before(offline):
    def with_top(data):
        return np.where(data.inputs[:, 1] > 0.5, "top", data.labels)

    rig = offline()
    rig.predict(TEST.inputs[:6], [f"typo {i}" for i in range(6)])
    teach(rig, with_top, 500)
    assert accuracy(rig, with_top(TEST)) > 0.9


def test_corrections_alone_do_not_put_it_in_charge(offline):
    rig = offline()
    for seed in range(10):
        data = points(100, seed=seed)
        ids = rig.predict(data.inputs)
        rig.label(*zip(ids[:10], np.where(data.labels == "left", "right", "left"), strict=False))
    assert "corrections only" in status(rig)["doubt"]
    assert accuracy(rig, TEST.labels) > 0.9


def test_eight_wins_in_a_row_take_over_and_seven_losses_end_any_lead():
    contest, states = Contest(), []
    for won in [1] * 100 + [0] * 7:
        answers = np.array([1]), np.array([won]), np.array([1 - won])
        contest.note(Metric("accuracy"), ("a", "b"), *answers, mostly_labelled=True)
        states.append(contest.won)
    assert states == [False] * 7 + [True] * 99 + [False]


def test_it_may_not_win_by_dropping_a_rare_class():
    truth = head = np.zeros(200, int)
    release = (np.arange(200) % 10 == 0).astype(int)  # false alarms, and no true one yet
    for name, won in ("accuracy", True), ("balanced", False):
        contest = Contest()
        contest.note(Metric(name), ("ok", "bad"), truth, head, release, mostly_labelled=True)
        assert contest.won == won


def test_the_live_agent_answers_with_it_offline_until_it_is_switched_off(rig):
    folder = next(iter(rig().fleet.deployment.site_folders.values()))
    data, on = points(200, seed=1), {"local_head": True}
    with Agent.open(folder, settings=on) as agent:
        for row, label in zip(data.inputs, turned(data), strict=True):
            agent.label(agent.predict(row).id, label)
    with Agent.open(folder, settings=on) as agent:
        answers = agent.predict_batch(TEST.inputs)
        assert agent.status()["local_head"]["answering"]
    assert np.mean([answer.label for answer in answers] == turned(TEST)) > 0.92
    assert all(a.local and a.confidence == a.probabilities.max() for a in answers)
    with Agent.open(folder) as agent:
        assert not agent.predict(TEST.inputs[0]).local
        assert agent.status()["local_head"] is None
