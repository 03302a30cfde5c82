import json
import os
import shutil
import socket
import sqlite3
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

from click.testing import CliRunner

from siftline_central import project
from siftline_central.brokers.embedded import free_port
from siftline_central.config import ProjectSettings
from siftline_central.service import serve
from siftline_central.status import read_status as central_status
from siftline_common.config import load_settings, render_settings
from siftline_common.database import own_folder
from siftline_edge import Agent
from siftline_edge.cli import main
from siftline_edge.state import load_state
from siftline_edge.status import read_status
from tests.rigs import wait_until


def doctor(*options, timeout=2):
    done = CliRunner().invoke(main, ["doctor", "site", "--json", f"--timeout={timeout}", *options])
    report = json.loads(done.stdout)
    assert done.exit_code == (not report["ok"])
    assert all(check["advice"] for check in report["checks"] if check["result"] == "failed")
    return {
        c["check"]: c["detail"] for c in report["checks"] if c["result"] in ("failed", "warning")
    }


@contextmanager
def coordinator(projects, broker):
    folder, stop = Path(shutil.copytree(projects("images")[0], "central")), threading.Event()
    file = folder / "siftline.toml"
    file.write_text(render_settings(load_settings(ProjectSettings, file, [("broker.url", broker)])))
    with own_folder(folder):
        settings = project.read_settings(folder)
        thread = threading.Thread(target=serve, args=(folder, settings, stop.is_set))
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


def test_a_sound_site_passes_pays_for_its_probe_and_is_left_alone_while_it_runs(
    site, projects, mosquitto
):
    site.invite(broker=(broker := f"mqtt://127.0.0.1:{mosquitto}"))
    assert doctor("--invite=invite", timeout=0.5)["coordinator"] == "it does not answer"
    with closing(sqlite3.connect("site/agent.db")) as database:
        state = load_state(database)
    assert 0 < state.counters.uplink_bytes <= state.settings.burst_bytes - state.tokens
    with coordinator(projects, broker):
        wait_until(lambda: doctor() == {})
        assert [doctor() for _ in range(6)] == [{}] * 6
        with Agent.open("site") as agent:
            wait_until(lambda: agent.status()["desired_release"] and not agent.busy)
            connecting = agent.status()["uplink_by_kind"]["connection"]
            assert doctor() == {}
            assert agent.status()["uplink_by_kind"]["connection"] == connecting
        assert central_status(Path("central"))["sites"]["gate"]["problems"] == []


def test_it_tells_a_missing_broker_from_a_silent_one_and_from_a_bad_login(site, start_mosquitto):
    site.invite(broker=f"mqtt://me:hunter2@127.0.0.1:{(port := free_port())}", model=None)
    found = doctor("--invite=invite")
    assert (set(found), "refused" in found["broker"]) == ({"broker", "model"}, True)
    assert read_status(Path("site"))["uplink_bytes"] == 0
    with socket.create_server(("127.0.0.1", port)):
        assert "no answer in 0.3 s" in doctor(timeout=0.3)["broker"]
    Path("passwords").touch()
    start_mosquitto(port, f"password_file {Path('passwords').absolute()}")
    found = doctor()
    assert (set(found), "hunter2" in str(found)) == ({"credentials", "model"}, False)
    Path("site/agent.toml").write_text('uplink_limit = "10B"')
    assert "uplink_limit" in doctor()["broker"]


def test_it_finds_a_clock_gone_back_a_full_disk_and_a_damaged_model(site, monkeypatch):
    site.invite()
    assert set(doctor("--invite=invite")) == {"broker"}
    with closing(sqlite3.connect("site/agent.db")) as database, database:
        database.execute("UPDATE models SET file = x'00'")
    os.utime("site/agent.db", (tomorrow := time.time() + 86_400, tomorrow))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(9, 8, 1))
    assert set(doctor()) == {"broker", "clock", "disk", "model"}


def test_a_damaged_or_lost_database_is_left_for_the_agent_to_mend(site):
    with site.run():
        pass
    Path("site/agent.db").write_bytes(b"junk" * 1000)
    assert "damaged" in doctor()["disk"]
    Path("site/agent.db").unlink()
    assert "is gone" in doctor("--invite=invite")["disk"]
    assert not Path("site/agent.db").exists()


def test_a_check_that_hangs_is_given_up(site, monkeypatch):
    site.invite()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: threading.Event().wait(5))
    assert "did not end" in doctor("--invite=invite", timeout=0.3)["disk"]
