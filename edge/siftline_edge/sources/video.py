"""A recording, which is answered once and in full, or a live stream, which is kept up with."""

import logging
import math
import random
import re
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import av
import numpy as np

from siftline_common.errors import InputError
from siftline_common.samples.images import MAX_PIXELS, prepare_image
from siftline_common.schema import Array, Clips, Images, plural
from siftline_common.transport import backoff_s
from siftline_edge.sources.feed import Feed, UnsuitableError, id_for
from siftline_edge.sources.ledger import (
    UNFINISHED,
    Entry,
    Ledger,
    ledger_path,
    open_ledger,
    stamp_of,
)

log = logging.getLogger(__name__)
_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https", "srt", "udp", "tcp", "rtp")
_TIMEOUT_S = 10.0
_LONGEST_PAUSE_S = 30.0
_LIVE_IMAGES_FPS = 1.0
_BEHIND_S = 1.0
_PACKETS_BYTES = 32_000_000
_BATCH_S = 0.5


class Video:
    """`shown` is all of `place` that may be logged: cameras take passwords in any part of a URL."""

    def __init__(self, place: str, fps: float | None, state: Path) -> None:
        self._place = place
        self._fps = fps
        self._path = None if "://" in place else Path(place)
        if self._path is None:
            self.shown = _shown_url(place)
        elif "@" in place and not self._path.exists():
            raise InputError("video: there is no such file; a camera's URL starts such as rtsp://")
        else:
            self.shown = place
            self._place = str(self._path.resolve())  # or FFmpeg takes "12:30.mp4" for a protocol
        self._ledger = ledger_path(state, self._place)
        if self._path and not self._path.is_char_device():
            try:
                self._open().close()
            except (av.FFmpegError, InputError) as error:
                raise InputError(f"video {place}: {_cause(error)}") from None

    def run(self, feed: Feed) -> None:
        layout = feed.layout
        if not isinstance(layout, Images | Clips):
            raise UnsuitableError(f"video {self.shown}: this model takes {plural(layout)}")
        failures, rng = 0, random.Random()
        while True:
            answered = feed.counts.answered
            try:
                container = self._open()
                if container.duration or (self._path and self._path.is_file()):
                    with container, open_ledger(self._ledger) as ledger:
                        self._play(container, _Sampler(layout, self._fps), ledger, feed)
                    return
                fps = self._fps or (_LIVE_IMAGES_FPS if isinstance(layout, Images) else None)
                _follow(container, _Sampler(layout, fps), feed)
            except (av.FFmpegError, InputError, EOFError) as error:
                feed.fail(f"{_cause(error)}; trying again")
            failures = failures + 1 if feed.counts.answered == answered else 0
            feed.stop.wait(backoff_s(failures, 0.5, _LONGEST_PAUSE_S, rng))
            feed.check_stop()

    def _open(self) -> Any:
        options = {} if self._path else {"analyzeduration": "1000000"}  # in microseconds
        if self._place.lower().startswith("rtsp"):
            options["rtsp_transport"] = "tcp"  # a packet lost over UDP smears the frames after it
        container = av.open(self._place, timeout=_TIMEOUT_S, container_options=options)
        if not container.streams.video:
            container.close()
            raise InputError("it holds no video")
        container.streams.video[0].codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        return container

    def _play(self, container: Any, sampler: "_Sampler", ledger: Ledger, feed: Feed) -> None:
        """In the ledger, its time of change stands for a checksum, and its samples are frames."""
        size, changed = stamp_of(self._path.stat()) if self._path else (0, container.duration)
        entry = ledger.get("")
        if entry.stamp == (size, changed):
            log.info("%s has been answered already", self.shown)
            return
        done = entry.samples if (entry.taken_bytes, entry.checksum) == (size, changed) else 0
        name = self._path.name if self._path else self.shown
        batch: dict[str, Array] = {}

        def answer(frames: int, *, last: bool) -> None:
            if batch:
                feed.predict_batch(np.stack(list(batch.values())), ids=list(batch))
                feed.flush()
                batch.clear()
            ledger.put("", Entry((size, changed) if last else UNFINISHED, size, changed, frames))
            feed.problem(ledger.save())

        stream, number, due = container.streams.video[0], 0, time.monotonic() + _BATCH_S
        rate = float(stream.average_rate or stream.guessed_rate or 25)
        frames = (f for packet in container.demux(stream) for f in _decoded(stream, packet, feed))
        for number, frame in enumerate(frames, 1):
            feed.check_stop()
            wanted = sampler.wants((number - 1) / rate if frame.time is None else frame.time)
            if wanted and number > done and (sample := sampler.add(frame)) is not None:
                batch[id_for(f"{name}#{number}")] = sample
                if len(batch) >= feed.batch_samples or time.monotonic() > due:
                    answer(number, last=False)
                    due = time.monotonic() + _BATCH_S
        answer(number, last=True)
        log.info("%s has ended, after %d frames", self.shown, number)


def _shown_url(url: str) -> str:
    """The scheme, host and port, as FFmpeg finds them.

    >>> _shown_url("rtsp://me:p@ss@cam:554/1"), _shown_url("http://cam:80/?password=p@ss")
    ('rtsp://cam:554', 'http://cam')
    """
    found = re.fullmatch(
        r"(\w+)://(?:[^/?#]*@)?([\w.-]+|\[[\w:.%]+\]|(?=:))(:\d+)?([/?#].*)?", url, re.DOTALL
    )
    if found is None:
        raise InputError(
            "video: write a URL as rtsp://USER:PASSWORD@HOST:PORT/PATH, "
            "with / ? # and % in the login as %2F, %3F, %23 and %25"
        )
    scheme, host, port, rest = found.groups("")
    # Before a later "@", what looks like a port may be the start of a password.
    shown = f"{scheme}://{host}{'' if '@' in rest else port}"
    if scheme.lower() not in _SCHEMES:
        raise InputError(f"video {shown}: give a file, or a URL that starts {', '.join(_SCHEMES)}")
    return shown


