"""The web server, as the coordinator's child process."""

import uvicorn
from fastapi import FastAPI


def web_server(app: FastAPI) -> uvicorn.Server:
    """`run` it on a socket that listens already."""
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        lifespan="off",
        ws="none",
        limit_concurrency=500,
    )
    return uvicorn.Server(config)
