"""The web server, as the coordinator's child process."""

import gc
import logging
import socket
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from siftline_central.web.keeper import Pulse, Serve
from siftline_common import console
from siftline_common.children import Parent

if TYPE_CHECKING:
    import uvicorn
    from fastapi import FastAPI


def web_server(app: "FastAPI") -> "uvicorn.Server":
    """`run` it on a socket that listens already."""
    import uvicorn

    config = uvicorn.Config(
        app,
        log_config=None,
        log_level=logging.ERROR,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        lifespan="off",
        ws="none",
        limit_concurrency=500,
    )
    return uvicorn.Server(config)


def _listen(host: str, ports: tuple[int, ...]) -> socket.socket | str:
    family, problem = socket.AF_INET6 if ":" in host else socket.AF_INET, ""
    for port in ports:
        try:
            return socket.create_server((host, port), family=family, backlog=512)
        except OSError as error:
            problem = str(error.strerror).partition(" (while")[0]
    return problem


def main() -> None:
    parent: Parent[Serve | Pulse] = Parent(Serve | Pulse)
    requests = parent.requests()
    order = next(requests)
    assert isinstance(order, Serve)
    if isinstance(listener := _listen(order.host, order.ports), str):
        parent.reply(listener)
        return
    # Connections inherit this; without it, an answer's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    parent.reply(listener.getsockname()[1])
    # The framework takes a second to load, which the coordinator need not wait for.
    from siftline_central.web.app import create_app

    console.start_logging()
    app = create_app(Path(order.folder), order.access, order.settings)
    gc.freeze()  # or a page now and then waits while the collector goes through the framework

    def follow() -> None:
        for pulse in requests:
            app.state.pulse = pulse

    threading.Thread(target=follow, daemon=True).start()
    web_server(app).run([listener])


if __name__ == "__main__":
    main()
