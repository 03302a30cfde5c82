"""The web application of one project."""

import sqlite3
from importlib import metadata
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from siftline_central.web import commands, labelling, pages
from siftline_central.web.access import Access
from siftline_central.web.guard import Guard, refusal
from siftline_central.web.routing import API
from siftline_common.errors import InputError, SiftlineError


def create_app(folder: Path, access: Access) -> FastAPI:
    app = FastAPI(
        title="Siftline coordinator",
        version=metadata.version("siftline"),
        docs_url=None,  # FastAPI's own pages load their scripts from the internet
        redoc_url=None,
    )
    app.state.folder, app.state.access = folder, access
    for part in (labelling, commands):
        app.include_router(part.router, prefix=API)
    app.include_router(pages.router)
    app.mount("/static", pages.Files())
    app.add_middleware(Guard, access=access, pages=tuple(pages.PAGES))
    for kind in (HTTPException, RequestValidationError, SiftlineError, sqlite3.OperationalError):
        app.add_exception_handler(kind, _explain)
    return app


def _explain(_: Request, error: Exception) -> Response:
    match error:
        case HTTPException():
            return refusal(error.status_code, error.detail, dict(error.headers or {}))
        case RequestValidationError():
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"])).encode(errors="replace").decode()
            return refusal(400, f"{place}: {first['msg']}")
    return refusal(400 if isinstance(error, InputError) else 503, str(error))
