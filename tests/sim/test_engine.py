from pathlib import Path

import msgspec
import numpy as np
import pytest

from siftline_central.store.samples import SampleStore
from siftline_common.budget import TokenBucket
from siftline_common.errors import InputError
from siftline_common.release.runtime import Model
from siftline_common.release.scoring import score
from siftline_common.samples.readers import Data, Dataset
from siftline_edge.updates import Updates
from siftline_sim.engine import simulate
from siftline_sim.invariants import InvariantError
from siftline_sim.plan import make_plan, read_scenario_data
from siftline_sim.scenario import load_scenario
from tests.rigs import points, scenario

pytestmark = pytest.mark.usefixtures("few_batches")
EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = {"model.width": 4, "training.steps": 30, "training.learning_rate": 0.02}
FAULTS = {
    "link": {"rate": "2kB/s", "delay": "1s", "jitter": "5s", "loss": 0.25, "duplication": 0.25},
    "outages": [
        {"site": "site-1", "start": "2h", "length": "9h"},
        {"site": "coordinator", "start": "11h", "length": "2h"},
        {"start": "23h", "length": "3h"},
    ],
    "restarts": [{"at": "8h"}, {"site": "coordinator", "at": "28810s"}],
}


def turning(count, seed):
    """The class follows the first column in the first 100 rows, and the second after them."""
    data = points(count, seed=seed)
    labels = np.where(data.inputs[:, 1] > 0, "right", "left").astype(object)
    labels[:100] = data.labels[:100]
    return Dataset(data.layout, data.inputs, labels)


DATA = Data(turning(2100, seed=0), turning(600, seed=1).take(slice(100, None)))


def run(chosen=None, **options):
    chosen = chosen or scenario(**{"sites": 2, "rounds": 3} | SMALL | options)
    return simulate(chosen, make_plan(DATA.train, chosen), DATA).result


@pytest.mark.parametrize(
    "labelling", [{}, {"label_delay": "3h"}, {"labels": "central", "label_delay": "1h"}]
)
def test_the_fleet_learns_within_its_share_however_labels_come(labelling):
    result = run(share=0.25, selector="random", **labelling)
    assert (result.samples_seen, result.samples_sent) == (2000, 500)
    assert (result.releases, result.retrains, len(result.rounds)) == (4, 3, 4)
    assert result.initial_accuracy < 0.6 < 0.85 < result.accuracy
    assert result.stream_accuracy > result.initial_stream_accuracy + 0.1


def test_uplink_is_a_hard_total_that_accrues_evenly():
    result = run(uplink="16kB", rounds=4)
    assert 0.85 * 16_000 < result.uplink_bytes <= 16_000
    assert result.rounds[2].uplink_bytes == pytest.approx(8000, abs=2000)


def test_a_site_may_end_on_a_release_that_the_store_has_let_go(monkeypatch):
    monkeypatch.setattr("siftline_central.store.history.KEPT_RELEASES", 2)
    monkeypatch.setattr("siftline_central.store.records.Rollout.needed", frozenset())
    chosen = scenario(sites=1, rounds=4, agent__uplink_limit="4kB", **SMALL)
    outcome = simulate(chosen, make_plan(DATA.train, chosen), DATA)
    model, result = Model(outcome.model), outcome.result
    assert model.number == result.sites[0].release < result.release
    assert result.accuracy == score(model, DATA.test.inputs, DATA.test.labels)


def test_all_sends_everything_whatever_the_limit():
    assert run(selector="all", share=0.01, rounds=0).samples_sent == 2000


def test_without_rounds_the_policy_retrains():
    assert run(rounds=None, retraining__policy="periodic", retraining__every="10h").retrains == 2


@pytest.mark.parametrize("seed", range(3))
def test_the_invariants_hold_under_every_fault_at_once(seed):
    result = run(budget="30kB/day", label_delay="1h", seed=seed, **FAULTS)
    assert [site.release for site in result.sites] == [4, 4]
    assert result.samples_sent > 500


