import dataclasses
import math
import re

import numpy as np
import pytest

from siftline_central.decisions.divergence import divergence, normal_score
from siftline_central.decisions.drift import Alarm, Detector, KlDetector, Window
from siftline_common.errors import InputError, SiftlineError

pytestmark = pytest.mark.filterwarnings("error")

VIEWS = ("brightness", "contrast", "a mix of a and b", "sharpness")
EVEN = (0.25, 0.25, 0.25, 0.25)
DARK = (0.6, 0.2, 0.1, 0.1)


class Site:
    """Made-up traffic. A window is `size` independent samples, each shown `run` times."""

    def __init__(self, seed=0, setting=0.1, classes="abcd"):
        self.rng = np.random.default_rng(seed)
        self.detector = KlDetector(setting)
        self.classes = list(classes)

    def window(
        self, size=200, run=1, release=1, view=0, shares=EVEN, answers=EVEN, sure=0.9, error=0.05
    ):
        draw = self.rng.multinomial
        inputs = draw(size, [shares if i == view else EVEN for i in range(len(VIEWS))])
        confidence = draw(size, [0] * 5 + [1 - sure, 0, 0, 0, sure])
        wrong = int(self.rng.binomial(size, error))
        counts = inputs * run, draw(size, answers) * run, confidence * run
        return Window(release, *counts, size * run, wrong * run)

    def tell(self, window):
        return self.detector.update(window, VIEWS, self.classes)

    def report(self, count, **traffic):
        return [alarm for _ in range(count) for alarm in self.tell(self.window(**traffic))]


def test_divergence_is_the_g_statistic():
    g, freedom = divergence(np.array([30.0, 10, 0]), np.array([10.0, 30, 0]))
    assert g == pytest.approx(4 * (30 * math.log(1.5) + 10 * math.log(0.5)))
    assert freedom == 1


@pytest.mark.parametrize(("ratio", "above", "below"), [(12.55, 3, 10), (11.38, 1, 120)])
def test_scores_match_the_table_of_f_at_one_in_a_thousand(ratio, above, below):
    assert normal_score(np.array(ratio), above, below) == pytest.approx(3.09, abs=0.05)


@pytest.mark.parametrize(
    ("shift", "signal", "words"),
    [
        ({"shares": DARK}, "inputs", "brightness fell"),
        ({"shares": (0.45, 0.05, 0.05, 0.45)}, "inputs", "brightness changed"),
        ({"shares": DARK, "view": 2}, "inputs", "a mix of a and b changed"),
        ({"answers": (0.1, 0.1, 0.7, 0.1)}, "predictions", "answers of “c” rose from 2.% to ..%"),
        ({"sure": 0.5}, "confidence", "confidence fell from 91% to 7.%"),
        ({"error": 0.25}, "errors", "errors rose from .% to ..%"),
    ],
)
def test_one_shift_raises_one_alarm_that_says_what_moved(shift, signal, words):
    site = Site()
    assert site.report(20) == []
    (alarm,) = site.report(2, **shift)
    assert alarm.signal == signal
    assert re.fullmatch(words, alarm.what)
    assert site.report(30, **shift) == []


def test_conditions_that_return_are_told_each_time():
    site = Site()
    site.report(12)
    assert [len(site.report(12, shares=shares)) for shares in (DARK, EVEN) * 3] == [1] * 6


def test_fewer_errors_are_no_drift():
    site = Site()
    assert site.report(20, error=0.3) + site.report(10, error=0.01) == []


def test_false_alarms_follow_the_setting():
    assert 5 <= len(Site(setting=50).report(600)) <= 30


@pytest.mark.parametrize(("size", "run"), [(200, 1), (10, 20), (2, 100), (1, 200)])
def test_runs_of_one_frame_raise_no_alarm(size, run):
    assert Site(setting=1).report(150, size=size, run=run) == []


def test_scenes_that_outlast_a_report_raise_no_alarm():
    site = Site(setting=1)
    for _ in range(30):
        scene = site.window(size=1, run=200)
        assert not any(site.tell(scene) for _ in range(site.rng.integers(1, 20)))


def test_a_covered_lens_is_not_taken_for_a_scene():
    site = Site()
    site.report(10)
    assert site.report(1, size=1, run=200)


