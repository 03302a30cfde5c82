"""Predictions and labels over HTTP."""

import asyncio
import dataclasses
import logging
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import python_multipart  # noqa: F401 (Starlette would miss it only at the first upload)
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import QueryParams, UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from siftline_common.database import write_private
from siftline_common.errors import InputError, SiftlineError
from siftline_common.samples.prepare import prepare
from siftline_common.schema import Clips, Images
from siftline_common.web_guard import App, WebGuard, is_loopback, parse_address
from siftline_edge.settings import AgentSettings
from siftline_edge.sources import messages, metrics
from siftline_edge.sources.contents import Samples
from siftline_edge.sources.feed import Feed, Stopping
from siftline_edge.sources.json_body import TooLargeError
from siftline_edge.sources.predictions import records

log = logging.getLogger(__name__)
TOKEN_FILE = "http-token"
_SMALL_BYTES = 16_384
_LARGE_AT_ONCE = 8
_CONNECTIONS = 512
_UPLOAD_S = 60
_QUICK_S = 0.002
_FORM = re.compile(rb"(?:id|label)=.*")  # by content, as curl calls any body a form


class HttpServer:
    """It takes its port at once, so that one in use is refused before anything starts."""

    def __init__(self, folder: Path, settings: AgentSettings) -> None:
        self._folder = folder
        self._settings = settings
        try:
            self._host, port = parse_address(settings.http)
        except InputError as error:
            raise InputError(f"http: {error}") from None
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        try:
            self._socket = socket.create_server((self._host, port), family=family)
        except (OSError, TypeError) as error:
            cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
            raise InputError(f"http: cannot listen on {settings.http}: {cause}") from None
        # Connections inherit it. Without it, each answer waits 40 ms between its head and body.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port: int = self._socket.getsockname()[1]

    def run(self, feed: Feed) -> None:
        config = uvicorn.Config(
            make_app(feed, self._settings.id_column, self._token()),
            log_config=None,
            log_level="error",
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            limit_concurrency=_CONNECTIONS,
            timeout_graceful_shutdown=1,
        )
        server = uvicorn.Server(config)

        def stop_in_time() -> None:
            feed.stop.wait()
            server.should_exit = True

        threading.Thread(target=stop_in_time, daemon=True).start()
        host = f"[{self._host}]" if ":" in self._host else self._host
        log.info("listening on http://%s:%d", host, self.port)
        server.run([self._socket.dup()])

    def _token(self) -> str | None:
        if self._settings.http_token or is_loopback(self._socket.getsockname()[0]):
            return self._settings.http_token or None
        path = self._folder / TOKEN_FILE
        if not (path.exists() and path.read_text().strip()):
            write_private(path, f"{secrets.token_urlsafe(24)}\n".encode())
        log.info("callers need the token in %s", path)
        return path.read_text().strip()


def make_app(feed: Feed, id_column: str, token: str | None) -> App:
    api = _Api(feed, id_column)
    routes = [
        Route("/predict", api.predict, methods=["POST"]),
        Route("/label", api.label, methods=["POST"]),
        Route("/health", api.health),
        Route("/status", lambda _: _json(feed.agent.status())),
        Route("/metrics", lambda _: Response(metrics.render(feed), media_type=metrics.MEDIA_TYPE)),
    ]
    return WebGuard(
        Starlette(routes=routes, exception_handlers={HTTPException: _no_such_call}),
        max_body_bytes=messages.MAX_BODY_BYTES,
        hosts=None if token else (),
        token=token,
        open_paths=["/health"],
    )


@dataclasses.dataclass(frozen=True)
class _Upload:
    """A body, or a form's files; and the ids and labels in the form or the query."""

    files: list[bytes]
    ids: list[Any]
    labels: list[Any]


