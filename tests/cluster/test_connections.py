"""The limits on headers, connections and bodies, made small. test_limits.py has them at full size on Ray."""

import json
import socket
from contextlib import asynccontextmanager

import pytest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from cluster import limits
from tests.support.http import complete, fetch, open_completion, wait_until
from tests.support.in_process import serve
from tests.support.sockets import connect, connections, has_input, head, read_until_closed, response_on

MAX_CONNECTIONS = 12
HEALTH = head("GET /health")
CHUNKED = head(transfer_encoding="chunked")
BODY = json.dumps({"prompt": "a", "max_tokens": 1}).encode()
COMPLETION = head(content_length=len(BODY)) + BODY

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(scope="module")
def module_server(tiny_chat):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "MAX_CONNECTIONS", MAX_CONNECTIONS)
        with serve(tiny_chat) as served:
            patch.undo()
            yield served


@pytest.fixture
def served(module_server):
    wait_until(lambda: open_connections(module_server) == 0)
    return module_server


@pytest.fixture(params=["proxy", "ingress"])
def either_layer(request, served, monkeypatch):
    """An ingress bounds bodies by itself, behind a proxy that Headrace did not set up."""
    if request.param == "ingress":
        monkeypatch.setattr(served.server.config, "http_protocol_class", HttpToolsProtocol)
    else:
        monkeypatch.setattr("cluster.api.app.read_body", unbounded_body)
    return served


@asynccontextmanager
async def unbounded_body(request, budget):
    try:
        yield await request.body()
    except ClientDisconnect:
        raise HTTPException(400) from None


def open_connections(served):
    return len(served.server.server_state.connections)


def connections_with_a_request(served):
    """Counts those of which the server has read at least the start of a request."""
    protocols = list(served.server.server_state.connections)
    return sum(protocol.scope is not None for protocol in protocols)


def test_headers_of_exactly_the_limit_pass_on_every_request_and_one_more_byte_does_not(served):
    padding = limits.MAX_HEADER_BYTES - len(head("GET /health", x=""))
    with connect(served.url) as connection:
        for _ in range(2):
            connection.sendall(head("GET /health", x="a" * padding))
            assert response_on(connection) == (200, None)
        connection.sendall(head("GET /health", x="a" * (padding + 1)))
        assert response_on(connection) == (431, "headers: exceed 64.0 KiB")


OVERSIZED = {
    "value": b"GET /health HTTP/1.1\r\nX: " + b"a" * 2**20,
    "name": b"GET /health HTTP/1.1\r\n" + b"a" * 2**20,
    "path": b"GET /" + b"a" * 2**20,
    "fields": b"GET /health HTTP/1.1\r\n" + b"a:\r\n" * (limits.MAX_HEADER_FIELDS + 2),
    "blank lines": b"\r\n" * 2**19,
    "trailer": CHUNKED + b"1\r\n{\r\n0\r\nX: " + b"a" * 2**20,
    "chunk extension": CHUNKED + b"1;" + b"a" * 2**20,
}


@pytest.mark.parametrize("part", OVERSIZED)
def test_an_oversized_part_of_the_headers_is_refused_before_it_ends(served, part):
    with connect(served.url, OVERSIZED[part]) as connection:
        assert response_on(connection)[0] == 431
        assert read_until_closed(connection) == b""


def test_a_connection_that_sends_nothing_or_drips_its_headers_is_closed(served, monkeypatch):
    monkeypatch.setattr(limits, "HEADER_TIMEOUT_S", 0.5)
    with connect(served.url) as idle, connect(served.url, b"GET /health HTTP/1.1\r\nX: ") as dripping:
        wait_until(lambda: has_input(dripping) or not dripping.send(b"a"), timeout_s=20)
        assert response_on(dripping) == (408, "headers: did not arrive within 0.5 s")
        assert read_until_closed(idle) == b""
        wait_until(lambda: open_connections(served) == 0)


def test_a_blank_line_does_not_keep_an_answered_connection_open(served, monkeypatch):
    monkeypatch.setattr(served.server.config, "timeout_keep_alive", 0.5)
    with connect(served.url, HEALTH) as connection:
        assert response_on(connection)[0] == 200
        connection.sendall(b"\r\n")
        assert read_until_closed(connection) == b""


def test_no_deadline_runs_while_the_server_is_the_slow_one(served, monkeypatch):
    for name in ("HEADER_TIMEOUT_S", "BODY_TIMEOUT_S", "SEND_TIMEOUT_S"):
        monkeypatch.setattr(limits, name, 0.5)
    with served.r0.gated():
        waiting = connect(served.url, COMPLETION)
        for _ in range(2):
            with connect(served.url) as idle:
                assert read_until_closed(idle) == b""
    with waiting:
        assert response_on(waiting) == (200, None)


