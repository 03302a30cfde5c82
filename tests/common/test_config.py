import pytest

from siftline_central.config import ProjectSettings
from siftline_common.config import load_settings, parse_overrides, render_settings, suggest
from siftline_common.errors import InputError
from siftline_common.units import parse_duration, parse_rate, parse_size


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (parse_size, "1.5 MB", 1_500_000),
        (parse_size, "4kib", 4096),
        (parse_size, "0", 0),
        (parse_duration, "2 days", 172_800),
        (parse_duration, "5min", 300),
        (parse_rate, "864kB/day", 10),
        (parse_rate, "1Mbit/s", 125_000),
    ],
)
def test_quantities_are_read_with_their_units(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        (parse_size, "80"),
        (parse_size, "-1kB"),
        (parse_size, "5Mb"),
        (parse_size, "1,5MB"),
        (parse_duration, "10"),
        (parse_rate, "5MB"),
        (parse_rate, "5MB/0s"),
    ],
)
def test_a_quantity_that_could_mean_two_things_is_refused(parse, text):
    with pytest.raises(InputError, match=text.partition("/")[0]):
        parse(text)


def test_written_settings_read_back_the_same(tmp_path):
    pairs = ["site.share=0.25", "training.flips=true", "broker.url=mqtts://hub.example:1884"]
    settings = load_settings(ProjectSettings, None, parse_overrides(pairs))
    path = tmp_path / "siftline.toml"
    path.write_text(render_settings(settings), encoding="utf-8-sig", newline="\r\n")
    assert (settings.site.share, settings.training.flips) == (0.25, True)
    assert load_settings(ProjectSettings, path) == settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[site]\nbudgit = "1MB/day"', "did you mean 'site.budget'"),
        ('budget = "1MB/day"', "did you mean 'site.budget'"),
        ("[site]\nshare = 2", "site.share"),
        ('[site]\nbudget = "10B/day"', "control traffic"),
        ('[site]\nreport_every = "0s"', "above zero"),
        ('[site]\nburst = "100B"', "at least 2 kB"),
        ('[site]\nselector = "mine.py:Mine"', "named at the site"),
        ('[broker]\nprefix = "a/#"', "prefix"),
        ('[broker]\nurl = "http://hub"', "mqtt://HOST:PORT"),
        ("format = 2", "format = 1"),
        ("[site\n", "line 1"),
    ],
)
def test_a_bad_file_gets_a_message_with_its_name_and_the_cause(tmp_path, text, message):
    path = tmp_path / "siftline.toml"
    path.write_text(text)
    with pytest.raises(InputError, match=message) as caught:
        load_settings(ProjectSettings, path)
    assert str(path) in str(caught.value)


@pytest.mark.parametrize(
    ("written", "given", "start"),
    [(0.5, ("site.share", "2"), "site.share: "), (2, ("site.linger", "1s"), "/.*toml: site.share")],
)
def test_the_file_is_blamed_for_its_own_mistakes_only(tmp_path, written, given, start):
    (path := tmp_path / "siftline.toml").write_text(f"[site]\nshare = {written}")
    with pytest.raises(InputError, match=f"^{start}"):
        load_settings(ProjectSettings, path, [given])


def test_a_suggestion_sees_past_letter_case():
    assert suggest("dnet", ["OK", "DENT"]) == "did you mean 'DENT'?"
