"""From options and agent.toml to sources and sinks. A mistake is refused here, before any start."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from siftline_common.errors import InputError
from siftline_common.plugins import instance_of, load_object, relative_to
from siftline_common.protocol.framing import Broker
from siftline_common.protocol.invite import Invite
from siftline_common.units import parse_size
from siftline_edge.settings import Several, read_settings
from siftline_edge.sources.counts import one_line
from siftline_edge.sources.feed import Feed, Source
from siftline_edge.sources.predictions import STDOUT, PredictionsFile, Sink
from siftline_edge.sources.runner import Inputs
from siftline_edge.spares import known_state


def choose_inputs(folder: Path, invite: Path | None, overrides: Mapping[str, Any]) -> Inputs:
    choice = _Choice(folder, invite, overrides)
    sources: dict[str, Source] = {}
    for name, source in choice.sources():
        names = (name, *(f"{name} ({number})" for number in range(2, len(sources) + 2)))
        sources[next(one_line(n) for n in names if one_line(n) not in sources)] = source
    return Inputs(sources, {one_line(name): sink for name, sink in choice.sinks()})


class _Choice:
    """Each kind is imported only if it is asked for, because some need an extra."""

    def __init__(self, folder: Path, invite: Path | None, overrides: Mapping[str, Any]) -> None:
        self._folder = folder
        self._overrides = overrides
        self._settings = read_settings(folder, overrides)
        if invite:
            self._link = Invite.read(invite).endpoint.broker
        else:
            self._link = known_state(folder).invite.endpoint.broker

    def sources(self) -> Iterator[tuple[str, Source]]:
        settings = self._settings
        if watched := [self._path("watch", text) for text in _each(settings.watch)]:
            from siftline_edge.sources.folder import watch_all

            for each in watch_all(watched, self._folder, settings):
                yield f"watch {each.root}", each
        for text in _each(settings.video):
            from siftline_edge.sources.video import Video

            place = text if "://" in text else str(self._path("video", text))
            video = Video(place, settings.fps, self._folder)
            yield f"video {video.shown}", video
        for topic in _each(settings.topic):
            from siftline_edge.sources.topic import Topic

            yield f"topic {topic}", Topic(self._local_broker, topic, settings)
        for text in _each(settings.source):
            yield f"source {text}", _own_source(relative_to(self._base("source"), text))
        if settings.http:
            from siftline_edge.sources.http import HttpServer

            yield "http", HttpServer(self._folder, settings)

    def sinks(self) -> Iterator[tuple[str, Sink]]:
        if topic := self._settings.predictions_topic:
            from siftline_edge.sources.topic import PredictionsTopic

            yield f"predictions to topic {topic}", PredictionsTopic(self._local_broker, topic)
        if text := self._settings.predictions:
            path = Path(text) if text == STDOUT else self._path("predictions", text)
            if path.parent.absolute() == self._folder.absolute():  # which a first start has to make
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            limit_bytes = parse_size(self._settings.predictions_size)
            yield f"predictions to {text}", PredictionsFile(path, limit_bytes)

    @functools.cached_property
    def _local_broker(self) -> Broker:
        from siftline_edge.sources.topic import local_broker

        return local_broker(self._settings.local_broker, self._link)

    def _base(self, key: str) -> Path:
        """A path in agent.toml is relative to that file, and one in a command to where it runs."""
        return Path() if key in self._overrides else self._folder

    def _path(self, key: str, text: str) -> Path:
        return self._base(key) / os.path.expanduser(text)  # noqa: PTH111 (Path's raises on ~nobody)


@dataclass(frozen=True)
class _Function:
    function: Callable[[Feed], object]

    def run(self, feed: Feed) -> None:
        given = self.function(feed)
        if isinstance(given, Iterator):
            for sample in given:
                try:
                    feed.predict(sample)
                except InputError as error:
                    feed.reject(error)


def _own_source(name: str) -> Source:
    if ":" not in name:
        raise InputError(f"source {name}: write file.py:object or module:object")
    found = instance_of(load_object(name), name)
    if isinstance(found, Source):
        return found
    if not callable(found):
        raise InputError(f"{name} is no source: it needs a method run(feed), or to be a function")
    return _Function(found)


def _each(texts: Several) -> list[str]:
    return list(dict.fromkeys(filter(None, [texts] if isinstance(texts, str) else texts)))
