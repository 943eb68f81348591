"""Keys, hosts and origins."""

import pytest

from dflash2_mlx.config import ModelConfig
from dflash2_mlx.server.app import App, answering
from dflash2_mlx.server.assembly import open_served
from dflash2_mlx.server.catalog import Catalog
from dflash2_mlx.server.errors import ApiError
from dflash2_mlx.server.http.guards import Access
from dflash2_mlx.server.http.listening import base_url, listen
from dflash2_mlx.server.pool import Pool

from .scripted import CHAT, HELLO, plain_client, refusal_of, scripted_server, strict_client

BODY = {"messages": HELLO}
FRIEND = "http://localhost:3000"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-a"}


@pytest.fixture(scope="module")
def guarded():
    with scripted_server(access=Access("key", (FRIEND,), ("box.test",))) as server:
        yield server


@pytest.mark.parametrize("origin", ["https://page.test", "null", FRIEND, "http://127.0.0.1"])
def test_a_foreign_page_starts_no_work_and_gets_no_grant(scripted, origin):
    simple = scripted.http.post(
        CHAT, json=BODY, headers={"Origin": origin, "Content-Type": "text/plain"}
    )
    asked = scripted.http.options(CHAT, headers={"Origin": origin} | PREFLIGHT)
    for response in (simple, asked):
        assert refusal_of(response) == (403, "origin_not_allowed")
        assert "access-control-allow-origin" not in response.headers
    assert not scripted.engine.jobs


def test_our_own_page_may_post(scripted):
    assert "<html" in scripted.http.get("/").text
    assert scripted.http.post(CHAT, json=BODY, headers={"Origin": scripted.url}).is_success


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST.:80", "127.0.0.1:1", "[::1]:8080"])
def test_loopback_names_are_ours(scripted, host):
    assert scripted.http.get("/health", headers={"Host": host}).is_success


@pytest.mark.parametrize(
    "host", ["page.test", "localhost.page.test", "127.0.0.1.page.test", "0.0.0.0", "a@localhost"]
)
def test_a_foreign_host_is_refused_even_as_its_own_origin(scripted, host):
    for headers in ({"Host": host}, {"Host": host, "Origin": f"http://{host}"}):
        assert refusal_of(scripted.http.get("/", headers=headers)) == (403, "host_not_allowed")


def test_beyond_loopback_only_a_browser_needs_a_known_name():
    access = Access(hosts=("box.test",), on_loopback=False)
    access.check_host("page.test")
    for host in ("192.0.2.1:8080", "box.test"):
        access.check_origin(f"http://{host}", host)
    with pytest.raises(ApiError, match="--allowed-hosts"):
        access.check_origin("http://page.test", "page.test")


def test_an_allowed_host(guarded):
    assert guarded.http.get("/health", headers={"Host": "box.test:8080"}).is_success


def test_an_allowed_origin_may_ask_without_the_key_and_read_errors(guarded):
    asked = guarded.http.options(CHAT, headers={"Origin": FRIEND} | PREFLIGHT)
    refused = guarded.http.post(CHAT, json=BODY, headers={"Origin": FRIEND})
    assert (asked.status_code, refused.status_code) == (200, 401)
    assert asked.headers["access-control-allow-headers"] == "x-a"
    assert {r.headers["access-control-allow-origin"] for r in (asked, refused)} == {FRIEND}


def test_an_allowed_origins_preflight_to_a_foreign_host_is_refused(guarded):
    asked = guarded.http.options(CHAT, headers={"Origin": FRIEND, "Host": "page.test"} | PREFLIGHT)
    assert refusal_of(asked) == (403, "host_not_allowed")


@pytest.mark.parametrize("given", [b"", b"Bearer", b"Bearer ke", b"Basic key", b"Bearer \xff"])
def test_a_wrong_key(guarded, given):
    response = guarded.http.get("/v1/models", headers={b"Authorization": given})
    assert refusal_of(response) == (401, "invalid_api_key")


def test_the_right_key_and_the_routes_that_need_none(guarded):
    assert strict_client(guarded.url, "key").models.list().data
    assert all(guarded.http.get(path).is_success for path in ("/", "/health", "/openapi.json"))


def test_only_the_page_answers_before_the_model_is_loaded():
    with (
        listen("127.0.0.1", 0) as listener,
        answering(
            App(Pool(Catalog({"big": ModelConfig()}, None), open_served), Access()), listener
        ),
        plain_client(base_url(listener)) as http,
    ):
        replies = [http.get(path) for path in ("/health", "/v1/models", "/openapi.json")]
        replies.append(http.post(CHAT, json=BODY))
        assert http.get("/").headers["content-type"].startswith("text/html")
    assert {refusal_of(reply) for reply in replies} == {(503, "loading")}
