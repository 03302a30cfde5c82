import io
import logging
import queue
import socket
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import av
import numpy as np
import pytest

from siftline_common.errors import InputError
from siftline_edge.sources import video
from siftline_edge.sources.feed import Feed
from siftline_edge.status import read_status
from tests.edge.sources.conftest import picture, pixels
from tests.rigs import wait_until


def film(shades, kind="mp4"):
    """Ten frames a second."""
    with av.open(file := io.BytesIO(), "w", kind) as container:
        stream = container.add_stream("libx264", 10, {"g": "5"}, width=32, height=32)
        for seed, shade in enumerate(shades):
            frame = av.VideoFrame.from_ndarray(np.dstack([pixels(shade, 32, seed)] * 3))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


@contextmanager
def camera():
    """Motion JPEG over HTTP. Its queue takes shades to send, and None to hang up."""
    frames = queue.SimpleQueue()
    head = b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=next\r\n\r\n"

    def serve():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as caller:
                    caller.recv(4096)
                    caller.sendall(head)
                    for shade in iter(frames.get, None):
                        jpeg = picture(shade, "JPEG", 32)
                        part = b"--next\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n"
                        caller.sendall(part % len(jpeg) + jpeg + b"\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1], frames
        frames.put(None)


def test_a_file_is_sampled_resumed_and_never_repeated(site, monkeypatch):
    Path("12:30.mp4").write_bytes(film(["dark"] * 10 + ["light"] * 10))
    monkeypatch.setattr("siftline_edge.sources.feed._BATCH_SAMPLES", 1)
    with monkeypatch.context() as patch:
        patch.setattr(Feed, "flush", lambda feed: feed.stop.set())
        with site.run(video="12:30.mp4", fps=2):
            site.answers(1)
    for _ in range(2):
        Path("site/inputs/counts.json").unlink()
        with site.run(video="12:30.mp4", fps=2):
            site.wait("video 12:30.mp4", "state", lambda state: state == "finished")
    expected = {1: "dark", 6: "dark", 11: "light", 16: "light"}
    assert site.labels() == [(f"12:30.mp4#{frame}", shade) for frame, shade in expected.items()]


def test_a_clip_project_gets_clips(site):
    Path("a.ts").write_bytes(film(["dark"] * 14, "mpegts"))
    with site.run("clips", video="a.ts"):
        site.wait("video a.ts", "state", lambda state: state == "finished")
    assert [id_ for id_, _ in site.labels()] == ["a.ts#4", "a.ts#8", "a.ts#12"]


def test_a_stream_reconnects_and_its_password_is_never_shown(site, caplog):
    caplog.set_level(logging.DEBUG)
    with camera() as (port, frames):
        name = f"video http://127.0.0.1:{port}"
        url = f"http://admin:hunter2@127.0.0.1:{port}/pw=hunter2?key=hunter2"
        with site.run(video=url, fps=1000):
            wait_until(lambda: frames.put("dark") or site.answers())
            frames.put(None)
            assert "trying again" in site.wait(name, "problem")
            assert "hunter2" not in str(read_status(Path("site")))
            wait_until(lambda: frames.put("light") or site.labels()[-1][1] == "light")
            site.wait(name, "problem", lambda problem: not problem)
    assert "hunter2" not in caplog.text + Path("answers.jsonl").read_text()


@pytest.mark.parametrize("kind", ["images", "clips"])
def test_a_slow_site_skips_to_the_present(site, monkeypatch, kind):
    """The source is held while 200 frames come, and must not work through them afterwards."""
    held, resumed, arrived, predict = threading.Event(), threading.Event(), [], Feed.predict
    take = video._Arrivals.take
    monkeypatch.setattr(video._Arrivals, "take", lambda self: arrived.append(self) or take(self))
    monkeypatch.setattr(Feed, "predict", lambda *a: (held.set(), resumed.wait(), predict(*a)))
    with camera() as (port, frames), site.run(kind, video=f"http://127.0.0.1:{port}", fps=1000):
        wait_until(lambda: frames.put("dark") or held.is_set())
        for _ in range(200):
            frames.put("dark")
        wait_until(lambda: len(arrived[0]._packets) >= 200)
        with arrived[0]._changed:
            arrived[0]._packets = [(came - 5, packet) for came, packet in arrived[0]._packets]
        resumed.set()
        assert site.wait(f"video http://127.0.0.1:{port}", "dropped") >= 199
    assert len(site.answers()) <= 4


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ("no.mp4", "No such file"),
        ("invite", "Invalid data"),
        ("ftp://me:hunter2@b/c", "ftp://b: give"),
        ("ftp://b/?password=a@hunter2", "ftp://b: give"),
        ("ftp://me:hunter2/x@b/c", "%2F"),
        ("me:hunter2@camera/stream", "starts such as rtsp://"),
    ],
)
def test_what_is_no_video_is_refused_at_once(site, place, cause):
    with pytest.raises(InputError, match=cause) as refusal, site.run(video=place):
        pass
    assert "hunter2" not in str(refusal.value)
