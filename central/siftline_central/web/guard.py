"""Who gets past the sign-in, and the headers of every answer."""

import time
from urllib.parse import urlencode

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from siftline_central.web.access import TOKEN_FILE, Access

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

        refused = self._unknown(Request(scope))
        return await (refused or self._app)(scope, receive, send_with_headers)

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
        if path in self._pages and "text/html" in request.headers.get("accept", ""):
            return RedirectResponse(f"/login?{urlencode({'next': path})}", 303)
        message = f"send `Authorization: Bearer TOKEN`, with the token in {TOKEN_FILE}"
        return refusal(401, message, {"WWW-Authenticate": "Bearer"})
