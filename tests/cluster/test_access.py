"""Who may use a server with no key, and what one key can learn of another."""

import asyncio
import json

import pytest
from llguidance import LLMatcher

from cluster.chat import checker
from tests.support.http import fetch, wait_until
from tests.support.in_process import serve

ORIGIN = "https://chat.example.com"
PROMPT = {"prompt": "a", "max_tokens": 1}


@pytest.fixture(scope="module")
def keyless(tiny_chat):
    with serve(tiny_chat) as served:
        yield served


@pytest.fixture(scope="module")
def keyed(tiny_chat):
    with serve(tiny_chat, api={"api_key": "first, second"}) as served:
        yield served


def status_with(served, **headers):
    return fetch(f"{served.url}/v1/completions", PROMPT, {"Content-Type": "text/plain"} | headers)[0]


def cached_tokens(served, route, key, text, **fields):
    turns = [{"role": "user", "content": text}]
    prompts = {"completions": {"prompt": text}, "responses": {"input": turns}}
    body = prompts.get(route, {"messages": turns}) | {"max_tokens": 1} | fields
    usage = json.loads(fetch(f"{served.url}/v1/{route}", body, {"x-api-key": key})[1])["usage"]
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    return details["cached_tokens"] if details else usage["cache_read_input_tokens"]


@pytest.mark.parametrize("route", ["completions", "chat/completions", "responses", "messages"])
@pytest.mark.parametrize("fields", [{}, {"cache_salt": "same"}], ids=["unsalted", "salted"])
def test_keys_never_share_a_prefix(keyed, route, fields):
    text = f"{route}: the code is 417." + " wheel" * 50
    hits = [cached_tokens(keyed, route, key, text, **fields) for key in ("first", "second") * 2]
    # A template's opening may be cached already, but the text lies beyond it.
    assert max(hits[:2]) < 48 <= min(hits[2:])


def test_no_salt_reaches_another_keys_prefixes(keyed):
    text = " race" * 50
    cached_tokens(keyed, "completions", "first", text)
    salt = keyed.r0.requests[-1].cache_salt
    assert cached_tokens(keyed, "completions", "second", text, cache_salt=salt) == 0


def test_a_keys_cache_does_not_depend_on_its_place_in_the_list(keyed, tiny_chat):
    def salt(served, key):
        cached_tokens(served, "completions", key, "a")
        return served.r0.requests[-1].cache_salt

    with serve(tiny_chat, api={"api_key": "second"}) as other:
        assert salt(other, "second") == salt(keyed, "second") != salt(keyed, "first")


def test_keys_never_share_a_compiled_schema(keyed, monkeypatch):
    compilers = []
    run_job = checker._run

    def check(name, *arguments):
        if name == "find_grammar_errors":
            compilers.append("checker")
        return run_job(name, *arguments)

    def compile_grammar(*arguments, **options):
        compilers.append("engine")
        return LLMatcher(*arguments, **options)

    def compilers_for(key):
        compilers.clear()
        schema = {"type": "json_schema", "json_schema": {"schema": {"const": "the code is 417"}}}
        cached_tokens(keyed, "completions", key, "a", response_format=schema)
        return set(compilers)

    monkeypatch.setattr(checker, "_run", check)
    monkeypatch.setattr("engine.grammar.matcher.LLMatcher", compile_grammar)
    assert compilers_for("first") == compilers_for("second") == {"checker", "engine"}
    assert compilers_for("first") == compilers_for("second") == set()


def test_health_tells_only_a_keys_holder_how_a_replica_was_lost(tiny_chat):
    with serve(tiny_chat, api={"api_key": "first"}) as served:
        served.keep()
        wait_until(lambda: not served.gateway.replicas)
        status, text = fetch(f"{served.url}/health")
        assert status == 503 and "drained" not in text
        assert "drained" in fetch(f"{served.url}/health", headers={"x-api-key": "first"})[1]


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:8000", "127.0.0.1:9", "[::1]", "[::1]:8000"])
def test_a_keyless_server_answers_to_loopbacks_names(keyless, host):
    assert status_with(keyless, Host=host) == 200


@pytest.mark.parametrize(
    "host", ["example.com", "example.com:8000", "localhost.example.com", "127.0.0.1.example.com", "0.0.0.0"]
)
def test_a_keyless_server_refuses_a_foreign_host(keyless, host):
    assert status_with(keyless, Host=host) == 403
    status, text = fetch(f"{keyless.url}/metrics", headers={"Host": host})
    assert status == 403 and "--allowed-host" in text


@pytest.mark.parametrize("origin", [ORIGIN, "null", "http://localhost:3000"])
def test_a_keyless_server_does_no_work_for_a_web_page(keyless, origin):
    requests = len(keyless.r0.requests)
    assert status_with(keyless, Origin=origin) == 403
    assert len(keyless.r0.requests) == requests


def test_settings_allow_a_host_and_an_origin_and_no_other(tiny_chat):
    with serve(tiny_chat, api={"allowed_host": "LLM.example.com", "cors_origin": ORIGIN}) as served:
        assert status_with(served, Host="llm.example.com:443", Origin=ORIGIN) == 200
        assert status_with(served) == 200
        assert status_with(served, Host="other.example.com") == 403
        assert status_with(served, Origin="https://llm.example.com") == 403


def test_a_key_is_enough_under_any_host_and_origin(keyed):
    assert status_with(keyed, Host="example.com", Origin=ORIGIN, Authorization="Bearer first") == 200


def status_on_interface(served, address):
    """Calls the application as a server would that listens on that address."""
    scope = {
        "type": "http",
        "method": "GET",
        "path": "/v1/models",
        "query_string": b"",
        "headers": [(b"host", b"localhost")],
        "server": (address, 8000),
    }
    messages = asyncio.Queue()
    asyncio.run(served.server.config.app(scope, asyncio.Queue().get, messages.put))
    return messages.get_nowait()["status"]


def test_a_keyless_application_answers_only_on_loopback_wherever_it_is_mounted(keyless):
    assert status_on_interface(keyless, "192.0.2.1") == 403
    assert status_on_interface(keyless, "::ffff:127.0.0.1") == 200


def test_an_anonymous_server_answers_other_machines_but_still_no_web_page(tiny_chat):
    with serve(tiny_chat, api={"allow_anonymous": True}) as served:
        assert status_on_interface(served, "192.0.2.1") == 200
        assert status_with(served, Host="gpu-box:8000") == 200
        assert status_with(served, Host="example.com", Origin="http://example.com") == 403
