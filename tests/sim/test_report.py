import base64
import dataclasses
import io
import json
import os
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from msgspec.structs import replace
from PIL import Image

from siftline_common.schema import Clips, Column, Images, Sequences, Table
from siftline_sim import gallery
from siftline_sim.report import write_report
from siftline_sim.results import Decision, Exhibit, Outcome, Result, Round, SiteResult, Stretch

HOSTILE = "</script><b>x</b><a href='#y'>\"y\" &amp; %{x}</a>"
UNTESTED = {
    "accuracy": None,
    "initial_accuracy": None,
    "rounds": [Round(0, 1, 0, None, None, 0, 100, 5000), Round(1, 2, 60, None, 0.7, 9, 900, 9000)],
}


class Page(HTMLParser):
    """A page's elements, and the text that a reader sees."""

    def __init__(self, source):
        super().__init__()
        self.elements, self._pieces, self._hidden = [], [], False
        self.feed(source)
        self.text = " ".join("".join(self._pieces).split())
        self.figures = [json.loads(figure) for figure in self.values("data-figure")]
        self.tags = {tag for tag, _ in self.elements}
        self.curves_drawn = sum(name.startswith("trace scatter") for name in self.values("class"))

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        self._hidden = tag in ("script", "style")

    def handle_endtag(self, tag):
        self._hidden = False
        if tag in ("td", "th"):
            self._pieces.append(" ")

    def handle_data(self, data):
        if not self._hidden:
            self._pieces.append(data)

    def values(self, attribute):
        return [attrs[attribute] for _, attrs in self.elements if attribute in attrs]


def make_result(**changes):
    fields = {
        "selector": "auto",
        "limit": "share 0.05",
        "seed": 0,
        "live": False,
        "accuracy": 0.95,
        "initial_accuracy": 0.8,
        "stream_accuracy": 0.9,
        "initial_stream_accuracy": 0.78,
        "samples_seen": 2000,
        "samples_sent": 100,
        "uplink_bytes": 50_000,
        "downlink_bytes": 200_000,
        "first_release_bytes": 100_000,
        "everything_bytes": 1_000_000,
        "releases": 2,
        "retrains": 1,
        "train_seconds": 3.0,
        "samples_by_class": {},
        "samples_by_fidelity": {},
        "uplink_by_kind": {"audit": 10_000, "samples": 40_000},
        "downlink_by_kind": {"releases": 200_000},
        "rounds": [
            Round(0, 1, 0.0, 0.8, None, 0, 1000, 100_000),
            Round(1, 2, 86_400.0, 0.95, 0.9, 100, 50_000, 200_000),
        ],
        "timeline": [Stretch(43_200.0, 0.85, 0.79), Stretch(86_400.0, 0.95, 0.77)],
        "sites": [SiteResult("gate", 2, 2000, 100, 0.9, 50_000, 200_000)],
        "skipped": [],
    }
    fields |= {"metric": "accuracy", "release": 2} | changes
    scores = {key.replace("accuracy", "score"): fields[key] for key in fields if "accuracy" in key}
    rounds = [
        replace(r, score=r.accuracy, stream_score=r.stream_accuracy) for r in fields["rounds"]
    ]
    return Result(**scores | fields | {"rounds": rounds})


def make_exhibit(**changes):
    sure = Exhibit(
        np.zeros((4, 4), np.uint8), "gate", 1, "ok", "ok", "ok", 0.9, "dent", 0.1, "lossless", None
    )
    return dataclasses.replace(sure, **changes)


def make_outcome(**changes):
    return Outcome("Parts", make_result(**changes), b"", Images((4, 4)), [])


@pytest.fixture
def page(tmp_path):
    def write(outcome):
        write_report(outcome, tmp_path / "report.html")
        return Page((tmp_path / "report.html").read_text(encoding="utf-8"))

    return write


def points(figure):
    return [list(zip(trace["x"], trace["y"], strict=True)) for trace in figure["data"]]


def test_headlines_set_the_run_against_the_first_release_and_sending_everything(page):
    text = page(make_outcome()).text
    assert "Test accuracy 95.00% +15.00 points from 80.00% at the first release" in text
    assert "Samples sent 100 5.0% of 2,000 seen" in text
    assert "Bytes up 50 kB 5.0% of sending everything" in text
    assert "moved 250 kB, 25.0% of sending everything (1 MB)" in text


def test_the_metric_leads_the_page(page):
    text = page(make_outcome(metric="balanced accuracy", score=0.6, initial_score=0.5)).text
    assert "Test balanced accuracy 60.00% +10.00 points from 50.00%" in text


