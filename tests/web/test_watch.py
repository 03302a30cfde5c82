import threading
from concurrent.futures import Future, ThreadPoolExecutor

from siftline_sim import watch
from tests.rigs import wait_until
from tests.web.serving import client_for


def test_the_watched_demo_keeps_a_changing_fleet_behind_the_dashboard(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setitem(watch._SETTINGS, "training.steps", 10)
    monkeypatch.setitem(watch._SETTINGS, "training.flips", False)
    monkeypatch.setitem(watch._SETTINGS, "retraining.policy", "never")
    monkeypatch.setattr(watch, "FIRST_CHANGE_S", 0)
    caplog.set_level("INFO", watch.__name__)
    stop, link = threading.Event(), Future()

    def stored():
        assert not running.done(), running.result()
        if not link.done():
            return None
        fleet = client_for(*link.result().split("/login#")).get("/api/v1/fleet").json()
        return all(site["samples"] for site in fleet["sites"]) and fleet

    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(watch.watch, tmp_path, ("127.0.0.1", 0), stop, link.set_result)
        try:
            fleet = wait_until(lambda: stop.wait(0.3) or stored(), 120)
        finally:
            stop.set()
    running.result()
    assert [site["name"] for site in fleet["sites"]] == list(watch.SITES)
    assert 600 < fleet["labelled_samples"] < fleet["samples"]
    assert "the camera at north-gate has changed" in caplog.text