class _Api:
    def __init__(self, feed: Feed, id_column: str) -> None:
        self._feed = feed
        self._id_column = id_column
        self._large = asyncio.Semaphore(_LARGE_AT_ONCE)  # the bodies of the others stay unread
        self._working = asyncio.Semaphore(os.cpu_count() or 1)  # a decoded image may be large
        self._last_s = 0.0

    async def health(self, _: Request) -> Response:
        release = self._feed.agent.release
        return _json({"ready": release is not None, "release": release}, 200 if release else 503)

    async def predict(self, request: Request) -> Response:
        return await self._serve(request, self._predict, may_be_quick=True)

    async def label(self, request: Request) -> Response:
        return await self._serve(request, self._label, may_be_quick=False)

    async def _serve(
        self, request: Request, work: Callable[[_Upload], Response], *, may_be_quick: bool
    ) -> Response:
        if self._feed.agent.release is None:
            return _error(503, "this site has no model yet; is the coordinator running?")
        length = request.headers.get("content-length", "")
        try:
            if length.isdecimal() and int(length) <= _SMALL_BYTES:
                upload = await _receive(request)
                # Handing work to a thread costs more than a small model takes to answer.
                if may_be_quick and self._last_s < _QUICK_S:
                    return work(upload)
                return await self._in_thread(work, upload)
            async with self._large:
                return await self._in_thread(work, await _receive(request))
        except InputError as error:
            self._feed.reject(error)
            return _error(413 if isinstance(error, TooLargeError) else 400, error)
        except (Stopping, asyncio.CancelledError):  # only a shutdown cancels a request
            return _error(503, "the agent is stopping")
        except SiftlineError as error:
            return _error(503, error)
        except (TimeoutError, ClientDisconnect):
            return _error(408, f"the body did not come within {_UPLOAD_S} s")

    async def _in_thread(self, work: Callable[[_Upload], Response], upload: _Upload) -> Response:
        async with self._working:
            return await run_in_threadpool(work, upload)

    def _predict(self, upload: _Upload) -> Response:
        began, feed = time.thread_time(), self._feed
        samples = self._samples(upload.files)
        labels, ids = upload.labels or samples.labels, upload.ids or samples.ids
        answers = records(feed.predict_batch(samples.inputs, labels, ids=ids), feed.agent)
        self._last_s = time.thread_time() - began
        return _json(answers[0] if samples.single else answers)

    def _samples(self, files: list[bytes]) -> Samples:
        layout = self._feed.layout
        if len(files) == 1:
            return messages.samples_in(files[0], layout, self._id_column)
        if not files:
            raise InputError("the form has no file; with curl, write -F file=@NAME")
        if isinstance(layout, Clips):
            return Samples(prepare(layout, files), single=True)
        if not isinstance(layout, Images):
            raise InputError("send one file at a time")
        messages.check_count(len(files), layout)
        return Samples(messages.prepare_all(files, layout))

    def _label(self, upload: _Upload) -> Response:
        pairs: messages.Pairs = []
        single = False
        if upload.ids or upload.labels:
            given = {"ids": upload.ids, "labels": upload.labels}
            pairs = messages.labels_in_json(given, self._feed.layout, self._id_column)[0]
            single = len(pairs) == 1
        for file in [] if pairs else upload.files:
            more, single = messages.labels_in(file, self._feed.layout, self._id_column)
            pairs += more
        known = self._feed.label_batch(pairs)
        unknown = [id_ for (id_, _), found in zip(pairs, known, strict=True) if not found]
        result = {"labelled": sum(known), "unknown": unknown}
        if single and unknown:
            cause = "no sample has this id, or it has left the label window"
            return _json({"error": cause} | result, 404)
        return _json(result)


async def _receive(request: Request) -> _Upload:
    async with asyncio.timeout(_UPLOAD_S):
        return await _parts(request)


async def _parts(request: Request) -> _Upload:
    query = request.query_params
    ids: list[Any] = query.getlist("id")
    labels: list[Any] = query.getlist("label")
    if not request.headers.get("content-type", "").startswith("multipart/form-data"):
        if not _FORM.fullmatch(body := await request.body()):
            return _Upload([body], ids, labels)
        fields = QueryParams(body.decode(errors="replace"))
        return _Upload([], ids + fields.getlist("id"), labels + fields.getlist("label"))
    most = messages.MAX_SAMPLES
    try:
        async with request.form(max_files=most, max_fields=2 * most) as form:
            files = []
            for name, part in form.multi_items():
                if isinstance(part, UploadFile):
                    files.append(await part.read())
                elif name in ("id", "label"):
                    (ids if name == "id" else labels).append(part or None)
    except (HTTPException, ValueError) as error:
        raise InputError(f"the form cannot be read: {getattr(error, 'detail', error)}") from None
    return _Upload(files, ids if any(ids) else [], labels if any(labels) else [])


def _no_such_call(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    calls = "POST /predict, POST /label, GET /health, GET /status and GET /metrics"
    response = _error(error.status_code, f"{error.detail}; this site serves {calls}")
    response.headers.update(error.headers or {})
    return response


def _error(status: int, cause: object) -> Response:
    response = _json({"error": str(cause).encode(errors="replace").decode()}, status)
    if status == 503:
        response.headers["retry-after"] = "5"
    return response


def _json(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value) + b"\n", status, media_type="application/json")