class _Sampler:
    """Picks frames at a rate, and makes samples of them. Clips do not overlap."""

    def __init__(self, layout: Images | Clips, fps: float | None) -> None:
        self.clips = isinstance(layout, Clips)
        self._frame = layout.frame if isinstance(layout, Clips) else layout
        self._length = layout.shape[0]
        self._step_s = 1 / fps if fps else 0.0
        self._due = -math.inf
        self._frames: list[Array] = []

    def is_due(self, moment: float) -> bool:
        """Times are rounded in a file, and may start again in the middle of one."""
        return not self._due - 2 * self._step_s < moment < self._due - 0.001

    def wants(self, moment: float) -> bool:
        if not self.is_due(moment):
            return False
        on_time = abs(moment - self._due) < self._step_s
        self._due = (self._due if on_time else moment) + self._step_s
        return True

    def add(self, frame: Any) -> Array | None:
        pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
        image = prepare_image(pixels, self._frame)
        if not self.clips:
            return image
        self._frames.append(image)
        if len(self._frames) < self._length:
            return None
        clip, self._frames = np.stack(self._frames), []
        return clip

    def note_gap(self) -> None:
        self._frames = []


def _follow(container: Any, sampler: _Sampler, feed: Feed) -> None:
    """Each turn takes all that has come, and starts at its last key frame if it may or must."""
    stream = container.streams.video[0]
    with closing(_Arrivals(container)) as arrivals:
        undecoded: list[tuple[float, Any]] = []
        while True:
            packets = arrivals.take()
            feed.check_stop()
            if not packets:
                continue
            behind = time.monotonic() - packets[0][0] > _BEHIND_S
            keys = [place for place, (_, packet) in enumerate(packets) if packet.is_keyframe]
            if keys and (behind or not sampler.clips):
                feed.count("dropped", keys[-1] if behind else 0)
                packets, undecoded = packets[keys[-1] :], []
                sampler.note_gap()
            undecoded += packets
            if sampler.clips:
                _answer_clips(stream, undecoded, sampler, feed)
            elif keys and not sampler.is_due(packets[-1][0]):
                continue  # the next may be a key frame too, as in Motion JPEG, and replace this
            else:
                _answer_latest(stream, undecoded, sampler, feed)
            undecoded = []


def _answer_latest(stream: Any, packets: list[Any], sampler: _Sampler, feed: Feed) -> None:
    frames = deque((f for _, packet in packets for f in _decoded(stream, packet, feed)), maxlen=1)
    if frames and sampler.wants(packets[-1][0]):
        feed.predict(sampler.add(frames[0]))


def _answer_clips(stream: Any, packets: list[Any], sampler: _Sampler, feed: Feed) -> None:
    for came, packet in packets:
        for frame in _decoded(stream, packet, feed):
            if time.monotonic() - came > _BEHIND_S:
                sampler.note_gap()
                feed.count("dropped")
            elif sampler.wants(came) and (clip := sampler.add(frame)) is not None:
                feed.predict(clip)


def _decoded(stream: Any, packet: Any, feed: Feed) -> Iterator[Any]:
    feed.check_stop()
    try:
        yield from stream.codec_context.decode(packet)
    except av.InvalidDataError:
        feed.reject("a frame is damaged")


class _Arrivals:
    """Reads on a thread of its own, so that nothing piles up in the network's buffers."""

    def __init__(self, container: Any) -> None:
        self._changed = threading.Condition()
        self._packets: list[tuple[float, Any]] = []
        self._size_bytes = 0
        self._ended: Exception | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._read, args=[container], daemon=True).start()

    def take(self) -> list[tuple[float, Any]]:
        """Packets with the times when they came. None, if the stream is quiet for a moment."""
        with self._changed:
            self._changed.wait_for(lambda: self._packets or self._ended, timeout=0.2)
            if self._ended and not self._packets:
                raise self._ended
            packets, self._packets, self._size_bytes = self._packets, [], 0
        return packets

    def close(self) -> None:
        self._closed.set()

    def _read(self, container: Any) -> None:
        ended: Exception = EOFError("the stream has ended")
        usable = False  # only from a key frame on
        try:
            for packet in container.demux(container.streams.video[0]):
                if self._closed.is_set():
                    break
                with self._changed:
                    if self._size_bytes > _PACKETS_BYTES:
                        self._packets, self._size_bytes, usable = [], 0, False
                    if (usable := usable or packet.is_keyframe) and packet.size:
                        self._packets.append((time.monotonic(), packet))
                        self._size_bytes += packet.size
                        self._changed.notify()
        except Exception as error:  # the source's thread reports it
            ended = error
        with self._changed:
            self._ended = ended
            self._changed.notify()
        self._closed.wait()  # until nothing more is decoded
        container.close()


def _cause(error: Exception) -> str:
    """An FFmpeg error's own text ends in the whole URL."""
    if isinstance(error, av.ExitError):
        return f"nothing came for {_TIMEOUT_S:g} s"
    return str(error.strerror) if isinstance(error, av.FFmpegError) else str(error)
