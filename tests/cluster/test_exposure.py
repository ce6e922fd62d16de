"""What makes the API safe to expose: keys, origins, limits, heartbeats, and clients that hinder no other."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.request import ProxyHandler, Request, build_opener

import anthropic
import openai
import pytest

from cluster import limits
from cluster.chat import checker
from tests.support.http import Stream, complete, fetch, metrics, open_completion, send, wait_until
from tests.support.in_process import serve

HELLO = [{"role": "user", "content": "Hello"}]
ORIGIN = "https://chat.example.com"


@pytest.fixture(scope="module")
def served(tiny_chat):
    with serve(tiny_chat) as served:
        yield served


@pytest.fixture(scope="module")
def guarded(tiny_chat):
    with serve(tiny_chat, api={"api_key": "first-key, second-key", "cors_origin": ORIGIN}) as served:
        yield served


def test_every_route_but_health_needs_a_key(guarded):
    paths = json.loads(fetch(f"{guarded.url}/openapi.json", headers={"x-api-key": "first-key"})[1])["paths"]
    wrong = [{}, {"Authorization": "Bearer first-ke"}, {"Authorization": "first-key"}, {"x-api-key": "é"}]
    for path in {*paths, "/openapi.json", "/unknown", "/health/", "/health/../metrics"} - {"/health"}:
        body = {} if "post" in paths.get(path, ()) else None
        for headers in wrong:
            status, text = fetch(guarded.url + path, body, headers)
            assert (status, json.loads(text)["error"]["type"]) == (401, "authentication_error"), path
        assert fetch(guarded.url + path, body, {"Authorization": "bearer second-key"})[0] != 401
    assert fetch(f"{guarded.url}/health")[0] == 200


def test_the_sdks_send_their_keys_and_each_key_is_a_tenant(guarded, monkeypatch):
    clients, submit = [], guarded.gateway.submit
    monkeypatch.setattr(
        guarded.gateway, "submit", lambda r, caller: clients.append(caller.client) or submit(r, caller)
    )
    ask = {"model": "tiny", "messages": HELLO, "max_tokens": 1}
    with pytest.raises(openai.AuthenticationError):
        guarded.client.chat.completions.create(**ask)
    with pytest.raises(anthropic.AuthenticationError):
        guarded.anthropic.messages.create(**ask)
    for user in ("a", "b"):
        guarded.client.with_options(api_key="first-key").chat.completions.create(**ask, user=user)
    guarded.anthropic.with_options(api_key="second-key").messages.create(**ask)
    assert clients[0] == clients[1] != clients[2] and "-key" not in "".join(clients)


def test_cors_is_off_unless_asked_for_and_then_only_for_those_origins(served, guarded):
    def allowed(url, origin):
        with send(f"{url}/v1/models", headers={"Origin": origin}) as response:
            return response.headers["Access-Control-Allow-Origin"]

    assert (allowed(served.url, ORIGIN), allowed(guarded.url, "https://other.example.com")) == (None, None)
    assert allowed(guarded.url, ORIGIN) == ORIGIN
    asking = {
        "Origin": ORIGIN,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    with build_opener(ProxyHandler({})).open(
        Request(f"{guarded.url}/v1/messages", None, asking, method="OPTIONS")
    ) as reply:
        assert "authorization" in reply.headers["Access-Control-Allow-Headers"]


@pytest.mark.parametrize("route", ["chat/completions", "responses", "messages"])
def test_a_salt_keeps_tenants_prefixes_apart(served, route):
    def cached(salt):
        turns = [{"role": "user", "content": f"{route} " * 30}]
        body = {"input" if route == "responses" else "messages": turns, "max_tokens": 1, "cache_salt": salt}
        usage = json.loads(fetch(f"{served.url}/v1/{route}", body)[1])["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else usage["cache_read_input_tokens"]

    assert [cached(f"{route} {salt}") > 0 for salt in "abab"] == [False, False, True, True]


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


def tools(count, **function):
    return [{"function": {"name": f"f{n}", **function}} for n in range(count)]


BEYOND = [
    ({"messages": HELLO * (limits.MAX_MESSAGES + 1)}, "messages", limits.MAX_MESSAGES),
    ({"tools": tools(limits.MAX_TOOLS + 1)}, "tools", limits.MAX_TOOLS),
    (
        {"tools": tools(1, parameters={"title": "a" * limits.MAX_SCHEMA_BYTES})},
        "tools[0].function.parameters",
        "256.0 KiB",
    ),
    ({"n": limits.MAX_CHOICES + 1}, "n", limits.MAX_CHOICES),
    ({"stop": ["a"] * (limits.MAX_STOP_STRINGS + 1)}, "stop", limits.MAX_STOP_STRINGS),
    ({"stop": "a" * (limits.MAX_STOP_CHARACTERS + 1)}, "stop[0]", limits.MAX_STOP_CHARACTERS),
    (
        {"logit_bias": dict.fromkeys(range(limits.MAX_LOGIT_BIASES + 1), 1)},
        "logit_bias",
        limits.MAX_LOGIT_BIASES,
    ),
    ({"unknown": nested(limits.MAX_JSON_DEPTH)}, "body", limits.MAX_JSON_DEPTH),
    ({"unknown": [[]] * limits.MAX_JSON_MEMBERS}, "body", limits.MAX_JSON_MEMBERS),
    ({"unknown": nested(900)}, "body", limits.MAX_JSON_DEPTH),
]


@pytest.mark.parametrize(("fields", "field", "limit"), BEYOND, ids=[field for _, field, _ in BEYOND])
def test_what_is_beyond_a_limit_is_refused_with_that_limit(served, fields, field, limit):
    status, text = fetch(f"{served.url}/v1/chat/completions", {"messages": HELLO} | fields)
    error = json.loads(text)["error"]
    assert (status, error["param"]) == (400, field) and str(limit) in error["message"]


def test_the_limits_on_a_whole_request_and_what_lies_just_within(served):
    def status(**body):
        return fetch(f"{served.url}/v1/completions", {"prompt": "a", "max_tokens": 1} | body)[0]

    assert (
        status(unknown=nested(limits.MAX_JSON_DEPTH - 1), stop=["b" * 1024] * 64, n=limits.MAX_CHOICES) == 200
    )
    assert status(prompt=["a"] * 17, n=128) == status(prompt=[[1] * 500] * 200, echo=True, logprobs=20) == 400
    assert status(unknown="a" * limits.MAX_BODY_BYTES) == 413
    schema = {"enum": [nested(limits.MAX_JSON_DEPTH - 5)]}
    assert status(response_format={"type": "json_schema", "json_schema": {"schema": schema}}) == 200


def test_a_client_that_reads_nothing_holds_up_nobody(served):
    ask = {"stream": True, "logprobs": 20, "echo": True, "n": 64, "max_tokens": 2}
    done = metrics(served.url)["request_success_total"] + 64
    with open_completion(served.url, prompt=list(range(300)), **ask):  # some 12 MB, which no socket buffers
        wait_until(lambda: metrics(served.url)["request_success_total"] == done)
        assert len(Stream(served.url, prompt="a", max_tokens=20).result()) == 20


@pytest.mark.parametrize("costly", ["schema", "prompt"])
def test_a_request_that_is_slow_to_prepare_holds_up_nobody(served, monkeypatch, costly):
    owner, name = (checker, "_run") if costly == "schema" else (served.text_processor.tokenizer, "encode")
    began, release, real = threading.Event(), threading.Event(), getattr(owner, name)
    monkeypatch.setattr(
        owner, name, lambda *given, **named: (began.set(), release.wait(60), real(*given, **named))[-1]
    )
    form = {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}
    body = {"prompt": [1], "response_format": form} if costly == "schema" else {"prompt": " wheel" * 400}
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(fetch, f"{served.url}/v1/completions", body)
        assert began.wait(60)
        assert len(Stream(served.url, prompt=[5], max_tokens=20).result()) == 20 and not slow.done()
        release.set()
        assert slow.result()[0] == 200


HEARTBEATS = {
    "chat/completions": (b": keep-alive", b"data: [DONE]"),
    "responses": (b"event: response.in_progress", b"event: response.incomplete"),
    "messages": (b"event: ping", b"event: message_stop"),
}


@pytest.mark.parametrize("route", HEARTBEATS)
def test_a_waiting_stream_gets_heartbeats_and_then_its_reply_or_its_error(tiny_chat, route):
    beat, last = HEARTBEATS[route]
    turns = [{"role": "user", "content": " wheel" * 300}]
    body = {
        "input" if route == "responses" else "messages": turns,
        "stream": True,
        "max_tokens": 2,
        "ignore_eos": True,
    }
    with serve(tiny_chat, api={"heartbeat": "50ms"}, queue_timeout=1) as served:
        with served.r0.gated():
            prefilling = send(f"{served.url}/v1/{route}", body)
            for _ in range(4):
                assert beat in map(bytes.strip, prefilling)
            status, queued = fetch(f"{served.url}/v1/{route}", body | {"cache_salt": "other"})
        assert last in map(bytes.strip, prefilling)
        assert status == 200 and queued.count(beat.decode()) > 3 and "after 1 s in the queue" in queued
        assert complete(served.url, prompt="a")["choices"]