def test_decisions_stand_beside_the_oracles_and_shared_keeps_fold(page):
    decisions = [
        *(Decision(600 * i, "keep", 1, f"cost {i}", "keep") for i in (1, 2, 3)),
        Decision(2400, "keep", 1, "cost 4", "retrain"),
        Decision(3000, "retrain", 2, HOSTILE, "keep"),
    ]
    report = page(
        make_outcome(decisions=decisions, changes=[(2000, "Swap")], oracle_retrains_s=[2400])
    )
    assert (
        "30 min keep 1 (×3) keep cost 3 33.3 min scenario Swap 40 min keep 1 retrain" in report.text
    )
    assert f"retrain 2 keep {HOSTILE}" in report.text
    assert [trace["x"] for trace in report.figures[-1]["data"]][1:] == [[50], [40]]


def test_a_run_that_cost_more_than_sending_everything_says_so(page):
    text = page(make_outcome(everything_bytes=100_000)).text
    assert "moved 250 kB, 150 kB more than sending everything (100 kB)" in text


def test_stream_accuracy_stands_in_without_test_data(page):
    report = page(make_outcome(**UNTESTED))
    assert "Stream accuracy 90.00% +12.00 points against 78.00% for never updating" in report.text
    assert "Test accuracy" not in report.text
    assert points(report.figures[0]) == [[(900, 0.7)]]


def test_charts_plot_accuracy_against_uplink_both_directions_and_hours(page):
    uplink, both, rounds, timeline = page(make_outcome()).figures
    assert points(uplink) == [[(1000, 0.8), (50_000, 0.95)]]
    assert points(both) == [[(101_000, 0.8), (250_000, 0.95)]]
    assert points(rounds) == [[(0, 0.8), (24, 0.95)]]
    assert points(timeline) == [[(12, 0.85), (24, 0.95)], [(12, 0.79), (24, 0.77)]]


def test_axes_stay_sensible_around_a_lone_perfect_round(page):
    layout = page(make_outcome(rounds=[Round(0, 1, 0, 1.0, None, 0, 0, 500)])).figures[0]["layout"]
    assert layout["yaxis"]["range"] == [0.999, 1]
    assert layout["xaxis"]["range"] == [0, 1000]


def test_kinds_of_bytes_are_listed_largest_first_and_sites_in_a_table(page):
    text = page(make_outcome()).text
    assert "samples 40 kB 80.0% audit 10 kB 20.0%" in text
    assert "gate 90.00% 2,000 100 50 kB 200 kB 2" in text


def test_a_run_that_measured_nothing_still_has_a_report(page):
    accuracies = ("accuracy", "initial_accuracy", "stream_accuracy", "initial_stream_accuracy")
    counts = ("samples_seen", "samples_sent", "uplink_bytes", "downlink_bytes", "everything_bytes")
    nothing = dict.fromkeys(accuracies) | dict.fromkeys(counts, 0)
    sites = [SiteResult("gate", 0, 0, 0, None, 0, 0)]
    report = page(make_outcome(**nothing, rounds=[], timeline=[], sites=sites))
    assert report.figures == []
    assert "No samples were sent." in report.text
    assert "None" not in report.text


def test_skipped_files_are_named_even_when_the_name_is_not_unicode(page):
    text = page(make_outcome(skipped=["ok/1.png", "ok/\udcff.png"])).text
    assert r"2 files left out of the run ok/1.png ok/\udcff.png" in text


def test_the_page_refers_to_nothing_outside_itself(page):
    report = page(dataclasses.replace(make_outcome(), gallery=[make_exhibit()]))
    assert {link[:5] for link in report.values("src") + report.values("href")} == {"data:"}


@pytest.mark.parametrize(
    ("changes", "selector", "heading", "detail"),
    [
        ({"audit_rate": 0.004}, "random", "Audit draw, 1 in 250", "Labelled “ok”."),
        ({"audit_rate": 0.4, "label": "dent"}, "auto", "Audit draw, 1 in 2.5", "but really “ok”."),
        ({}, "random", "Drawn at random", "Answered “ok” (90%)."),
        ({"confidence": 0.999}, "all", "Everything was sent", "Answered “ok” (over 99%)."),
        ({"label": None}, "auto", "Unlabelled", "Sent without a label."),
        ({"label": "dent"}, "auto", "The label was wrong", "Labelled “dent”, but really “ok”."),
        ({"label": "dent", "true_label": "dent"}, "auto", "A mistake", "(90%). Labelled “dent”."),
        ({"label": "dent", "true_label": None}, "auto", "A mistake", "(90%). Labelled “dent”."),
        (
            {"confidence": 0.55, "runner_up_confidence": 0.4},
            "auto",
            "A close call",
            "Torn between “ok” (55%) and “dent” (40%).",
        ),
        ({}, "auto", "Right, but scored high", "Answered “ok” (90%). Labelled “ok”."),
    ],
)
def test_each_sample_has_its_reason_in_plain_words(changes, selector, heading, detail):
    reason = gallery.reason(make_exhibit(**changes), selector)
    assert reason.heading == heading
    assert detail in reason.detail


