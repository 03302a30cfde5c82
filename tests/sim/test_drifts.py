from pathlib import Path

import numpy as np
import pytest

from siftline_common.errors import InputError
from siftline_common.samples.readers import Dataset
from siftline_common.schema import Column, Images, Sequences, Table
from siftline_sim.plan import final_test, make_plan
from siftline_sim.scenario import load_scenario
from tests.rigs import moving_squares, scenario

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("drift-*.toml"))
TABLE = Table((Column("row"), Column("gappy"), Column("colour", ("red", "blue"))))


def data(layout=TABLE, count=2500):
    """After 100 initial samples, 100 occur in each hour. A table's rows hold their number."""
    rng = np.random.default_rng(0)
    inputs = rng.integers(0, 256, (count, *layout.shape)).astype(layout.dtype)
    if layout is TABLE:
        inputs[:, 0], inputs[::5, 1], inputs[:, 2] = np.arange(count), np.nan, inputs[:, 2] % 2
    return Dataset(layout, inputs, np.resize(np.array(["a", "b", "a", "b", "c"], object), count))


def planned(*drifts, on=None, **options):
    asked = scenario(drifts=list(drifts), **options)
    return asked, make_plan(on or data(), asked)


def hours(plan):
    return 24 * (np.arange(len(plan.stream)) + 0.5) / len(plan.stream)


STILL = planned()[1]


def test_a_change_of_concept_swaps_the_two_commonest_classes_from_its_start():
    asked, plan = planned({"kind": "concept", "start": "12h"})
    assert plan.stream.labels[1195:1205].tolist() == list("ababc" + "babac")
    assert (plan.given == plan.stream.labels).all()
    assert plan.changes == [(43_200, "Classes a, b are swapped")]
    assert final_test(data(count=5), asked, plan).labels.tolist() == list("babac")


def test_a_recurring_drift_comes_and_goes_and_the_test_data_follows_its_end():
    asked, plan = planned(
        {"kind": "concept", "classes": ["a", "b", "c"], "start": "2h", "length": "3h"}
        | {"every": "12h"}
    )
    changed = (plan.stream.labels != STILL.stream.labels).reshape(24, 100).mean(axis=1)
    assert changed.tolist() == [hour in (2, 3, 4, 14, 15, 16) for hour in range(24)]
    assert [time_s / 3600 for time_s, _ in plan.changes] == [2, 5, 14, 17]
    assert final_test(data(count=5), asked, plan).labels.tolist() == list("ababc")


def test_wrong_labels_reach_one_site_gradually_and_leave_the_truth():
    asked, plan = planned({"kind": "wrong-labels", "start": "0s", "ramp": "12h", "site": "site-2"})
    wrong, there = plan.given != plan.stream.labels, plan.site_of == 1
    assert (plan.stream.labels == STILL.stream.labels).all()
    assert not wrong[~there].any()
    assert wrong[there & (hours(plan) > 12)].all()
    assert wrong[there & (hours(plan) < 6)].mean() == pytest.approx(0.25, abs=0.1)
    assert final_test(data(count=5), asked, plan).labels.tolist() == list("ababc")


def test_a_new_class_is_absent_until_its_start_even_from_noisy_labels():
    asked, plan = planned({"kind": "new-class", "start": "12h"}, label_noise=0.3)
    assert len(plan.initial) == 100
    assert "c" not in {*plan.initial.labels, *plan.given[hours(plan) < 12]}
    assert 12 < hours(plan)[plan.stream.labels == "c"][0] < 12.1
    # Of 2,375 rows, the first half of the stream uses five for every four.
    assert len(plan.stream) == pytest.approx(2375 / (0.5 * 5 / 4 + 0.5), abs=10)
    assert len(final_test(data(count=50), asked, plan)) == 50


