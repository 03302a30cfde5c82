"""What both ends' web servers refuse before a handler runs. Plain ASGI, so it needs no framework.

Any page in a browser can send requests to loopback. It gives itself away in one of two ways: the
browser marks the request as cross-site, or, after DNS rebinding, the Host header is the page's own.
"""

import hmac
import ipaddress
import json
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any

from siftline_common.errors import InputError
from siftline_common.units import format_size

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]
_Refusal = tuple[int, str]


class WebGuard:
    """Refuses with `{"error": cause}`.

    `hosts` are the names that a Host header may have beside localhost and addresses, which cannot
    be rebound; None allows any, which is safe only behind a token. With `token`, every path but
    `open_paths` needs it as a bearer token. `max_body_bytes` may be a function of the path.
    """

    def __init__(
        self,
        app: App,
        *,
        max_body_bytes: int | Callable[[str], int],
        hosts: Iterable[str] | None = (),
        token: str | None = None,
        open_paths: Iterable[str] = (),
    ) -> None:
        self._app = app
        self._limit = max_body_bytes if callable(max_body_bytes) else lambda _: max_body_bytes
        self._hosts = None if hosts is None else {"localhost", *map(str.lower, hosts)}
        self._token = token
        self._open_paths = set(open_paths)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        limit = self._limit(scope["path"])
        refusal = self._refusal(scope, limit)
        if refusal and scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        elif refusal:
            await _refuse(send, refusal)
        else:
            await self._serve(scope, receive, send, limit)

    def _refusal(self, scope: Scope, limit: int) -> _Refusal | None:
        headers = {name: value.decode("latin-1") for name, value in scope["headers"]}
        host = headers.get(b"host", "localhost").lower()
        name = _without_port(host)
        if self._hosts is not None and name not in self._hosts and not _is_address(name):
            return 403, f"this server does not answer to the host name {name[:100]!r}"
        if _is_cross_site(scope, headers, host):
            return 403, "a request from another site's page is refused"
        if self._token and scope["path"] not in self._open_paths:
            scheme, _, given = headers.get(b"authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not same_secret(given.strip(), self._token):
                return 401, "send the token as the header `Authorization: Bearer TOKEN`"
        length = headers.get(b"content-length", "")
        return _too_large(limit) if length.isdecimal() and float(length) > limit else None

    async def _serve(self, scope: Scope, receive: Receive, send: Send, limit: int) -> None:
        """A body without a stated length is cut off at the limit, as if its sender had left."""
        received = 0
        answered = False

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            return {"type": "http.disconnect"} if received > limit else message

        async def unless_cut_off(message: Message) -> None:
            nonlocal answered
            if answered or received <= limit:
                answered = True
                await send(message)

        try:
            await self._app(scope, counted, unless_cut_off)
        except Exception:
            if received <= limit:
                raise
        if received > limit and not answered:
            await _refuse(send, _too_large(limit))


def parse_address(text: str) -> tuple[str, int]:
    """HOST:PORT to listen on. A port alone means loopback.

    >>> parse_address("0.0.0.0:8080"), parse_address("[::1]:80"), parse_address(":8080")
    (('0.0.0.0', 8080), ('::1', 80), ('127.0.0.1', 8080))
    """
    host, _, port = text.strip().rpartition(":")
    if not (port.isdecimal() and len(port) <= 5 and int(port) < 2**16) or "/" in host:
        raise InputError(f"{text!r} is not HOST:PORT; write one such as 127.0.0.1:8080")
    return host.strip("[]") or "127.0.0.1", int(port)


def is_loopback(host: str) -> bool:
    """
    >>> is_loopback("localhost"), is_loopback("::1"), is_loopback("127.0.0.1.example.com")
    (True, True, False)
    """
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def same_secret(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), secret.encode())


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def _without_port(host: str) -> str:
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def _is_cross_site(scope: Scope, headers: dict[bytes, str], host: str) -> bool:
    site = headers.get(b"sec-fetch-site")
    if site is None:  # Browsers send that header to loopback and over TLS only.
        origin = headers.get(b"origin")
        return origin is not None and origin.lower().partition("://")[2] != host
    # Following a link shows the page to the user, and nothing to the site that has the link.
    link = scope.get("method") == "GET" and headers.get(b"sec-fetch-dest") == "document"
    return site not in ("same-origin", "none") and not link


def _too_large(limit: int) -> _Refusal:
    return 413, f"the request's body is over the limit of {format_size(limit)}"


async def _refuse(send: Send, refusal: _Refusal) -> None:
    status, cause = refusal
    body = json.dumps({"error": cause}).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    if status == 401:
        headers.append((b"www-authenticate", b"Bearer"))
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
