"""Every request goes to the test's own loopback server. Only its headers name other hosts."""

import pytest
from starlette.datastructures import Headers

from nspeed.serve.access import checked_host, refusal
from nspeed.serve.settings import ServerSettings
from support.serving import serving

APP, FOREIGN = "https://app.test", "https://other.test"
BODY = {"prompt": "Hi", "max_tokens": 1}
POSTED = ("completions", "chat/completions", "responses", "messages", "messages/count_tokens", "audio/transcriptions")
ROUTES = [("OPTIONS", "/v1/completions"), ("POST", "/page/markdown"), *(("POST", f"/v1/{path}") for path in POSTED)]
ROUTES += [("GET", path) for path in ("/", "/page/chat.js")]
ROUTES += [("GET", path) for path in ("/v1/models", "/v1/models/tiny", "/health", "/metrics", "/nothing")]
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-client"}


@pytest.fixture(scope="module")
def opened(f32_file):
    with serving(f32_file, api_key="sesame", allow_origin=(APP,), allow_host=("llm.test",)) as running:
        yield running


def assert_refused_everywhere(served, headers, flag):
    for method, path in ROUTES:
        response = served.http.request(method, path, json=BODY, headers=PREFLIGHT | headers)
        assert response.status_code == 403, (method, path)
        assert flag in response.json()["error"]["message"]
        assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize(
    "origin", [FOREIGN, "null", "", "http://127.0.0.1", "http://127.0.0.1:{port}.other.test", f"{APP}.other.test"]
)
def test_a_foreign_origin_is_refused(served, opened, origin):
    for server in (served, opened):
        steps = server.metric("nspeed_steps_total")
        assert_refused_everywhere(server, {"Origin": origin.format(port=server.http.base_url.port)}, "--allow_origin")
        assert server.metric("nspeed_steps_total") == steps


@pytest.mark.parametrize(
    "host", ["other.test:8000", "localhost.other.test", "127.0.0.1.other.test", "a@localhost", "0.0.0.0", "[::2]", "["]
)
def test_a_foreign_host_is_refused_though_it_is_its_own_origin(served, opened, host):
    assert_refused_everywhere(served, {"Host": host}, "--allow_host")
    assert_refused_everywhere(opened, {"Host": host, "Origin": f"http://{host}"}, "--allow_host")


@pytest.mark.parametrize("host", ["localhost:8000", "localhost", "127.0.0.1:9", "127.0.0.2", "[::1]:8000"])
def test_its_own_page_gets_in(served, host):
    headers = {"Host": host.upper(), "Origin": f"http://{host}"}
    assert served.http.post("/v1/completions", json=BODY, headers=headers).status_code == 200


def test_only_the_pages_files_and_health_need_no_key(opened):
    statuses = {
        path: opened.http.request(method, path, json=BODY, headers={"Authorization": ""}).status_code
        for method, path in ROUTES
    }
    assert {path for path, status in statuses.items() if status != 401} == {"/", "/page/chat.js", "/health"}


def test_a_preflight_needs_no_key(opened):
    request = opened.http.build_request("OPTIONS", "/v1/completions", headers=PREFLIGHT | {"Origin": APP})
    del request.headers["Authorization"]
    response = opened.http.send(request)
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, APP)
    assert response.headers["access-control-allow-headers"] == "authorization,x-client"
    assert "POST" in response.headers["access-control-allow-methods"]


@pytest.mark.parametrize(
    ("path", "body", "key", "status"),
    [
        ("/v1/completions", BODY, "sesame", 200),
        ("/v1/completions", BODY | {"stream": True}, "sesame", 200),
        ("/v1/completions", {}, "sesame", 400),
        ("/v1/completions", BODY, "wrong", 401),
        ("/nothing", BODY, "sesame", 404),
    ],
)
def test_an_allowed_page_can_read_replies_and_errors(opened, path, body, key, status):
    headers = {"Origin": APP, "Host": "llm.test:8443", "Authorization": f"Bearer {key}"}
    response = opened.http.post(path, json=body, headers=headers)
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, APP)


@pytest.mark.parametrize(
    ("settings", "headers", "admitted"),
    [
        ({"on_loopback": False}, {"host": "llm.test"}, True),
        ({"on_loopback": False}, {"host": "llm.test", "origin": FOREIGN}, False),
        ({"on_loopback": False, "allow_host": ("llm.test",)}, {"host": "other.test"}, False),
        ({"on_loopback": False, "allow_host": ("llm.test",)}, {"host": "192.0.2.1:80"}, True),
        ({"host": "Laptop"}, {"host": "laptop:8000"}, True),
        ({"allow_host": (checked_host("2001:DB8::1"),)}, {"host": "[2001:db8::1]:80"}, True),
        ({"allow_host": ("*",), "allow_origin": ("*",)}, {"host": "other.test", "origin": APP}, True),
        ({"allow_origin": ("*",)}, {"host": "other.test", "origin": APP}, False),
    ],
)
def test_the_rules_under_other_settings(settings, headers, admitted):
    assert (refusal(Headers(headers), ServerSettings(**settings)) is None) == admitted
