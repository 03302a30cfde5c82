"""The agent as a library: the shell that joins the core to threads, the clock and MQTT."""

import atexit
import functools
import os
import random
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import numpy as np

from siftline_common.config import load_settings
from siftline_common.database import own_folder
from siftline_common.errors import InputError, SiftlineError
from siftline_common.mqtt import MqttTransport
from siftline_common.plugins import relative_to
from siftline_common.protocol.invite import Invite
from siftline_common.release.runtime import Model
from siftline_common.samples.prepare import label_text, prepare, prepare_batch
from siftline_common.schema import MAX_CLASSES, MAX_LABEL_CHARACTERS, Array, Schema
from siftline_common.steady import SteadyClock
from siftline_common.transport import Transport
from siftline_edge import settings as own_settings
from siftline_edge.core import AgentCore, Event, first_sample_id
from siftline_edge.custody import Custody
from siftline_edge.inbox import Inbox, Request
from siftline_edge.local_head import head
from siftline_edge.predictor import Answer, observe
from siftline_edge.private.duty import LocalJob
from siftline_edge.private.trainer import Trainer
from siftline_edge.selectors import Selector, load_selector
from siftline_edge.settings import AgentSettings
from siftline_edge.state import NotEnrolledError
from siftline_edge.status import read_status

_RECOVERY_S = 5.0
_PLAIN_LABELS = str, int, np.integer


class NoModelError(SiftlineError, TimeoutError):
    """The site has not received its first release yet."""


