"""Files that are not as they were written."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from chaos_drills import first_bytes, overwrite
from chaos_rig import bars
from click.testing import CliRunner
from msgspec.structs import replace

from siftline_central import invites
from siftline_central.brokers.embedded import free_port
from siftline_central.cli import main
from siftline_common.errors import InputError
from siftline_edge import Agent
from siftline_edge.status import read_status
from tests.rigs import wait_until

IMAGES, LABELS = bars(300, np.random.default_rng(1))
DATABASE = Path("site/agent.db")


@pytest.fixture(scope="module")
def template(made, tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    project = shutil.copytree(made, folder / "project")
    invite = invites.invite_site(project, "gate", with_model=True)
    replace(invite, broker=f"mqtt://127.0.0.1:{free_port()}").write(folder / "invite")
    with Agent.open(folder / "site", folder / "invite") as agent:
        agent.predict_batch(IMAGES, LABELS)
    return folder


@pytest.fixture(autouse=True)
def here(template, tmp_path, monkeypatch):
    """A `project`, and a `site` without a link, which has 300 samples in its spool."""
    shutil.copytree(template, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def after_one_more_sample(**options):
    with Agent.open("site", **options) as agent:
        assert agent.predict(IMAGES[0], LABELS[0]).release == 1
        agent.flush()
        return agent.status()


def test_a_bad_page_that_is_met_while_running_costs_only_the_samples_on_it(monkeypatch):
    monkeypatch.setattr("siftline_edge.agent._RECOVERY_S", 0.01)
    overwrite(DATABASE, IMAGES[150].tobytes(), whole_page=True)
    with Agent.open("site") as agent:
        wait_until(lambda: agent.status()["damaged"])
        status = agent.status()
    assert 0 < status["damaged"] <= 4096 // IMAGES[0].size
    assert status["waiting"] == 300 - status["damaged"]
    assert any("is mended" in problem for problem in status["problems"])


@pytest.mark.parametrize(
    "ruin",
    [
        lambda content: random.Random(0).randbytes(len(content)),
        lambda content: content[:5000],
        lambda _: b"",
    ],
    ids=["noise", "cut short", "empty"],
)
def test_a_site_outlives_its_database_without_an_invite_and_counts_the_loss(ruin):
    DATABASE.write_bytes(ruin(DATABASE.read_bytes()))
    assert read_status(Path("site"))["problems"]
    status = after_one_more_sample()
    assert [status[key] for key in ("seen", "damaged", "waiting")] == [301, 300, 1]


def test_a_private_site_stays_private_when_its_database_is_gone():
    Agent.open("site", private=True).close()
    DATABASE.unlink()
    Path("site/spare.state").unlink()
    assert after_one_more_sample(invite="invite")["private"]


def test_a_damaged_model_is_restored_from_its_spare_and_a_damaged_spare_from_the_model():
    query = "SELECT content FROM file_blocks ORDER BY length(content) DESC"
    spare = Path("site/spare.model")
    sound = spare.read_bytes()
    overwrite(DATABASE, first_bytes(DATABASE, query))
    assert after_one_more_sample()["waiting"] == 301
    spare.write_bytes(sound[:-1])
    after_one_more_sample()
    assert spare.read_bytes() == sound


def test_a_site_that_has_lost_its_identity_asks_for_the_invite():
    for path in (DATABASE, Path("site/spare.state")):
        path.write_bytes(b"noise" * 1000)
    with pytest.raises(InputError, match="start with --invite"):
        Agent.open("site")
    assert after_one_more_sample(invite="invite")["site"] == "gate"


def test_status_shows_a_full_disk_which_the_agent_could_not_write_down(monkeypatch):
    usage = shutil.disk_usage(".")
    assert "disk is full" not in str(read_status(Path("site")))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
    assert "disk is full" in read_status(Path("site"))["problems"][-1]


def test_a_damaged_store_is_named_and_not_backed_up():
    path = Path("project/coordinator.db")
    overwrite(path, first_bytes(path, "SELECT raw FROM samples"), whole_page=True)
    result = CliRunner().invoke(main, ["backup", "project", "--out", "copy"])
    assert (result.exit_code, Path("copy").exists()) == (2, False)
    assert f"{path} is damaged" in result.output
