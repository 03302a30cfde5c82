import getpass
import logging
import os
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from siftline_central.brokers.embedded import free_port
from tests.rigs import Rig, listens, wait_until


def _program(name):
    # Debian puts Mosquitto in /usr/sbin, which is not on an ordinary user's PATH.
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin:/usr/local/sbin")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


@pytest.fixture(autouse=True)
def _logging():
    """The simulator's commands and the benchmarks turn it off, and tests run them in process."""
    logging.disable(logging.NOTSET)
    for package in ("siftline_central", "siftline_common", "siftline_edge"):
        logging.getLogger(package).setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def chromium():
    return _program("chromium")


@pytest.fixture(scope="session")
def mosquitto_program():
    return _program("mosquitto")


@pytest.fixture
def start_mosquitto(tmp_path_factory, mosquitto_program):
    """Starts a Mosquitto on a port of loopback, with these further lines of config."""
    with ExitStack() as brokers:

        def start(port, *lines):
            config = tmp_path_factory.mktemp("mosquitto") / "mosquitto.conf"
            first = (
                f"user {getpass.getuser()}",
                "set_tcp_nodelay true",
                f"listener {port} 127.0.0.1",
            )
            config.write_text("\n".join([*first, *lines, ""]))
            command = [mosquitto_program, "-c", config]
            broker = brokers.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
            brokers.callback(broker.terminate)
            wait_until(lambda: listens(port))

        yield start


@pytest.fixture
def mosquitto(start_mosquitto):
    """The port of a Mosquitto that lets anyone in."""
    start_mosquitto(port := free_port(), "allow_anonymous true")
    return port


@pytest.fixture(scope="session")
def first_releases(tmp_path_factory):
    return tmp_path_factory.mktemp("first-releases")


@pytest.fixture
def rig(tmp_path_factory, first_releases, request):
    """Makes virtual fleets: real cores, joined by simulated links.

    Tests share first releases, unless they use `monkeypatch`, which may change the training.
    """
    made, shelf = [], None if "monkeypatch" in request.fixturenames else first_releases

    def make(**options):
        made.append(Rig(tmp_path_factory.mktemp("rig"), shelf=shelf, **options))
        return made[-1]

    yield make
    for each in made:
        each.fleet.close()
