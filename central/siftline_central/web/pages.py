"""The pages, their files, and signing in. A page NAME is `templates/NAME.html`."""

import functools
import gzip
import re
import time
from collections.abc import Callable
from importlib import metadata, resources
from pathlib import Path

import jinja2
from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import HTMLResponse
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from siftline_central.web.access import SESSION_S, Access
from siftline_central.web.routing import Folder, Question

PAGES = {
    "/": "fleet",
    "/training": "training",
    "/tuner": "tuner",
    "/releases": "releases",
    "/labelling": "labelling",
    "/reference": "reference",
}
_PLOTLY = f"/static/plotly-{metadata.version('plotly')}.min.js"
_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__), autoescape=True, undefined=jinja2.StrictUndefined
)
router = APIRouter(include_in_schema=False)


class Files(StaticFiles):
    """Browsers ask each time whether these have changed, so an upgrade needs no reload."""

    def __init__(self) -> None:
        super().__init__(directory=Path(__file__).with_name("static"))

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers["Cache-Control"] = "no-cache"
        return response


def _page(name: str) -> Callable[[Request, Path], HTMLResponse]:
    def show(request: Request, folder: Folder) -> HTMLResponse:
        page = _templates.get_template(f"{name}.html").render(
            page=name,
            pages=PAGES,
            project=folder.resolve().name,
            plotly=_PLOTLY,
            guarded=request.app.state.access.token is not None,
        )
        return HTMLResponse(page.encode(errors="replace"))

    return show


for _path, _name in {**PAGES, "/login": "login"}.items():
    router.get(_path)(_page(_name))


@functools.cache
def _packed_plotly() -> bytes:
    script = (resources.files("plotly") / "package_data" / "plotly.min.js").read_bytes()
    # It adds an inline style sheet for maps, which the content policy refuses, unless the page has
    # an element of that sheet's id.
    ids = re.findall(rb'getElementById\(("[0-9a-f]{64}")\)', script)
    mark = b'document.head.appendChild(document.createElement("template")).id = %s;\n'
    return gzip.compress(b"".join(mark % each for each in ids) + script, 3)


@router.get(_PLOTLY)
def plotly() -> Response:
    headers = {"Content-Encoding": "gzip", "Cache-Control": "max-age=31536000, immutable"}
    return Response(_packed_plotly(), headers=headers, media_type="text/javascript")


class SignIn(Question):
    token: str


@router.post("/session", status_code=204)
def sign_in(request: Request, response: Response, body: SignIn) -> None:
    access: Access = request.app.state.access
    if not access.accepts_token(body.token.strip()):
        raise HTTPException(401, "that is not this project's token")
    response.set_cookie(
        access.cookie,
        access.new_session(time.time()),
        max_age=SESSION_S,
        httponly=True,
        samesite="strict",
        secure=request.headers.get("origin", "").startswith("https:"),
    )


@router.delete("/session", status_code=204)
def sign_out(request: Request, response: Response) -> None:
    response.delete_cookie(request.app.state.access.cookie)
