import io
import itertools
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from siftline_edge.sources import folder, ledger, scanner
from tests.edge.sources.conftest import picture, pixels
from tests.rigs import wait_until

_markers = itertools.count()


def put(name, content):
    (path := Path("cam", name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def settled(site, suffix="png", content=None):
    """The answers once a later file has been answered, so that earlier ones had their chance."""
    put(name := f"marker-{next(_markers)}.{suffix}", content or picture("dark"))
    wait_until(lambda: any(id_.startswith(name) for id_, _ in site.labels()), 20)
    return [pair for pair in site.labels() if not pair[0].startswith("marker")]


def test_a_restart_repeats_nothing_and_misses_nothing(site):
    put("a.png", picture("dark"))
    put("2027/01/b.JPG", picture("light", "JPEG"))
    put(".hidden/c.png", picture("dark"))
    put("d.png.part", picture("dark"))
    with site.run(watch="cam") as agent:
        site.answers(2)
        assert agent.label("2027/01/b.JPG", "light")
    put("old.png", picture("light"))
    os.utime("cam/old.png", (0, 0))
    os.utime("cam/a.png", (9, 9))  # as a copy from a backup does
    with site.run(watch="cam"):
        found = settled(site)
    assert sorted(found) == [("2027/01/b.JPG", "light"), ("a.png", "dark"), ("old.png", "light")]
    assert site.counts("watch cam")["answered"] == 4
    assert Path("cam/a.png").read_bytes() == picture("dark")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP"])
def test_a_file_that_decodes_before_it_is_whole_waits(site, kind):
    whole = picture("light", kind, side=128)
    start = {"JPEG": whole[:-900] + bytes(9000), "PNG": whole[:-12], "BMP": whole[:2000]}[kind]
    start = start.ljust(len(whole), b"\0") if kind == "BMP" else start
    Image.open(io.BytesIO(start)).load()
    with site.run(watch="cam"):
        put(name := f"a.{kind}", start)
        assert settled(site) == []
        put(name, whole)
        site.answers(2)
        assert settled(site) == [(name, "light")]
    assert site.counts("watch cam")["rejected"] == 0


def test_an_unreadable_file_is_counted_once_and_answered_if_it_is_mended(site):
    put("bad.jpg", picture("dark", "JPEG", 64)[:-2])
    put("empty.png", b"")
    os.mkfifo("cam/pipe.png")
    with site.run(watch="cam", watch_patience="50ms"):
        site.wait("watch cam", "rejected", lambda count: count == 2)
    with site.run(watch="cam", watch_patience="50ms"):
        assert settled(site) == []
        put("bad.jpg", picture("dark", "JPEG", 64))
        assert site.labels(2)[1] == ("bad.jpg", "dark")
    assert site.counts("watch cam")["rejected"] == 2


def test_a_camera_may_overwrite_one_name(site, monkeypatch):
    monkeypatch.setattr(scanner, "_RECENT_FILES", 0)  # so that the sweep must find it
    shades = ["dark", "light", "dark"]
    with site.run(watch="cam"):
        for count, shade in enumerate(shades, 1):
            put("latest.bmp", picture(shade, "BMP", seed=count))
            site.answers(count)
    assert site.labels() == [("latest.bmp", shade) for shade in shades]


def test_a_camera_that_never_stands_still_is_answered(site):
    seeds = itertools.count()
    with site.run(watch="cam"):
        wait_until(
            lambda: put("now.png", picture("dark", seed=next(seeds))) or len(site.answers()) > 1
        )


def test_a_folder_may_vanish_and_return(site):
    put("day/a.png", picture("dark"))
    with site.run(watch="cam") as agent:
        site.answers(1)
        Path("cam").rename("away")
        site.wait("watch cam", "problem")
        assert "watch cam: cam/: No such file or directory" in agent.status()["problems"]
        Path("away/day/b.png").write_bytes(picture("light"))
        Path("away").rename("cam")
        assert site.labels(2) == [("day/a.png", "dark"), ("day/b.png", "light")]
        site.wait("watch cam", "problem", lambda problem: not problem)
    Path("cam").rename("away")
    with site.run(watch="cam"):  # a share that is mounted late
        Path("away").rename("cam")
        assert len(settled(site)) == 2


def test_new_files_are_found_where_folders_keep_no_time(site, monkeypatch):
    monkeypatch.setattr(scanner, "_COARSE_S", 0)
    monkeypatch.setattr(scanner, "stamp_of", lambda status: (1, 1))
    monkeypatch.setattr(folder, "stamp_of", lambda status: (len(picture("dark")), 1))
    monkeypatch.setattr(scanner.Scanner, "stamp", lambda *_: (len(picture("dark")), 1))
    with site.run(watch="cam"):
        for _ in range(3):
            settled(site)


def test_deleted_files_are_forgotten_and_a_long_backlog_is_all_answered(site, monkeypatch):
    monkeypatch.setattr(ledger, "GONE_FILES", 5)
    monkeypatch.setattr(folder, "_MOST_WAITING", 20)
    for number in range(50):
        put(f"day/{number}.png", picture("dark"))

    def rows():
        with closing(sqlite3.connect(next(Path("site/inputs").glob("*.db")))) as database:
            query = "SELECT (SELECT count(*) FROM files), (SELECT count(*) FROM gone)"
            return database.execute(query).fetchone()

    with site.run(watch="cam"):
        assert len({id_ for id_, _ in site.labels(50)}) == 50
        shutil.rmtree("cam/day")
        assert len(settled(site)) == 50
        wait_until(lambda: rows() == (1, 5), 20)


@pytest.mark.parametrize(("asked", "labelled"), [(False, 0), (True, 1)])
def test_only_a_known_class_gives_a_label_and_only_if_asked(site, asked, labelled):
    put("Dark/a.png", picture("dark"))
    put("2027-01-04/b.png", picture("dark"))
    with site.run(watch="cam", watch_labels=asked) as agent:
        site.answers(2)
        assert agent.status()["labelled"] == labelled


def test_ids_differ_between_folders_and_odd_names_can_be_labelled(site):
    odd = ["x" * 240 + ".png", "tab\t.png", os.fsdecode(b"\xff.png")]
    for name in ["in/a.png", "out/a.png", *(f"in/{name}" for name in odd)]:
        put(name, picture("dark"))
    with site.run(watch=["cam/in", "cam/out"]):
        assert {"in/a.png", "out/a.png"} < {id_ for id_, _ in site.labels(5)}
        put("in/_labels/today.csv", f"id,label\nout/a.png,dark\nin/{odd[0]},light\nin/a.png,\n")
        assert site.wait("watch cam/in", "labels") == 2
        put("in/_labels/later.csv", "id,label\nin/a.png,dark\na.png,dark\n")
        assert "1 of 2 labels found no sample, such as that for 'a.png'" in site.wait(
            "watch cam/in", "last_rejection"
        )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_growing_table_gives_each_whole_row_once(site, encoding):
    text = "x1;x0;side\n0;2,5;right\n0;-2,5;\n0;-"
    with site.run("table", watch="cam") as agent:
        put("log.csv", text.encode(encoding))
        rows = [("log.csv#1", "right"), ("log.csv#2", "left")]
        assert settled(site, "csv", "x0,x1\n1,1\n") == rows
        assert agent.status()["labelled"] == 1
    put("log.csv", (text + "3,5;\n").encode(encoding))
    with site.run("table", watch="cam"):
        assert settled(site, "csv", "x0,x1\n1,1\n") == [*rows, ("log.csv#3", "left")]


def test_a_bad_line_is_reported_though_its_log_never_stands_still(site, monkeypatch):
    stamp = scanner.Scanner.stamp

    def growing(self, name):
        with Path("cam/log.csv").open("a") as log:
            log.write("3,0\n")
        return stamp(self, name)

    put("log.csv", "x0,x1\n3,0\n3,0\n3,oops\n")
    monkeypatch.setattr(folder, "_RESTLESS_S", 0)
    monkeypatch.setattr(scanner.Scanner, "stamp", growing)
    with site.run("table", watch="cam", watch_patience="50ms"):
        cause = site.wait("watch cam", "last_rejection")
    assert ("line 4" in cause, "--ignore" in cause) == (True, False)
    monkeypatch.setattr(scanner.Scanner, "stamp", stamp)
    with site.run("table", watch="cam"):
        put("log.csv", "x0,x1\n3,0\n3,0\n-3,0\n")
        assert site.labels(3)[2] == ("log.csv#3", "left")


def test_a_damaged_ledger_costs_repeats_and_no_files(site):
    put("a.png", picture("dark"))
    with site.run(watch="cam"):
        site.answers(1)
    next(Path("site/inputs").glob("*.db")).write_bytes(b"junk" * 1000)
    with site.run(watch="cam"):
        assert site.labels(2) == [("a.png", "dark")] * 2


def test_rows_take_their_ids_from_a_column_and_arrays_are_read(site):
    put("a.csv", "order,x0,x1\n0017,3,0\n,-3,0")
    np.save("cam/one.npy", np.array([3.0, 0]))
    np.savez("cam/many.npz", x_train=np.array([[-3.0, 0]]))
    with site.run("table", watch="cam", id_column="order", watch_patience="50ms"):
        assert dict(site.labels(4)) == {
            "0017": "right",
            "a.csv#2": "left",
            "one.npy": "right",
            "many.npz#1": "left",
        }


def test_a_stop_in_the_middle_of_a_large_file_resumes_there(site, monkeypatch):
    monkeypatch.setattr("siftline_edge.sources.feed._BATCH_SAMPLES", 2)
    np.save("cam/a.npy", np.stack([pixels("dark")] * 40))
    flush = folder.Feed.flush
    with monkeypatch.context() as patch:
        patch.setattr(folder.Feed, "flush", lambda feed: (flush(feed), feed.stop.set()))
        with site.run(watch="cam"):
            site.answers(2)
    assert len(site.answers()) == 2
    with site.run(watch="cam"):
        assert [id_ for id_, _ in site.labels(40)] == [f"a.npy#{n}" for n in range(1, 41)]
