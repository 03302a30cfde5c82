"""A project's dashboard on a thread, for a client or a browser."""

import socket
import ssl
import threading
from contextlib import contextmanager

import httpx

from siftline_central.project import read_settings
from siftline_central.web.access import Access
from siftline_central.web.app import create_app
from siftline_central.web.server import web_server

TOKEN = "a-token-for-the-tests"
_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading certificates takes longer than a test


def client_for(address, token=TOKEN):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.Client(
        base_url=address, headers=headers, timeout=60, trust_env=False, verify=_NO_TLS
    )


@contextmanager
def _on_a_thread(work, stop):
    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield
    finally:
        stop()
        thread.join()


@contextmanager
def served(folder):
    """The address of the folder's dashboard. Nothing carries out its commands."""
    server = web_server(create_app(folder, Access(TOKEN), read_settings(folder)))

    def stop():
        server.should_exit = server.force_exit = True

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        _on_a_thread(lambda: server.run([listener]), stop),
    ):
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def stepping(rig):
    """Keeps a virtual fleet going, to carry out commands. Leave the rig alone meanwhile."""
    stop = threading.Event()

    def work():
        while not stop.wait(0.05):
            rig.fleet.coordinator.step()
            rig.wait(1)

    return _on_a_thread(work, stop.set)
