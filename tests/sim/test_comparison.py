import csv
import io
import json

import pytest
from rich.console import Console

from siftline_sim.comparison import comparison_table, write_comparison
from siftline_sim.results import Round
from tests.sim.test_report import HOSTILE, UNTESTED, Page, make_result, points, render


def arm(selector, *accuracies, **changes):
    return [
        make_result(selector=selector, seed=seed, accuracy=accuracy, **changes)
        for seed, accuracy in enumerate(accuracies)
    ]


def read_page(out):
    return Page((out / "report.html").read_text(encoding="utf-8"))


def read_rows(out):
    with (out / "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_differences_are_paired_by_seed_with_a_t_interval(tmp_path):
    arms = {"auto": arm("auto", 0.71, 0.82, 0.93), "random": arm("random", 0.7, 0.8, 0.9)[::-1]}
    auto, random = write_comparison(arms, tmp_path)
    assert (auto.metric, auto.baseline) == ("Test accuracy", "random")
    assert (auto.mean, auto.difference) == pytest.approx((0.82, 0.02))
    # Differences of 0.01, 0.02 and 0.03 have a deviation of 0.01, and 4.303 × 0.01 / √3 = 0.02484.
    assert auto.interval == pytest.approx((-0.00484, 0.04484), abs=1e-5)
    assert (random.baseline, random.difference, random.interval) == ("random", None, None)
    assert "auto 82.00% +2.00 −0.48 to +4.48 random 100 50 kB 200 kB" in read_page(tmp_path).text


def test_one_seed_gives_a_difference_but_no_interval(tmp_path):
    _, loss = write_comparison({"auto": arm("auto", 0.9), "loss": arm("loss", 0.8)}, tmp_path)
    assert (loss.difference, loss.interval) == (pytest.approx(-0.1), None)


def test_the_baseline_is_random_under_the_same_limit_or_else_the_first_arm(tmp_path):
    arms = {
        f"{selector} {limit}": arm(selector, 0.9, limit=limit)
        for selector, limit in map(str.split, ("auto a", "random a", "auto b", "random b", "all c"))
    }
    baselines = [summary.baseline for summary in write_comparison(arms, tmp_path)]
    assert baselines == ["random a", "random a", "random b", "random b", "auto a"]


def test_stream_accuracy_is_compared_without_test_data(tmp_path):
    arms = {
        "random": [make_result(**UNTESTED, selector="random", stream_accuracy=0.6)],
        "auto": [make_result(**UNTESTED, stream_accuracy=0.7)],
    }
    _, auto = write_comparison(arms, tmp_path)
    assert (auto.metric, auto.difference) == ("Stream accuracy", pytest.approx(0.1))


def test_runs_without_any_accuracy_are_still_compared_by_bytes(tmp_path):
    blind = {"accuracy": None, "stream_accuracy": None, "rounds": []}
    runs = [make_result(**blind, seed=seed, uplink_bytes=seed) for seed in (100, 300)]
    _, second = write_comparison({"first": runs, "second": runs}, tmp_path)
    assert (second.mean, second.difference, second.uplink_bytes) == (None, None, 200)


@pytest.mark.parametrize("arms", [{}, {"two": arm("auto", 0.9, 0.9), "one": arm("random", 0.9)}])
def test_arms_that_cannot_be_paired_are_refused(arms, tmp_path):
    with pytest.raises(ValueError, match=r"no results|'one' needs"):
        write_comparison(arms, tmp_path)


def test_the_csv_has_a_row_for_each_arm_seed_and_round(tmp_path):
    write_comparison({"auto, a": arm("auto", 0.9, 0.9), "b": arm("random", 0.9, 0.9)}, tmp_path)
    header, first, *others = read_rows(tmp_path)
    assert dict(zip(header, first, strict=True)) == {
        "arm": "auto, a",
        "selector": "auto",
        "limit": "share 0.05",
        "seed": "0",
        "round": "0",
        "release": "1",
        "time_s": "0.0",
        "accuracy": "0.8",
        "stream_accuracy": "",
        "train_seconds": "0",
        "score": "0.8",
        "stream_score": "",
        "samples_sent": "0",
        "uplink_bytes": "1000",
        "downlink_bytes": "100000",
    }
    assert len(others) == 7


def test_text_in_the_csv_cannot_become_a_formula(tmp_path):
    write_comparison({"=1+1": arm("@mine.py:pick", 0.9, limit=" -1")}, tmp_path)
    assert read_rows(tmp_path)[1][:3] == ["'=1+1", "'@mine.py:pick", "' -1"]


def test_the_json_has_a_format_version_and_every_summary(tmp_path):
    write_comparison({"auto": arm("auto", 0.5, 1.0)}, tmp_path / "new")
    document = json.loads((tmp_path / "new" / "comparison.json").read_text())
    assert (document["format"], document["seeds"]) == (1, [0, 1])
    assert [(each["arm"], each["mean"]) for each in document["arms"]] == [("auto", 0.75)]


def test_a_seed_with_fewer_rounds_stays_in_the_mean_curve(tmp_path):
    short = [Round(0, 1, 0, 0.5, None, 0, 100, 1000)]
    long = [Round(0, 1, 0, 0.25, None, 0, 300, 1000), Round(1, 2, 9, 1.0, 0.5, 5, 900, 3000)]
    runs = [make_result(seed=0, rounds=short), make_result(seed=1, rounds=long)]
    write_comparison({"auto": runs}, tmp_path)
    uplink, both = read_page(tmp_path).figures
    assert points(uplink) == [[(200, 0.375), (500, 0.75)]]
    assert points(both) == [[(1200, 0.375), (2500, 0.75)]]


@pytest.mark.parametrize(("most_bytes", "scale"), [(5000, None), (50_000, "log")])
def test_bytes_go_on_a_log_scale_when_one_arm_dwarfs_another(most_bytes, scale, tmp_path):
    arms = {
        str(size): arm("auto", 0.9, rounds=[Round(0, 1, 0, 0.9, None, 0, size, 0)])
        for size in (1000, most_bytes)
    }
    write_comparison(arms, tmp_path)
    assert read_page(tmp_path).figures[0]["layout"]["xaxis"].get("type") == scale


def test_the_terminal_table_prints_names_as_they_are(tmp_path):
    arms = {"[/x]": arm("random", 0.8, 0.8), "[red]:cat:": arm("auto", 0.9, 0.9)}
    console = Console(file=io.StringIO(), width=80)
    console.print(comparison_table(write_comparison(arms, tmp_path)))
    text = " ".join(console.file.getvalue().split())
    assert "[/x] 80.00% 100 50 kB 200 kB baseline" in text
    assert "[red]:cat: 90.00% 100 50 kB 200 kB +10.00 (+10.00 to +10.00) vs [/x]" in text


def test_a_browser_shows_the_names_of_arms_as_text_in_legends(chromium, tmp_path):
    write_comparison({"random": arm("random", 0.8), HOSTILE: arm("auto", 0.9)}, tmp_path)
    shown = render(chromium, tmp_path / "report.html")
    assert shown.curves_drawn == 4
    # Once in the table, and once in each chart.
    assert shown.text.count(HOSTILE) == 3
    assert not shown.tags & {"a", "b"}
