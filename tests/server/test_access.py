"""What a web page can make a browser send, against what ordinary clients send."""

import gzip
from functools import cache

import pytest
from scripted import PLAIN, Scripted, engine_with
from served import app_client

from fewbits.workflows.language_model import LanguageModel

BODY = '{"prompt": "x", "echo": true, "max_tokens": 0}'
JSON = {"Content-Type": "application/json"}
PAGE = "https://page.example"
POSTS = "/v1/completions", "/v1/chat/completions", "/v1/embeddings", "/v1/messages"
ROUTES = [("POST", path) for path in POSTS]
ROUTES += [
    ("GET", path) for path in ("/health", "/metrics", "/v1/models", "/v1/models/m", "/unknown")
]


@cache
def model():
    tokenizer = engine_with(PLAIN).tokenizer
    return LanguageModel(Scripted(tokenizer).start(), tokenizer)


def post(client, headers):
    return client.post("/v1/completions", content=BODY, headers=headers)


@pytest.mark.parametrize(("method", "path"), [*ROUTES, ("OPTIONS", POSTS[0])])
def test_a_foreign_origin_or_host_is_refused_on_every_route(method, path):
    origins = PAGE, "null", "", "http://localhost:3000", "http://localhost:8000.page.example"
    hosts = "page.example:8000", "localhost.page.example", "127.0.0.1.page.example", "a@localhost"
    cases = [({"Origin": origin}, "--allow-origin") for origin in origins]
    cases += [({"Host": host, "Origin": f"http://{host}"}, "--allow-host") for host in hosts]
    cases += [({"Host": host}, "--allow-host") for host in hosts]
    client = app_client(model())
    for headers, remedy in cases:
        response = client.request(method, path, content=BODY, headers=JSON | headers)
        assert response.status_code == 403, headers
        assert remedy in response.json()["error"]["message"]
        assert "access-control-allow-origin" not in response.headers


@pytest.mark.parametrize("path", POSTS)
def test_a_body_must_say_that_it_is_json(path):
    kinds = "text/plain", "text/plain; application/json", "application/x-www-form-urlencoded"
    cases = [{}, *({"Content-Type": kind} for kind in (*kinds, "multipart/form-data", ""))]
    for headers in cases:
        response = app_client(model()).post(path, content=BODY, headers=headers)
        assert response.status_code == 415, headers
        assert "application/json" in response.json()["error"]["message"]


def test_a_compressed_body_is_named():
    body, headers = gzip.compress(BODY.encode()), JSON | {"Content-Encoding": "gzip"}
    response = app_client(model()).post(POSTS[0], content=body, headers=headers)
    assert (response.status_code, "Content-Encoding is gzip" in response.text) == (415, True)


@pytest.mark.parametrize(
    "host",
    ["localhost", "LocalHost.:1", "127.0.0.1:80", "[::1]:80", "0.0.0.0:80", "host.docker.internal"],
)
def test_local_clients_are_answered(host):
    headers = {"Content-Type": "Application/JSON; charset=utf-8", "Host": host}
    assert post(app_client(model()), headers).json()["choices"][0]["text"] == "x"
    assert post(app_client(model()), headers | {"Origin": f"http://{host.lower()}"}).is_success


def test_a_proxy_or_a_container_may_use_its_own_name():
    named, own = JSON | {"Host": "llm.example"}, {"Origin": "https://llm.example"}
    keyed, key = app_client(model(), "k"), {"Authorization": "Bearer k"}
    assert post(keyed, named | own | key).is_success
    assert post(keyed, named | own).status_code == 401
    assert post(keyed, named | JSON | {"x-api-key": "k", "Authorization": "Bearer no"}).is_success
    assert keyed.get("/metrics").status_code == keyed.get("/openapi.json").status_code == 401
    assert post(keyed, named | key | {"Origin": PAGE}).status_code == 403
    assert post(app_client(model(), hosts={"llm.example"}), named | own).is_success
    open_to_all = app_client(model(), is_loopback=False)
    assert post(open_to_all, named).is_success
    assert post(open_to_all, named | own).status_code == 403  # That is DNS rebinding.


@pytest.mark.parametrize("allowed", [PAGE, "*"])
def test_an_allowed_page_passes_the_preflight_and_reads_replies_and_errors(allowed):
    client, origin = app_client(model(), "k", origins={allowed}), {"Origin": PAGE}
    wanted = "authorization,content-type,x-stainless-os"
    asked = {"Method": "POST", "Headers": wanted, "Private-Network": "true"}
    headers = origin | {f"Access-Control-Request-{name}": value for name, value in asked.items()}
    preflight = client.options(POSTS[0], headers=headers)
    assert preflight.headers["access-control-allow-headers"] == wanted
    assert "POST" in preflight.headers["access-control-allow-methods"]
    keys = {"Authorization": "Bearer k"}, {}
    responses = [preflight, *(post(client, JSON | origin | key) for key in keys)]
    assert [response.status_code for response in responses] == [200, 200, 401]
    assert {each.headers["access-control-allow-origin"] for each in responses} == {allowed}
    other = client.get("/health", headers={"Origin": "https://other.example"})
    assert other.status_code == (200 if allowed == "*" else 403)