@pytest.mark.parametrize("sent", [b"", b"GET /hea", HEALTH, head(content_length=9) + b"{"])
def test_connections_that_keep_the_server_waiting_give_way_and_a_busy_one_does_not(served, sent):
    with served.r0.gated():
        busy = connect(served.url, COMPLETION)
        wait_until(lambda: served.gateway.requests)
        with connections(served.url, MAX_CONNECTIONS - 1, sent) as first:
            if sent:
                # A wait starts when the server reads the bytes, which must be before the next ones connect.
                wait_until(lambda: connections_with_a_request(served) == MAX_CONNECTIONS)
            if sent == HEALTH:
                assert {response_on(each)[0] for each in first} == {200}
            with connections(served.url, MAX_CONNECTIONS):
                assert fetch(f"{served.url}/health")[0] == 200
                assert {read_until_closed(each) for each in first} == {b""}
                assert open_connections(served) <= MAX_CONNECTIONS
    with busy:
        assert response_on(busy) == (200, None)


def test_a_connection_beyond_those_being_answered_gets_a_503(served):
    with served.r0.gated(), connections(served.url, MAX_CONNECTIONS, COMPLETION):
        wait_until(lambda: len(served.gateway.requests) == MAX_CONNECTIONS)
        with connect(served.url) as connection:
            status, message = response_on(connection)
    assert status == 503 and f"{MAX_CONNECTIONS} connections" in message


def test_pipelined_requests_are_not_queued(served):
    with connect(served.url, HEALTH * 5000) as connection:
        answer = read_until_closed(connection)
    assert answer.count(b"HTTP/1.1 200") == 1 and b"connection: close" in answer


def test_a_websocket_upgrade_stays_plain_http(served):
    upgrade = head(
        "GET /health",
        connection="Upgrade",
        upgrade="websocket",
        sec_websocket_version=13,
        sec_websocket_key="a" * 22 + "==",
    )
    with connect(served.url, upgrade) as connection:
        assert response_on(connection) == (200, None)


def test_a_client_that_reads_nothing_is_cut_off(served, monkeypatch):
    monkeypatch.setattr(limits, "SEND_TIMEOUT_S", 0.3)
    request = {"stream": True, "logprobs": 20, "echo": True, "n": 64, "max_tokens": 2}
    with open_completion(served.url, prompt=list(range(300)), **request) as connection:  # some 12 MB
        connection.recv(1, socket.MSG_PEEK)
        wait_until(lambda: open_connections(served) == 0)
        assert b"[DONE]" not in read_until_closed(connection)


def test_a_body_that_drips_gets_a_408(either_layer, monkeypatch):
    monkeypatch.setattr(limits, "BODY_TIMEOUT_S", 0.5)
    with connect(either_layer.url, head(content_length=10**6)) as connection:
        wait_until(lambda: has_input(connection) or not connection.send(b" "), timeout_s=20)
        assert response_on(connection) == (408, "body: did not arrive within 0.5 s")


def test_a_body_with_no_stated_length_is_bounded_too(either_layer, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 2**20)
    with connect(either_layer.url, CHUNKED + (b"1000\r\n" + b" " * 0x1000 + b"\r\n") * 300) as connection:
        assert response_on(connection) == (413, "body: is larger than 1.0 MiB")


def test_the_oldest_unfinished_bodies_give_way_when_all_hold_too_much(either_layer, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TOTAL_BODY_BYTES", 4 * 2**20)
    unfinished = head(content_length=2**20 + 1) + BODY.ljust(2**20)
    with connections(either_layer.url, 8, unfinished) as uploads:
        wait_until(lambda: all(map(has_input, uploads[:4])))
        assert complete(either_layer.url, prompt="a", max_tokens=1)["choices"]
        assert {response_on(each)[0] for each in uploads[:4]} == {503}
        uploads[-1].sendall(b" ")
        assert response_on(uploads[-1]) == (200, None)
    for _ in range(3):  # all the room has come back
        assert complete(either_layer.url, prompt="a", max_tokens=1, padding=" " * 7 * 2**19)["choices"]


def test_the_rest_of_an_answered_requests_body_has_the_same_deadline(served, monkeypatch):
    monkeypatch.setattr(limits, "BODY_TIMEOUT_S", 0.5)
    with connect(served.url, head("GET /health", content_length=10**6)) as connection:
        assert response_on(connection)[0] == 200
        connection.sendall(b" ")
        assert read_until_closed(connection) == b""
