"""Who is let in, and what is refused before any route runs."""

import re

import pytest

from siftline_central.project import open_store
from siftline_central.web.access import SESSION_S, TOKEN_FILE, Access, project_token
from siftline_central.web.pages import PAGES
from siftline_common.errors import InputError
from tests.web.serving import TOKEN, client_for, served


@pytest.fixture(scope="module")
def address(new_project):
    with served(new_project) as address:
        yield address


def test_every_documented_call_but_the_health_check_needs_the_token(address):
    paths = client_for(address).get("/openapi.json").json()["paths"]
    calls = [(method, re.sub("{.*?}", "1", path)) for path in paths for method in paths[path]]
    calls += [("get", path) for path in (*PAGES, "/openapi.json")]
    for token in ("", TOKEN[:-1]):
        client = client_for(address, token)
        let_in = [path for method, path in calls if client.request(method, path).status_code != 401]
        assert let_in == ["/health"]
    assert len(calls) > 20


def test_a_browser_signs_in_once_and_its_cookie_is_not_the_token(address):
    client = client_for(address, "")
    sent_away = client.get("/tuner", headers={"Accept": "text/html"})
    assert sent_away.headers["location"] == "/login?next=%2Ftuner"
    assert client.post("/session", json={"token": "wrong"}).status_code == 401
    cookie = client.post("/session", json={"token": TOKEN}).headers["set-cookie"]
    assert ("HttpOnly" in cookie, "SameSite=strict" in cookie, TOKEN in cookie) == (1, 1, 0)
    assert client.get("/api/v1/fleet").status_code == 200
    client.delete("/session")
    assert client.get("/api/v1/fleet").status_code == 401


def test_a_session_ends_with_its_time_or_with_the_token():
    access = Access("one token")
    session = access.new_session(1000)
    assert access.accepts_session(session, 999 + SESSION_S)
    assert not access.accepts_session(session, 1000 + SESSION_S)
    assert not access.accepts_session(f"9{session}", 1000)
    assert not Access("another").accepts_session(session, 1000)


@pytest.mark.parametrize(
    ("headers", "content", "status"),
    [
        ({"Origin": "http://elsewhere.example"}, b"{}", 403),
        ({"Sec-Fetch-Site": "same-site"}, b"{}", 403),
        ({"Host": "rebound.example"}, b"{}", 403),
        ({"Content-Type": "text/plain"}, b"{}", 400),
        ({}, b"{" + b" " * 1_000_000 + b"}", 413),
        ({}, b"{", 400),
    ],
    ids=["origin", "other port", "host", "form", "large", "broken"],
)
def test_a_refused_request_queues_nothing(address, new_project, headers, content, status):
    headers = {"Content-Type": "application/json"} | headers
    answer = client_for(address).post("/api/v1/retrain", headers=headers, content=content)
    assert (answer.status_code, list(answer.json())) == (status, ["error"])
    with open_store(new_project) as store:
        assert store.commands.open_after(0) == []


def test_pages_allow_no_inline_script_and_no_other_server(address):
    policy = client_for(address).get("/").headers["content-security-policy"]
    assert policy.startswith("default-src 'none'; script-src 'self';")
    assert not re.search(r"unsafe|http|\*", policy)


def test_the_token_is_private_lasting_and_may_be_the_operators_own(tmp_path):
    token, path = project_token(tmp_path), tmp_path / TOKEN_FILE
    assert (project_token(tmp_path), path.stat().st_mode & 0o777) == (token, 0o600)
    path.write_bytes(b"\xef\xbb\xbfsaved-by-an-editor\r\n")
    assert project_token(tmp_path) == "saved-by-an-editor"
    path.write_text("\n")
    with pytest.raises(InputError, match="at least 16"):
        project_token(tmp_path)