@pytest.mark.parametrize(
    ("shape", "size", "mode", "pixelated"),
    [
        ((8, 6), (6, 8), "L", True),
        ((8, 6, 1), (6, 8), "L", True),
        ((8, 6, 5), (6, 8), "RGB", True),
        ((256, 512, 3), (128, 64), "RGB", False),
    ],
)
def test_images_become_small_pngs(shape, size, mode, pixelated):
    exhibit = make_exhibit(sample=np.full(shape, 77, np.uint8))
    picture = gallery.card(exhibit, Images(shape), "auto").picture
    image = Image.open(io.BytesIO(base64.b64decode(picture.uri.partition(",")[2])))
    assert (image.size, image.mode, picture.pixelated) == (size, mode, pixelated)
    assert (np.asarray(image) == 77).all()


def test_a_clip_becomes_a_strip_of_evenly_spaced_frames(page):
    layout = Clips((10, 4, 4, 3))
    exhibit = make_exhibit(sample=np.zeros(layout.shape, np.uint8))
    shown = page(dataclasses.replace(make_outcome(), layout=layout, gallery=[exhibit]))
    assert shown.values("alt") == [f"Frame {n} of a clip from gate" for n in (2, 4, 6, 8, 10)]


def test_rows_name_their_categories_leave_gaps_empty_and_are_cut_short():
    wind = Column("wind", ("north", "south"))
    table = Table((wind, wind, *(Column(f"c{index}") for index in range(9))))
    sample = np.array([1, np.nan, 0.1, np.nan, *range(7)], np.float32)
    row = gallery.card(make_exhibit(sample=sample), table, "auto").row
    assert row.cells[:4] == [("wind", "south"), ("wind", ""), ("c0", "0.1"), ("c1", "")]
    assert (len(row.cells), row.columns_left_out) == (8, 3)


def test_sequences_are_plotted_by_channel_with_gaps_for_missing_values():
    sample = np.array([[0, 4, np.nan, 2, 2], [7] * 5, [np.nan] * 5], np.float32).T
    plot = gallery.card(make_exhibit(sample=sample), Sequences((5, 3)), "auto").plot
    assert plot.paths == [
        "M0.0 100.0h0L25.0 0.0M75.0 50.0h0L100.0 50.0",
        "M0.0 50.0h0L25.0 50.0L50.0 50.0L75.0 50.0L100.0 50.0",
        "",
    ]


def test_thinning_a_long_sequence_keeps_its_spike():
    sample = np.zeros((10_001, 1), np.float32)
    sample[3333] = 1
    (path,) = gallery.card(make_exhibit(sample=sample), Sequences((10_001, 1)), "auto").plot.paths
    assert "L33.3 0.0" in path
    assert path.count("L") < 200


def render(chromium, path):
    """The page at `path` once a browser has run its scripts."""
    command = [
        chromium,
        "--headless",
        # Chromium's sandbox refuses to start as root.
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        f"--user-data-dir={path.parent / 'profile'}",
        "--dump-dom",
        path.as_uri(),
    ]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    return Page(done.stdout)


def test_a_browser_draws_the_charts_and_shows_names_as_text(chromium, tmp_path):
    result = make_result(
        selector=HOSTILE,
        limit=HOSTILE,
        uplink_by_kind={HOSTILE: 1},
        sites=[SiteResult(HOSTILE, 1, 1, 1, 1.0, 1, 1)],
        skipped=[HOSTILE],
    )
    exhibit = make_exhibit(sample=np.zeros(1, np.float32), site=HOSTILE, predicted=HOSTILE)
    outcome = Outcome(HOSTILE, result, b"", Table((Column(HOSTILE, (HOSTILE,)),)), [exhibit])
    write_report(outcome, tmp_path / "report.html")

    shown = render(chromium, tmp_path / "report.html")

    assert shown.curves_drawn == 5
    # The title twice, five times from the result, and four times on the card.
    assert shown.text.count(HOSTILE) == 11
    assert not shown.tags & {"a", "b"}
