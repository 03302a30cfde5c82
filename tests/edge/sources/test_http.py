import base64
import io
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from siftline_edge.sources import json_body, messages
from tests.edge.sources.conftest import picture, pixels

DARK, LIGHT = picture("dark"), picture("light", "JPEG", 200)


@contextmanager
def serving(site, kind="images", **settings):
    with site.run(kind, **{"http": "127.0.0.1:0"} | settings):
        url = f"http://127.0.0.1:{site.inputs.sources['http'].port}"
        with httpx.Client(base_url=url, trust_env=False, verify=False) as client:
            yield client


def text(content):
    return base64.b64encode(content).decode()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def said(response):
    assert response.status_code == 200, response.text
    body = response.json()
    return [each["label"] for each in body] if isinstance(body, list) else body["label"]


def test_images_come_raw_as_uploads_and_as_json(site):
    both = ["dark", "light"]
    with serving(site) as client:
        for request, expected in [
            ({"content": LIGHT}, "light"),
            ({"content": iter([DARK])}, "dark"),
            ({"content": npy(pixels("light"))}, "light"),
            ({"files": {"file": DARK}}, "dark"),
            ({"files": [("a", DARK), ("a", LIGHT)]}, both),
            ({"json": {"image": f"data:image/png;base64,{text(DARK)}"}}, "dark"),
            ({"json": pixels("light").tolist()}, "light"),
            ({"json": [pixels(shade).tolist() for shade in both]}, both),
            ({"json": [text(DARK), text(LIGHT)]}, both),
            ({"json": {"samples": [text(DARK)], "ids": ["a"], "labels": ["dark"]}}, ["dark"]),
            ({"json": {"image": pixels("dark", 40).tolist(), "id": 1}}, "dark"),
            ({"json": [pixels(shade, 40).tolist() for shade in both]}, both),
            ({"json": []}, []),
        ]:
            assert said(client.post("/predict", **request)) == expected
        answer = client.post(
            "/predict", files={"f": DARK}, data={"id": "7", "label": "dark"}
        ).json()
        assert client.get("/status").json()["labelled"] == 2
    assert (answer["id"], answer["release"]) == ("7", 1)
    assert answer["probabilities"]["dark"] == answer["confidence"] > 0.5
    assert site.answers()[-1].items() > (answer | {"source": "http"}).items()


@pytest.mark.parametrize(
    "shape", [(700, 1), (1, 700), (30, 20, 3), (2, 1, 400, 1), (3, 9, 9, 3, 2)]
)
@pytest.mark.parametrize("scale", [1, -0.37e-9])
def test_large_arrays_are_read_as_the_standard_parser_reads_them(shape, scale):
    nested = (np.random.default_rng(0).integers(256, size=shape) * scale).tolist()
    fast = json_body.parse_json(json.dumps({"x": nested}, indent=1).encode(), ("x",))["x"]
    assert fast.tolist() == nested
    for odd in ([*nested, []], [[None], *nested], [nested, nested[0]], [[[]]] * 900):
        assert json_body.parse_json(json.dumps(odd).encode(), ("x",)) == odd


def test_rows_come_as_json_and_csv_and_labels_in_bulk(site):
    right, left = {"x0": 3, "x1": 0}, {"x1": None, "x0": "-3", "note": "unused"}
    with serving(site, "table") as client:
        for request, expected in [
            ({"json": right | {"ID": "a"}}, "right"),
            ({"content": f"{json.dumps(right | {'Side': 'right'})}\n\n[3, 0]\n"}, ["right"] * 2),
            ({"json": [{"sample": left, "id": "b"}, right | {"id": 3}]}, ["left", "right"]),
            ({"json": [-3, 0]}, "left"),
            ({"json": [[-3, 0]]}, ["left"]),
            ({"content": '{"x0": 3, "x1": NaN}'.encode("utf-16")}, "right"),
            ({"content": "id;x0;x1\r\nc;-3,5;0\r\n"}, ["left"]),
        ]:
            assert said(client.post("/predict", **request)) == expected
        for request, labelled, unknown in [
            ({"json": {"id": "a", "label": "left"}}, 1, []),
            ({"params": {"id": "3", "label": "left"}}, 1, []),
            ({"data": {"id": "3", "label": "left"}}, 1, []),
            ({"content": '{"ID": 3, "Label": "left"}\r\n{"id": "z", "label": 1}'}, 1, ["z"]),
            ({"json": [{"id": 3, "side": "left"}, {"id": "z", "label": 1}]}, 1, ["z"]),
            ({"json": {"labels": {"a": "left", "b": "left"}}}, 2, []),
            ({"json": {"ids": ["a"], "labels": ["left"]}}, 1, []),
            ({"content": "\ufeffID;Label\nc;left\nb;\nz;left\n"}, 1, ["z"]),
            ({"files": {"file": b"side,id\nleft,a\n"}}, 1, []),
        ]:
            answer = client.post("/label", **request).json()
            assert answer == {"labelled": labelled, "unknown": unknown}
        assert client.post("/label", json={"id": "z", "label": "left"}).status_code == 404
        assert "label 1" in client.post("/label", json=[["a", "b"], ["a"]]).json()["error"]
        assert client.post("/label", content=rb'[["\ud800", "left"]]').status_code == 400
        assert "line 2" in client.post("/label", content="id,label\n,left\n").json()["error"]
        assert "'x1'" in client.post("/predict", json={"x0": 1}).json()["error"]
        assert "line 3" in client.post("/predict", content="[1, 2]\n\n[1,").json()["error"]
        families = text_string_to_metric_families(client.get("/metrics").text)
        values = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    assert values["siftline_edge_seen_total",] == 9
    assert values["siftline_edge_labelled_total",] == 5
    assert values["siftline_edge_predictions_total", "left", "http"] == 4


