import os
import shutil
import socket
import subprocess

import pytest

from siftline_central.brokers.embedded import free_port
from tests.rigs import Rig, wait_until


def _program(name):
    # Debian puts Mosquitto in /usr/sbin, which is not on an ordinary user's PATH.
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin:/usr/local/sbin")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


@pytest.fixture(scope="session")
def chromium():
    return _program("chromium")


@pytest.fixture
def mosquitto(tmp_path_factory):
    """The port of a Mosquitto on loopback."""
    port = free_port()
    config = tmp_path_factory.mktemp("mosquitto") / "mosquitto.conf"
    config.write_text(f"listener {port} 127.0.0.1\nallow_anonymous true\nset_tcp_nodelay true\n")

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = [_program("mosquitto"), "-c", config]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as broker:
        try:
            wait_until(listens)
            yield port
        finally:
            broker.terminate()


@pytest.fixture
def rig(tmp_path_factory):
    """Makes virtual fleets: real cores, joined by simulated links."""
    made = []

    def make(**options):
        made.append(Rig(tmp_path_factory.mktemp("rig"), **options))
        return made[-1]

    yield make
    for each in made:
        each.fleet.close()
