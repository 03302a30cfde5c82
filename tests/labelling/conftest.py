import shutil

import pytest

from siftline_central.project import open_store
from siftline_sim.engine import deploy
from siftline_sim.plan import make_plan
from tests.rigs import points, scenario


@pytest.fixture(scope="package")
def made(tmp_path_factory):
    chosen = scenario(sites=2, rounds=0)
    return deploy(tmp_path_factory.mktemp("made"), chosen, make_plan(points(200), chosen)).folder


@pytest.fixture
def store(made, tmp_path):
    """With release 1, two sites, and 100 initial samples."""
    with open_store(shutil.copytree(made, tmp_path / "project")) as store:
        yield store
