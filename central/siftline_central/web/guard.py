"""The checks that every request passes before it reaches a route, and every answer's headers."""

import time
from urllib.parse import urlencode, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from siftline_central.web.access import TOKEN_FILE, Access

MOST_BODY_BYTES = 1_000_000
_OPEN = ("/login", "/session", "/health")
_EMPTY_STYLE = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"  # which plotly fills
_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' {_EMPTY_STYLE}; "
        "img-src 'self' data:; connect-src 'self'; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def refusal(status: int, message: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"error": message}, status, headers)


class Guard:
    def __init__(self, app: ASGIApp, access: Access, pages: tuple[str, ...]) -> None:
        self._app = app
        self._access = access
        self._pages = pages

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        request = Request(scope)
        refused = self._foreign(request) or self._unknown(request) or _oversized(request)
        return await (refused or self._app)(scope, receive, send_with_headers)

    def _foreign(self, request: Request) -> Response | None:
        headers = request.headers
        host = headers.get("host", "").lower()
        try:
            name = urlsplit(f"//{host}").hostname or ""
        except ValueError:
            name = ""
        if not self._access.knows_host(name):
            return refusal(403, "this host name is not known here; name it with --allow-host")
        origin = headers.get("origin")
        # A link from elsewhere may lead to a page, which by itself holds no data.
        followed = headers.get("sec-fetch-dest") == "document" and self._is_page(request)
        if (origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}")) or (
            headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not followed
        ):
            return refusal(403, "requests from other web sites are refused")
        return None

    def _unknown(self, request: Request) -> Response | None:
        access, path = self._access, request.scope["path"]
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if (
            path in _OPEN
            or path.startswith("/static/")
            or access.accepts_token(token.strip() if scheme.lower() == "bearer" else "")
            or access.accepts_session(request.cookies.get(access.cookie, ""), time.time())
        ):
            return None
        if self._is_page(request) and "text/html" in request.headers.get("accept", ""):
            return RedirectResponse(f"/login?{urlencode({'next': path})}", 303)
        message = f"send `Authorization: Bearer TOKEN`, with the token in {TOKEN_FILE}"
        return refusal(401, message, {"WWW-Authenticate": "Bearer"})

    def _is_page(self, request: Request) -> bool:
        return request.method == "GET" and request.scope["path"] in (*self._pages, "/login")


def _oversized(request: Request) -> Response | None:
    if "transfer-encoding" in request.headers:
        return refusal(411, "send the body with a Content-Length")
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        return refusal(413, f"a request's body may have at most {MOST_BODY_BYTES:,} bytes")
    return None
