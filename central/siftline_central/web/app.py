"""The web application of one project."""

import sqlite3
from importlib import metadata
from pathlib import Path

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from siftline_central.config import ProjectSettings
from siftline_central.web import (
    commands,
    export,
    fleet,
    labelling,
    monitoring,
    pages,
    releases,
    training,
    tuner,
)
from siftline_central.web.access import Access
from siftline_central.web.guard import Guard, refusal
from siftline_central.web.keeper import Pulse
from siftline_central.web.routing import API, Answer
from siftline_common.errors import InputError, SiftlineError
from siftline_common.web_guard import WebGuard

MOST_BODY_BYTES = 1_000_000
_ABOUT = (
    "Send the token in the project's `dashboard.token` as `Authorization: Bearer TOKEN`. A change "
    "is a command: it is answered at once with 202 and a number to poll. Times are ISO 8601, and "
    "shares and scores run from 0 to 1."
)


class Refusal(Answer):
    error: str
    """The cause, in words."""


def create_app(folder: Path, access: Access, settings: ProjectSettings) -> FastAPI:
    app = FastAPI(
        title="Siftline coordinator",
        description=_ABOUT,
        version=metadata.version("siftline"),
        docs_url=None,  # FastAPI's own pages load their scripts from the internet
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.folder, app.state.access = folder, access
    app.state.settings, app.state.pulse = settings, Pulse()
    guarded = APIRouter(
        dependencies=[Depends(HTTPBearer(auto_error=False))],  # for the schema; `Guard` checks it
        responses={"4XX": {"model": Refusal, "description": "The request is refused."}},
    )
    for part in (fleet, export, training, tuner, releases, labelling, commands):
        guarded.include_router(part.router, prefix=API)
    guarded.include_router(monitoring.router)
    for router in (guarded, monitoring.open_router, pages.router):
        app.include_router(router)
    app.mount("/static", pages.Files())
    app.add_middleware(GZipMiddleware, minimum_size=10_000, compresslevel=1)
    app.add_middleware(Guard, access=access, pages=tuple(pages.PAGES))
    app.add_middleware(WebGuard, max_body_bytes=MOST_BODY_BYTES, hosts=access.hosts)
    for kind in (HTTPException, RequestValidationError, SiftlineError, sqlite3.OperationalError):
        app.add_exception_handler(kind, _explain)
    return app


def _explain(_: Request, error: Exception) -> Response:
    match error:
        case HTTPException():
            return refusal(error.status_code, error.detail, dict(error.headers or {}))
        case RequestValidationError():
            first = error.errors()[0]
            if isinstance(first.get("input"), bytes):
                return refusal(400, "send the body with `Content-Type: application/json`")
            place = ".".join(map(str, first["loc"])).encode(errors="replace").decode()
            return refusal(400, f"{place}: {first['msg']}")
    return refusal(400 if isinstance(error, InputError) else 503, str(error))