def test_a_new_class_keeps_to_its_site_and_its_times():
    asked, plan = planned(
        {"kind": "new-class", "start": "4h", "length": "4h", "every": "12h", "site": "site-3"}
    )
    new = plan.stream.labels == "c"
    assert set(plan.site_of[new]) == {2}
    assert set(hours(plan)[new] // 4) == {1, 4}
    assert set(final_test(data(count=50), asked, plan).labels) == {"a", "b"}


def test_numbers_are_offset_along_the_ramp_and_categories_become_unknown():
    asked, plan = planned({"kind": "inputs", "start": "6h", "ramp": "12h", "strength": 2})
    moved = plan.stream.inputs - STILL.stream.inputs
    spread = (74.25 - 24.75) / 1.35  # of the initial rows, 0 to 99
    expected = 2 * spread * np.clip((hours(plan) - 6) / 12, 0, 1)
    assert np.abs(moved[:, 0]) == pytest.approx(expected, abs=0.01)
    assert np.isnan(moved[:, 1]).sum() == 2400 / 5
    assert np.nanmax(np.abs(moved[:, 2])) == 0
    assert not np.isnan(moved[:600, 2]).any()
    assert np.isnan(moved[1800:, 2]).mean() == pytest.approx(1 - 0.7**2, abs=0.06)
    test = data(count=5)
    assert (final_test(test, asked, plan).inputs - test.inputs)[1, :2] == pytest.approx(
        moved[-1, :2], abs=0.01
    )


def test_images_at_strength_three_are_a_quarter_turned_and_an_eighth_as_bright():
    images = data(Images((6, 6, 3)), 200)
    before = planned(on=images)[1].stream.inputs
    after = planned({"kind": "inputs", "start": "12h", "strength": 3}, on=images)[1].stream.inputs
    assert (after[:50] == before[:50]).all()
    assert (after[50:] == np.rint(np.rot90(before[50:], -1, (1, 2)) / 8)).all()


def test_every_frame_of_a_clip_is_turned_and_dimmed_alike():
    clips = moving_squares(200, (3, 6, 6, 1))
    before = planned(on=clips)[1].stream.inputs
    after = planned({"kind": "inputs", "start": "12h", "strength": 3}, on=clips)[1].stream.inputs
    assert (after[50:] == np.rint(np.rot90(before[50:], -1, (2, 3)) / 8)).all()


def test_a_drift_at_one_site_applies_to_its_share_of_the_test_data():
    asked, plan = planned({"kind": "inputs", "start": "1h", "site": "site-1"})
    test = data(count=1000)
    moved = final_test(test, asked, plan).inputs[:, 0] != test.inputs[:, 0]
    assert moved.mean() == pytest.approx(0.25, abs=0.05)
    named = Dataset(TABLE, test.inputs[:2], test.labels[:2], np.array(["site-2", "site-1"], object))
    assert (final_test(named, asked, plan).inputs[:, 0] != [0, 1]).tolist() == [False, True]


@pytest.mark.parametrize("layout", [TABLE, Images((5, 8)), Sequences((7,)), Sequences((7, 2))])
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_every_example_changes_any_data_repeatably_and_spares_the_source(path, layout):
    asked, source = load_scenario(path, [("data", "any")]), data(layout, 300)

    def contents(plan):
        return plan.stream.inputs.tobytes(), plan.given.tolist()

    plan = make_plan(source, asked)
    assert contents(plan) == contents(make_plan(source, asked))
    assert contents(plan) != contents(make_plan(source, load_scenario(None, [("data", "any")])))
    assert final_test(source, asked, plan).inputs.dtype == plan.stream.inputs.dtype == layout.dtype
    assert source.inputs.tobytes() == data(layout, 300).inputs.tobytes()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"kind": "concepts"}, "did you mean 'concept'"),
        ({"site": "site2"}, "unknown site 'site2'; did you mean 'site-2'"),
        ({"classes": ["a", 7]}, "unknown class '7'; choose from a, b, c"),
        ({"classes": ["a", "B"]}, "did you mean 'b'"),
        ({"classes": ["a"]}, "two classes or more"),
        ({"classes": ["a", "a"]}, "twice"),
        ({"start": "2days"}, "the stream ends at 24 h"),
        ({"ramp": "slow"}, "ramp: 'slow' is not a time"),
        ({"every": "2h"}, "needs a shorter length"),
        ({"length": "0s"}, "above zero"),
        ({"length": "1h", "ramp": "2h"}, "cannot exceed"),
        ({"strength": 2}, "strength goes with"),
        ({"kind": "inputs", "classes": ["a", "b"]}, "leave out classes"),
        ({"kind": "new-class", "classes": ["a", "b"]}, "needs two others"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(InputError, match=message):
        planned({"kind": "concept", "start": "1h"} | mistake)
