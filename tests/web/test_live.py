"""The dashboard of a real `siftline-central run`."""

import shutil
import socket
from contextlib import closing, suppress
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

from siftline_central.invites import invite_site
from siftline_central.project import read_settings
from siftline_central.web import keeper
from siftline_central.web.keeper import ADDRESS_FILE, Dashboard
from siftline_common.errors import InputError
from siftline_edge import Agent
from tests.rigs import command, running, status, wait_until
from tests.web.serving import client_for


@pytest.fixture
def folder(new_project, tmp_path):
    return Path(shutil.copytree(new_project, tmp_path / "central"))


def healthy(address):
    with suppress(httpx.TransportError):
        return client_for(address, "").get("/health").is_success


def test_an_operator_tunes_deploys_to_a_live_site_and_rolls_back(folder, tmp_path, visit, capfd):
    invite_site(folder, "gate/3 #+").write(tmp_path / "invite")
    with (
        running("central", "run", folder),
        Agent.open(tmp_path / "site", tmp_path / "invite") as gate,
    ):
        gate.wait_for_model(timeout=60)
        address, token = command("central", "dashboard", folder).stdout.strip().split("/login#")
        wait_until(lambda: healthy(address))
        page = visit(address, "/tuner", token)
        run = page.get_by_role("button", name="Run the tuner")
        page.get_by_label("Epochs, from").fill("90")
        run.click()
        expect(page.locator("#toasts")).to_contain_text("runs backwards")
        ranges = {"Epochs, from": "5", "Epochs, to": "10", "Layers, to": "2", "Width, to": "8"}
        page.get_by_text("More settings").click()
        for name, value in (ranges | {"Most trials": "3", "Longest trial": "2min"}).items():
            page.get_by_label(name).fill(value)
        run.click()
        expect(page.locator("#study")).to_contain_text("wait for the operator's choice")
        expect(page.locator("#trials tbody tr")).to_have_count(3)
        expect(page.locator("#pareto")).to_contain_text("Pareto front")
        assert gate.release == 1

        best = page.locator(".candidate").first
        best.get_by_role("button").click()
        gate.wait_for_model(timeout=60, release=2)
        recipe = status("central", folder)["tuned"]
        assert best.locator("h3").text_content().lower() == f"1{recipe.split(';')[0]}".lower()
        best.get_by_role("link", name="Release 2").click()
        expect(page.locator("#rollout")).to_contain_text("Release 2 serves at 1 of 1 site")
        expect(page.locator("#release")).to_contain_text("All the evidence")

        page.get_by_role("button", name="Roll back to release 1").click()
        page.get_by_role("dialog").get_by_role("button", name="Roll back").click()
        wait_until(lambda: gate.release == 1)
        expect(page.locator("#rollout")).to_contain_text("Release 1 serves at 1 of 1 site")
        expect(page.locator("#history")).to_contain_text("withdrawn")

        page.get_by_role("link", name="Training").click()
        page.get_by_role("button", name="Retrain now").click()
        expect(page.locator("#now")).to_contain_text("The last training: release 3")
        expect(page.locator("#loss .point")).to_have_count(10)
    logged = "".join(capfd.readouterr())
    assert (f"the dashboard is at {address}" in logged, token in logged) == (True, False)
    assert not healthy(address)
    assert not (folder / ADDRESS_FILE).exists()


def test_the_server_takes_another_port_if_it_may_and_comes_back_on_it(folder, monkeypatch):
    settings = read_settings(folder)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(InputError, match=f"127.0.0.1:{port}: Address already in use"):
            Dashboard(folder, settings, ("127.0.0.1", port))
        monkeypatch.setattr(keeper, "_PORTS", (port, 0))
        with closing(Dashboard(folder, settings)) as web:
            web._child._process.kill()
            web.pulse(connected=True)
            wait_until(lambda: web.pulse(connected=True) or healthy(web.url))
            assert not web.url.endswith(f":{port}")
            maps = Path(f"/proc/{web._child._process.pid}/maps").read_text()
            assert ("pydantic" in maps, "torch" in maps) == (True, False)


def test_only_loopback_may_go_without_a_token(folder):
    with pytest.raises(InputError, match="loopback only"):
        Dashboard(folder, read_settings(folder), ("0.0.0.0", 0), guarded=False)