def test_sparse_rows_and_clips_come_too(site):
    with serving(site, "sparse") as client:
        for request in [{"json": {"3": 1, "id": "a"}}, {"json": {"sample": "3:1 9:2"}}]:
            assert said(client.post("/predict", **request)) in ("ham", "spam")
        assert len(said(client.post("/predict", content="ham 3:1\n9:2\n"))) == 2
    Path("site").rename("other")
    Path("frame.png").write_bytes(DARK)
    with serving(site, "clips") as client:
        for request in [{"json": [text(DARK)] * 3}, {"files": [("frame", DARK)] * 3}]:
            assert said(client.post("/predict", **request)) in ("left", "right", "up", "down")
        assert client.post("/predict", json=["frame.png"] * 4).status_code == 400


def test_bad_and_oversized_requests_are_refused_with_their_cause(site):
    Path("secret.png").write_bytes(DARK)
    Image.new("1", (9000, 9000)).save(bomb := io.BytesIO(), "PNG")
    Image.new("1", (8000, 8000)).save(large := io.BytesIO(), "PNG")
    many = messages.MAX_SAMPLES + 1
    with serving(site) as client:
        for content, status, cause in [
            (b"", 400, "empty"),
            (b"hello", 400, "not an image"),
            (LIGHT[:-40], 400, "cut short"),
            (bomb.getvalue(), 400, "80,000,000 pixels"),
            (b'{"image": "secret.png"}', 400, "base64"),
            (b'[{"sample": "secret.png"}]', 400, "sample 0"),
            (b'{"picture": 1}', 400, '"sample"'),
            (b'{"image": ', 400, "line 1 column 11"),
            (b"[" * 9 + b"]" * 9, 400, "nested"),
            (b"[" * 100_000, 400, "nested"),
            (json.dumps({"image": text(DARK), "id": [1]}), 400, "an id is"),
            (json.dumps({"samples": [text(DARK)], "labels": []}), 400, "0 labels"),
            (json.dumps([text(large.getvalue())] * 16), 413, "pixels in all"),
            (json.dumps([""] * many), 413, "10,000"),
            (npy(np.zeros((many, 1, 1, 1), np.uint8)), 413, "10,000"),
            (b"[" + b"0," * json_body.MAX_VALUES + b"0]", 413, "2,000,000"),
        ]:
            response = client.post("/predict", content=content)
            assert (response.status_code, cause in response.json()["error"]) == (status, True)
        broken = {"content-type": "multipart/form-data; boundary=x"}
        assert client.post("/predict", content=b"junk", headers=broken).status_code == 400
        assert "POST /predict" in client.get("/predict").json()["error"]
        for headers in [{"Origin": "https://example.com"}, {"Host": "example.com"}]:
            assert client.post("/predict", content=DARK, headers=headers).status_code == 403
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as raw:
            raw.sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\n")
            raw.sendall(b"Content-Length: 32000001\r\n\r\n")
            assert b" 413 " in raw.recv(100)
        assert client.get("/status").json()["seen"] == 0


def test_beyond_loopback_a_token_is_made_and_needed(site, monkeypatch):
    monkeypatch.setattr("siftline_edge.sources.http.is_loopback", lambda _: False)
    with serving(site) as client:
        assert client.get("/health").json() == {"ready": True, "release": 1}
        assert client.post("/predict", content=DARK).status_code == 401
        assert client.get("/metrics").status_code == 401
    token = Path("site/http-token")
    assert token.stat().st_mode & 0o077 == 0
    headers = {"Authorization": f"Bearer {token.read_text().strip()}", "Host": "gate.example"}
    with serving(site) as client:
        assert said(client.post("/predict", content=DARK, headers=headers)) == "dark"


@pytest.mark.parametrize("path", ["/predict", "/label"])
def test_it_is_unavailable_until_there_is_a_model(site, path):
    with serving(site, invite=site.invite(model=None), watch="cam") as client:
        assert "no model yet" in client.post(path, content=DARK).json()["error"]
        assert client.post(path).status_code == client.get("/health").status_code == 503


def test_concurrent_callers_share_one_agent(site):
    with serving(site) as client, ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda body: client.post("/predict", content=body), [DARK, LIGHT] * 20)
        assert list(map(said, answers)) == ["dark", "light"] * 20
        assert client.get("/status").json()["seen"] == 40
    assert len({answer["id"] for answer in site.answers()}) == 40
