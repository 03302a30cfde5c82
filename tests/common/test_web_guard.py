import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from siftline_common.errors import InputError
from siftline_common.web_guard import WebGuard, parse_address


async def echo(request):
    return JSONResponse({"bytes": len(await request.body())})


def client(**rules):
    app = Starlette(routes=[Route("/{path}", echo, methods=["GET", "POST"])])
    return TestClient(WebGuard(app, max_body_bytes=100, **rules), "http://127.0.0.1:8080")


@pytest.mark.parametrize(
    ("method", "headers", "status"),
    [
        ("POST", {}, 200),
        ("POST", {"Host": "[::1]:8080"}, 200),
        ("POST", {"Origin": "http://127.0.0.1:8080"}, 200),
        ("POST", {"Sec-Fetch-Site": "same-origin"}, 200),
        ("GET", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
        ("POST", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
        ("GET", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "iframe"}, 403),
        ("POST", {"Sec-Fetch-Site": "same-site"}, 403),
        ("POST", {"Origin": "http://127.0.0.1:9999"}, 403),
        ("POST", {"Origin": "null"}, 403),
        ("GET", {"Host": "rebound.example:8080", "Sec-Fetch-Site": "same-origin"}, 403),
    ],
)
def test_other_sites_pages_and_foreign_hosts_are_refused(method, headers, status):
    assert client().request(method, "/a", headers=headers).status_code == status


def test_a_token_is_needed_on_all_but_the_open_paths():
    guarded = client(token="secret", hosts=None, open_paths=["/health"])
    assert guarded.get("/a").status_code == 401
    assert guarded.get("/a", headers={"Authorization": "Bearer secre"}).status_code == 401
    headers = {"Authorization": "Bearer secret", "Host": "gate-3.example"}
    assert guarded.get("/a", headers=headers).status_code == 200
    assert guarded.get("/health").status_code == 200


@pytest.mark.parametrize("sent", [bytes, lambda body: iter([body])], ids=["length", "chunked"])
def test_a_body_is_refused_one_byte_past_the_limit(sent):
    assert client().post("/a", content=sent(b"x" * 100)).json() == {"bytes": 100}
    refused = client().post("/a", content=sent(b"x" * 101))
    assert (refused.status_code, "100 B" in refused.json()["error"]) == (413, True)


@pytest.mark.parametrize("text", ["localhost", "a:b", "a:65536", "http://a:80", ""])
def test_a_bad_address_is_refused(text):
    with pytest.raises(InputError, match="HOST:PORT"):
        parse_address(text)
