"""These tests are a short version of benchmarks/chaos.py, and use its parts."""

import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))


@pytest.fixture(scope="package")
def made(tmp_path_factory):
    from chaos_rig import bars_project

    return bars_project(tmp_path_factory.mktemp("bars"))