def test_traffic_that_never_varies_is_watched_in_the_end():
    site = Site()
    same = dataclasses.replace(site.window(size=1, run=200), wrong=0)
    assert not any(site.tell(same) for _ in range(60))
    assert site.tell(dataclasses.replace(same, wrong=50))


@pytest.mark.parametrize("run", [1, 30])
def test_windows_of_any_size_raise_no_alarm(run):
    site = Site(setting=1)
    sizes = (10 ** site.rng.uniform(0, 6, 200)).astype(int)
    assert not any(site.report(1, size=size, run=run) for size in sizes)
    assert site.report(8, size=100_000, run=run, shares=DARK)


def test_a_huge_window_is_not_held_to_a_precision_that_the_stream_never_showed():
    site = Site()
    site.report(30)
    assert site.report(1, size=10**7, shares=(0.27, 0.25, 0.25, 0.23)) == []


def test_single_samples_add_up_to_an_alarm():
    site = Site()
    assert site.report(600, size=1) == []
    assert site.report(200, size=1, shares=DARK) == [Alarm("inputs", "brightness fell")]


def test_gradual_drift_is_found():
    site = Site()
    site.report(20)
    assert any(site.report(1, error=0.05 + i / 2000) for i in range(200))


def test_a_release_is_no_drift_even_when_reports_cross_or_it_is_rolled_back():
    site, other = Site(), {"release": 2, "answers": DARK, "sure": 0.4, "error": 0.3}
    assert site.report(15) + site.report(3, **other) + site.report(1) == []
    assert site.report(10, **other) + site.report(10) == []


def test_inputs_are_compared_across_releases():
    site = Site()
    site.report(15)
    assert site.report(1, release=2, shares=DARK) == [Alarm("inputs", "brightness fell")]


def test_errors_are_watched_from_the_second_report_of_a_release():
    site = Site()
    assert not any(site.report(5, release=release) for release in range(5))
    assert site.report(1, release=5) == []
    assert [alarm.signal for alarm in site.report(1, release=5, error=0.35)] == ["errors"]


def test_labels_may_come_alone():
    site, nothing = Site(), np.zeros(0, int)
    labels = Window(1, np.zeros((len(VIEWS), 4), int), nothing, nothing, 300, 6)
    for _ in range(10):
        assert site.tell(dataclasses.replace(site.window(), labelled=0, wrong=0)) == []
        assert site.tell(labels) == []
    alarms = site.tell(dataclasses.replace(labels, wrong=42))
    assert alarms == [Alarm("errors", "errors rose from 2% to 14%")]


def test_errors_in_bursts_raise_no_alarm_while_inputs_are_independent():
    site = Site(setting=1)
    for _ in range(200):
        wrong = 20 * int(site.rng.binomial(10, 0.2))
        assert site.tell(dataclasses.replace(site.window(), wrong=wrong)) == []


def test_a_thousand_classes_fit_a_small_state():
    site = Site(classes=map(str, range(1000)))
    for release in range(5):
        assert site.report(30, release=release, answers=np.full(1000, 0.001)) == []
    assert len(site.detector.save()) < 8000
    (alarm,) = site.report(1, release=4, answers=np.arange(8) == 7)
    assert re.fullmatch("answers of “7” and 49 more rose from [4-6]% to 100%", alarm.what)


def test_a_restored_detector_carries_on():
    site, twin = Site(setting=20), Site(setting=20)
    assert isinstance(site.detector, Detector)
    for i in range(60):
        window = site.window(release=i // 25, error=0.05 if i < 40 else 0.3)
        saved, twin.detector = twin.detector.save(), KlDetector(20)
        twin.detector.restore(saved)
        assert twin.tell(window) == site.tell(window)


@pytest.mark.parametrize("damage", [lambda s: b"", lambda s: b"\xff" + s[1:], lambda s: s[:-9]])
def test_a_damaged_state_is_refused(damage):
    with pytest.raises(SiftlineError, match="state is"):
        KlDetector().restore(damage(KlDetector().save()))


@pytest.mark.parametrize("setting", [0, -1, 1001, math.nan])
def test_an_impossible_rate_is_refused(setting):
    with pytest.raises(InputError, match="false_alarms_per_1000"):
        KlDetector(setting)