def test_a_class_that_appears_in_mid_stream_is_learnt_within_the_hour(monkeypatch):
    monkeypatch.setattr("siftline_sim.engine._TICKS", 60)
    data = points(4000)
    data.labels[data.inputs[:, 1] > 0.8] = "up"
    drift = {"kind": "new-class", "start": "2h", "classes": ["up"]}
    chosen = scenario(sites=2, share=0.1, duration="4h", drifts=[drift])
    result = simulate(chosen, make_plan(data, chosen), Data(data, data.take(slice(1000)))).result
    assert next(each.time_s for each in result.rounds if each.accuracy > 0.9) < 3 * 3600
    assert result.initial_accuracy < 0.8 < 0.9 < result.accuracy
    assert any(2 * 3600 < time_s < 3 * 3600 for time_s in result.oracle_retrains_s)


def test_the_same_seed_gives_the_same_result_and_another_does_not():
    def timeless(result):
        rounds = [msgspec.structs.replace(each, train_seconds=0) for each in result.rounds]
        return msgspec.structs.replace(result, train_seconds=0, seed=0, rounds=rounds)

    first, again, other = (
        timeless(run(share=0.1, rounds=1, seed=seed, **FAULTS)) for seed in (1, 1, 2)
    )
    assert first == again != other


def keep_only_initial(self, site, release, samples, wall, add=SampleStore.add):
    return add(self, site, release, [] if site else samples, wall)


def fetch_only_the_first(self, most_chunks=1, fetch=Updates.fetch):
    return None if self.model else fetch(self, most_chunks)


@pytest.mark.parametrize(
    ("target", "name", "sabotage", "breach"),
    [
        (TokenBucket, "spend", lambda *_: None, "over its budget"),
        (SampleStore, "add", keep_only_initial, "lacks a sample"),
        (Updates, "fetch", fetch_only_the_first, "not every site had the latest release"),
    ],
)
def test_a_broken_promise_fails_the_run(monkeypatch, target, name, sabotage, breach):
    monkeypatch.setattr(target, name, sabotage)
    monkeypatch.setattr("siftline_sim.virtual._SETTLE_S", 86_400)
    with pytest.raises(InvariantError, match=breach):
        run(budget="3kB/day", site__linger="1min", rounds=1, sites=1)


def test_the_examples_run():
    options = [
        ("data", "points"),
        *SMALL.items(),
        ("selector", f"{EXAMPLES}/novelty_selector.py:Novelty"),
    ]
    result = run(load_scenario(EXAMPLES / "rough-links.toml", options))
    assert (len(result.sites), result.limit) == (6, "budget 200kB/day")
    assert result.retrains >= 5


def test_a_scenario_files_paths_are_its_own_and_options_outrank_it(tmp_path):
    (tmp_path / "s.toml").write_text('data = "rows.csv"\nshare = 0.1\nsites = 3\n')
    loaded = load_scenario(tmp_path / "s.toml", [("uplink", "1MB"), ("sites", 5)])
    assert (loaded.data, loaded.limit, loaded.sites) == (f"{tmp_path}/rows.csv", "uplink 1MB", 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"share": 0.1, "uplink": "1MB"}, "only one of"),
        ({"uplink": "1kB"}, "control traffic"),
        ({"initial": 5000}, "leaves no stream"),
        ({"selector": "loss", "labels": "central"}, "needs labels at the sites"),
        ({"private": ["site-1"], "labels": "central"}, "labels of its own"),
        ({"live": True, "link__loss": 0.1}, "real links"),
        ({"outages": [{"site": "site-9", "start": "1h", "length": "1h"}]}, "unknown site"),
    ],
)
def test_a_scenario_that_cannot_run_says_why(options, message):
    with pytest.raises(InputError, match=message):
        run(**options)


def test_test_data_with_other_names_for_the_classes_is_pointed_out(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,ok\n2,dent\n")
    (tmp_path / "b.csv").write_text("x,y\n1,OK\n2,dented\n")
    chosen = scenario(data=f"{tmp_path}/a.csv", test=f"{tmp_path}/b.csv", label="y")
    assert read_scenario_data(chosen).notes == ["these classes have test samples only: dented"]


def test_noise_changes_that_share_of_labels_and_skew_makes_sites_uneven():
    plan = make_plan(points(10_100), scenario(label_noise=0.2, skew=0.05, sites=5))
    assert (plan.given != plan.stream.labels).mean() == pytest.approx(0.2, abs=0.02)
    for name in ("left", "right"):
        assert np.bincount(plan.site_of[plan.stream.labels == name]).max() > 2500
