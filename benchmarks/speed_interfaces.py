"""What one call costs through each interface of a site, for small and large inputs of each kind.

Times are CPU time of the process that answers, until all is scored and on disk, under default
settings. A file, a request and a message have the same bytes. The library gets what a program
would hold. `run --replay` takes a whole data set, and its time includes the start.
"""

import base64
import csv
import gzip
import http.client
import io
import json
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from paho.mqtt import client as paho
from PIL import Image
from speed_rig import (
    HOST,
    Bench,
    Centre,
    command,
    cpu_s,
    idle_percent,
    listens,
    mosquitto,
    run_until_answered,
    running,
    wait_until,
)

from siftline_central.brokers.embedded import free_port
from siftline_edge import Agent
from siftline_edge.sources.counts import read_counts

_MANY = 1000
_AIR = "--label", "air_in_6h", "--ignore", "time"
_TOPIC_BYTES = 30_000_000  # half of what a site lets wait


class _Case(NamedTuple):
    """A list is a batch. No folder takes a `body` that has no `suffix`."""

    sample: Any
    body: bytes
    suffix: str
    calls: int

    @property
    def count(self) -> int:
        return len(self.sample) if isinstance(self.sample, list) else 1


class _Site(ExitStack):
    """The daemon with three inputs, and an agent in this process."""

    def __init__(self, live: Centre) -> None:
        super().__init__()
        self._folder, self._watched = live.scratch / "daemon", live.scratch / "watched"
        self._watched.mkdir()
        port, local = free_port(), free_port()
        inputs = ["--http", f":{port}", "--watch", self._watched, "--topic", "samples"]
        inputs += ["--local-broker", f"mqtt://{HOST}:{local}"]
        run = command("edge", "run", self._folder, "--invite", live.invite("daemon"), *inputs)
        live.push(self)
        self.enter_context(mosquitto(live.scratch, local))
        self.daemon = self.enter_context(running(run, log := live.scratch / "daemon.log"))
        self._agent = self.enter_context(Agent.open(live.scratch / "own", live.invite("own")))
        wait_until(lambda: listens(port) and "topic samples: works" in log.read_text())
        self._http = http.client.HTTPConnection(HOST, port)
        self._mqtt = paho.Client(paho.CallbackAPIVersion.VERSION2)
        self._mqtt.connect(HOST, local, keepalive=3600)
        self._mqtt.loop_start()
        self.callback(self._mqtt.disconnect)

    def measure(self, case: _Case, calls: int) -> dict[str, float]:
        """Milliseconds a call."""
        predict = (
            self._agent.predict_batch if isinstance(case.sample, list) else self._agent.predict
        )
        predict(case.sample)
        began = time.process_time()
        for _ in range(calls):
            predict(case.sample)
        self._agent.flush()
        seconds = {"library_ms": time.process_time() - began}
        ways = {"http_ms": self._post, "topic_ms": self._publish, "folder_ms": self._write}
        for way, give in islice(ways.items(), None if case.suffix else 2):
            self._http.close()  # the daemon may have, as it was idle
            give(case, 1)
            before = self._settled_s()
            give(case, calls)
            seconds[way] = self._settled_s() - before
            for folder in self._watched.iterdir():
                shutil.rmtree(folder)
        return {way: 1000 * each / calls for way, each in seconds.items()}

    def measure_labels(self, case: _Case, size: int, calls: int) -> dict[str, float]:
        """Milliseconds for `size` late labels, of samples that were answered as `case`."""
        seconds, batches = {}, -(-size * calls // case.count)
        answers = [self._agent.predict_batch(case.sample) for _ in range(batches)]
        pairs = iter([(each.id, each.label) for batch in answers for each in batch])
        self._agent.flush()
        began = time.process_time()
        for _ in range(calls):
            assert all(self._agent.label_batch(islice(pairs, size)))
        seconds["library_ms"] = time.process_time() - began
        for way in ("http_ms", "topic_ms", "folder_ms"):
            self._http.close()
            answers = [json.loads(self._request("/predict", case.body)) for _ in range(batches)]
            rows = iter([{"id": a["id"], "label": a["label"]} for batch in answers for a in batch])
            wanted, before = self._counted("labels") + size * calls, self._settled_s()
            for call in range(calls):
                page = list(islice(rows, size))
                if way == "http_ms":
                    self._request("/label", json.dumps(page).encode())
                elif way == "topic_ms":
                    self._mqtt.publish("samples", json.dumps(page))
                else:
                    (folder := self._watched / "_labels").mkdir(exist_ok=True)
                    lines = ["id,label", *(",".join(row.values()) for row in page), ""]
                    (folder / f"{size}-{call}.csv").write_text("\n".join(lines))
            wait_until(lambda n=wanted: self._counted("labels") == n)
            seconds[way] = self._settled_s() - before
        return {way: 1000 * each / calls for way, each in seconds.items()}

    def _post(self, case: _Case, calls: int) -> None:
        wanted = self._counted("answered") + calls * case.count
        for _ in range(calls):
            self._request("/predict", case.body)
        self._await(wanted)

    def _publish(self, case: _Case, calls: int) -> None:
        at_once = max(1, _TOPIC_BYTES // len(case.body))
        for start in range(0, calls, at_once):
            wanted = self._counted("answered")
            for _ in range(min(at_once, calls - start)):
                self._mqtt.publish("samples", case.body)
                wanted += case.count
            self._await(wanted)

    def _write(self, case: _Case, calls: int) -> None:
        wanted = self._counted("answered") + calls * case.count
        (folder := self._watched / str(wanted)).mkdir()
        for call in range(calls):
            (folder / f"{call}{case.suffix}").write_bytes(case.body)
        self._await(wanted)

    def _await(self, answered: int) -> None:
        wait_until(lambda: self._counted("answered") == answered)

    def _counted(self, what: str) -> int:
        inputs = read_counts(self._folder).values()
        assert not any(each.rejected or each.dropped for each in inputs), inputs
        return sum(getattr(each, what) for each in inputs)

    def _settled_s(self) -> float:
        self._http.close()
        assert not json.loads(self._request("/status"))["overflowed"]  # which flushes
        return cpu_s(self.daemon)

    def _request(self, path: str, body: bytes | None = None) -> bytes:
        self._http.request("POST" if body else "GET", path, body)
        content = (response := self._http.getresponse()).read()
        assert response.status == 200, content
        return content


def interface_figures(bench: Bench) -> dict:
    figures, scale = {}, 0.25 if bench.quick else 1
    for kind, project, data, cases in _kinds(bench):
        with Centre(project, {}) as live:
            site = _Site(live)
            for name, case in cases.items():
                figures[name] = site.measure(case, max(1, int(scale * case.calls)))
            if kind == "digits":
                batch = cases["digits_1000"]
                figures["late_label"] = site.measure_labels(batch, 1, int(scale * 400))
                figures["late_labels_1000"] = site.measure_labels(batch, _MANY, int(scale * 4))
                figures["inputs_idle_cpu_percent"] = idle_percent(site.daemon, 5)
            site.close()
            given = {f"replay_{kind}": ("--replay", data)}
            if kind == "photos":
                for height, frames in ((240, int(scale * 800)), (1080, int(scale * 120))):
                    film = _film(live.scratch / f"{height}.mp4", data, height, frames)
                    given[f"video_{height}p"] = "--video", film
            for name, option in given.items():
                run, samples = run_until_answered(live, name, *option)
                each_ms = 1000 * run.cpu_s / samples
                figures[name] = {"samples": samples, "command_ms": each_ms, "mb": run.peak_mb}
    return figures


def _kinds(bench: Bench) -> Iterator[tuple[str, Path, Path, dict[str, _Case]]]:
    """Each kind's name, project, data set and cases."""
    digits = [encoded(Image.fromarray(pixels), "PNG") for pixels in bench.mnist()[0][:_MANY]]
    listed = json.dumps([base64.b64encode(each).decode() for each in digits]).encode()
    cases = {"digit": _Case(digits[0], digits[0], ".png", 2000)}
    cases["digits_1000"] = _Case(digits, listed, "", 8)
    yield "digits", bench.mnist_project(), bench.data / "mnist.npz", cases

    data = bench.data / "flowers" / "test"
    photo = Image.open(path := min(data.glob("*/*.jpg")))
    small, large = path.read_bytes(), encoded(photo.resize((4000, 3000)), "JPEG")
    pixels = np.array(photo.resize((224, 224)))
    cases = {"photo": _Case(small, small, ".jpg", 400)}
    cases["photo_12_megapixels"] = _Case(large, large, ".jpg", 40)
    cases["pixels_in_json"] = _Case(pixels, json.dumps(pixels.tolist()).encode(), "", 80)
    for each in (each for folder in data.iterdir() for each in sorted(folder.glob("*.jpg"))[:8]):
        (few := bench.out / "speed" / "flowers" / each.parent.name).mkdir(
            parents=True, exist_ok=True
        )
        shutil.copy(each, few)
    yield "photos", bench.project(few.parent), data, cases

    header, *lines = _lines(data := bench.data / "air.csv.gz")
    rows = list(csv.DictReader(line.decode() for line in [header, *lines]))
    cases = {"row": _Case(rows[0], header + lines[0], ".csv", 400)}
    cases["row_in_json"] = _Case(rows[0], json.dumps(rows[0]).encode(), "", 2000)
    cases["rows_1000"] = _Case(rows[:_MANY], header + b"".join(lines[:_MANY]), ".csv", 20)
    (start := bench.out / "speed" / "air.csv").write_bytes(header + b"".join(lines))
    yield "table", bench.project(start, *_AIR), data, cases

    windows = np.load(data := bench.data / "watch.npz")["x_train"][:_MANY]
    cases = {"sequence": _Case(windows[0], _npy(windows[0]), ".npy", 1000)}
    cases["sequences_1000"] = _Case(list(windows), _npy(windows), ".npy", 8)
    yield "sequences", bench.project(data), data, cases

    lines = _lines(data := bench.data / "spam.svm.gz")[:_MANY]
    mails = [line.decode().partition(" ")[2].strip() for line in lines]
    cases = {"sparse_row": _Case(mails[0], lines[0], ".svm", 400)}
    cases["sparse_rows_1000"] = _Case(mails, b"".join(lines), ".svm", 4)
    yield "sparse", bench.project(data), data, cases


def encoded(image: Image.Image, kind: str) -> bytes:
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


def _lines(path: Path) -> list[bytes]:
    with gzip.open(path) as file:
        return list(islice(file, 5 * _MANY))


def _npy(array: np.ndarray) -> bytes:
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def _film(path: Path, photos: Path, height: int, frames: int) -> Path:
    """A pan across one photo, in H.264."""
    width = height * 16 // 18 * 2
    pixels = np.array(Image.open(min(photos.glob("*/*.jpg"))).resize((width + frames, height)))
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, {"preset": "ultrafast"})
        stream.width, stream.height = width, height
        for left in range(frames):
            frame = av.VideoFrame.from_ndarray(pixels[:, left : left + width].copy())
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