class Agent:
    """A site's agent. Any number of threads may share it. Make one with `Agent.open`."""

    @classmethod
    def open(
        cls,
        folder: str | os.PathLike[str],
        invite: str | os.PathLike[str] | None = None,
        *,
        selector: str | Selector | None = None,
        private: bool | None = None,
        settings: Mapping[str, Any] | None = None,
        clock: Callable[[], float] | None = None,
    ) -> Self:
        """Start the agent that lives in `folder`. It returns at once, with or without a link.

        `invite` is needed the first time only. `selector` and `settings` override agent.toml.
        With `private=True` no sample leaves the site, until a start says `private=False`.
        `clock` gives monotonic seconds, in place of the machine's.
        """
        folder = Path(folder)
        file = folder / own_settings.FILE
        overrides = {**(settings or {}), **({} if private is None else {"private": private})}
        chosen = load_settings(AgentSettings, file if file.exists() else None, overrides.items())
        if selector is None:
            given = "selector" in (settings or {})
            selector = relative_to(Path() if given else folder, chosen.selector) or None
        if isinstance(selector, str):
            selector = load_selector(selector)
        elif not isinstance(selector, Selector | None):
            raise InputError("a selector is a name, or an object with a method score(batch)")
        invited = None if invite is None else Invite.read(Path(invite))
        if invited is None and not folder.is_dir():
            raise NotEnrolledError(folder)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with ExitStack() as resources:
            resources.callback(own_folder(folder).release)
            clock = clock or SteadyClock(time.monotonic, time.time)
            return cls(folder, invited, chosen, selector, clock, resources)

    def __init__(
        self,
        folder: Path,
        invite: Invite | None,
        settings: AgentSettings,
        selector: Selector | None,
        clock: Callable[[], float],
        resources: ExitStack,
    ) -> None:
        rng = random.Random()
        self._folder = folder
        self._clock = clock
        self._custody = Custody(
            folder,
            invite,
            settings,
            lambda database, settings: AgentCore(database, settings, selector, Model, clock(), rng),
        )
        resources.callback(self._custody.close)
        self._core, self._model, invite = self._custody.start()
        self._head = self._core.head if self._core else None
        self._swapped = threading.Condition()
        self._inbox = Inbox(first_sample_id(rng))
        self._transport: Transport = MqttTransport(invite.endpoint, self._inbox.put)
        self._trainer = Trainer(folder, self._inbox.put)
        self._resources = resources.pop_all()
        self._thread = threading.Thread(target=self._serve, name="siftline-agent", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def release(self) -> int | None:
        """The number of the release that serves."""
        return self._model.number if self._model else None

    @property
    def schema(self) -> Schema:
        """The serving release's input layout and classes."""
        return self._serving().schema

    @property
    def busy(self) -> bool:
        """Whether the site awaits an answer from the coordinator."""
        return self._inbox.ask(lambda core: core.busy).result()

    def wait_for_model(self, timeout: float | None = None, *, release: int = 1) -> int:
        """Wait until `release` or a later one serves, and return its number."""
        with self._swapped:
            if self._swapped.wait_for(lambda: (self.release or 0) >= release, timeout):
                return self._serving().number
        causes = self.status()["problems"] or ["is the coordinator running?"]
        raise NoModelError(f"release {release} did not come in {timeout} s: {'; '.join(causes)}")

    def predict(self, sample: Any, label: object = None, *, id: object = None) -> Answer:
        """Answer one sample. `id` is the caller's own name for it, for labelling it later."""
        model = self._serving()
        inputs = prepare(model.schema.layout, sample)
        labels = None if label is None else [_label_text(label)]
        return self._answer(model, inputs, labels, None if id is None else [_id_text(id)])[0]

    def predict_batch(
        self,
        samples: Any,
        labels: Iterable[object] | None = None,
        *,
        ids: Iterable[object] | None = None,
    ) -> list[Answer]:
        """Answer many samples, faster than one by one. Single labels and ids may be None."""
        model = self._serving()
        inputs = prepare_batch(model.schema.layout, samples)
        texts = _one_each("labels", labels, len(inputs), _label_text)
        names = _one_each("ids", ids, len(inputs), _id_text)
        return self._answer(model, inputs, texts, names) if len(inputs) else []

    def label(self, id: object, label: object) -> bool:
        """Label an earlier sample. False if the id is unknown, or has left the label window."""
        return self.label_batch([(id, label)])[0]

    def label_batch(
        self, labels: Iterable[tuple[object, object]] | Mapping[Any, Any]
    ) -> list[bool]:
        """`label` for many (id, label) pairs. They are on disk when this returns."""
        pairs = []
        for id_, label in labels.items() if isinstance(labels, Mapping) else labels:
            if (text := _label_text(label)) is None:
                raise InputError(f"the label for {id_!r} is empty")
            pairs.append((_id_text(id_), text))
        return self._inbox.ask(lambda core: core.label(pairs)).result()

    def flush(self) -> None:
        """Wait until every sample answered so far is scored, and on disk if it is kept."""
        self._inbox.ask(lambda _: None).result()

    def status(self) -> dict[str, Any]:
        """What `siftline-edge status --json` prints, with all samples answered so far."""
        if not self._inbox.closed:
            self._inbox.ask(lambda _: None).exception()  # a failing disk is worth a status too
        status = read_status(self._folder)
        if failure := self._custody.failure:  # then the disk knows neither of it nor of its cost
            status["problems"].append(failure)
            status["seen"] += self._inbox.overflowed
            status["overflowed"] += self._inbox.overflowed
        return status

    def close(self) -> None:
        """Save what is queued, and disconnect. What is unsent waits for the next start."""
        atexit.unregister(self.close)
        if self._inbox.forked:
            return  # the folder and its lock are the parent's
        self._inbox.close()
        self._thread.join()
        self._resources.close()

    def _serving(self) -> Model:
        if self._model is None:
            raise NoModelError("this site has no model yet; call wait_for_model() first")
        return self._model

    def _answer(
        self,
        model: Model,
        inputs: Array,
        labels: list[str | None] | None,
        names: list[str | None] | None,
    ) -> list[Answer]:
        observed = observe(model, self._inbox.take_ids(len(inputs)), inputs, labels, names)
        answers = head.answers(observed, self._head)
        self._inbox.put_observed(observed)
        return answers

    def _serve(self) -> None:
        while not self._inbox.closed:
            if self._core is None:
                self._recover()
            else:
                self._inbox.wait(self._core.wake_at - self._clock())
                self._step(self._core, send=not self._inbox.closed)
        self._transport.close()
        self._trainer.close()
        if core := self._core or self._custody.recover():
            self._step(core, send=False)
        self._fail(self._inbox.take_requests())

    def _step(self, core: AgentCore, *, send: bool) -> None:
        events, requests = self._inbox.drain()
        try:
            self._carry_out(core, events, send=send)
            events = []
            results = [request.call(core) for request in requests]
            if any(results):  # a label may have made something worth sending
                self._carry_out(core, [], send=send)
        except Exception as error:  # a full disk, say; the site must go on predicting
            self._core = None
            self._custody.note_failure(error)
            self._inbox.count_lost(events)
            self._fail(requests)
            return
        self._head = core.head
        if core.model not in (self._model, None):
            with self._swapped:
                self._model = core.model
                self._swapped.notify_all()
        self._custody.note_success(core, last=not send)
        for request, result in zip(requests, results, strict=True):
            request.reply.set_result(result)

    def _carry_out(self, core: AgentCore, events: list[Event], *, send: bool) -> None:
        for action in core.step(events, self._clock(), send=send):
            if isinstance(action, LocalJob):
                self._trainer.start(action)
            else:
                self._transport.send(action)

    def _recover(self) -> None:
        self._transport.close()
        self._trainer.close()
        retry_at = time.monotonic() + _RECOVERY_S
        while not self._inbox.closed and time.monotonic() < retry_at:
            self._inbox.wait(retry_at - time.monotonic())
            self._fail(self._inbox.take_requests())
        self._core = self._custody.recover()

    def _fail(self, requests: list[Request]) -> None:
        for request in requests:
            request.reply.set_exception(SiftlineError(self._custody.failure))


def _one_each(
    what: str, values: object, count: int, as_text: Callable[[object], str | None]
) -> list[str | None] | None:
    if values is None:
        return None
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"give a list of {what}, one for each sample")
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "iuU":
        values = values.tolist()
    texts = [None if value is None else as_text(value) for value in values]
    if len(texts) != count:
        raise InputError(f"{count} samples came with {len(texts)} {what}")
    return texts


_usual_label_text = functools.lru_cache(MAX_CLASSES, typed=True)(label_text)


def _label_text(label: object) -> str | None:
    return _usual_label_text(label) if isinstance(label, _PLAIN_LABELS) else label_text(label)


def _id_text(id_: object) -> str:
    text = str(id_)
    if not 0 < len(text) <= MAX_LABEL_CHARACTERS or not text.isprintable():
        raise InputError(
            f"an id is 1 to {MAX_LABEL_CHARACTERS} printable characters: {text[:40]!r}"
        )
    return text
