"""Clients that send part of a request, or nothing, to a test's own server."""

import json
import select
import socket
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPResponse
from urllib.parse import urlsplit


def head(route="POST /v1/completions", **headers):
    lines = [f"{route} HTTP/1.1", "Host: localhost"]
    lines += [f"{name.replace('_', '-')}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode()


def connect(url, data=b""):
    """The server may refuse the data before it has all been sent."""
    address = urlsplit(url)
    connection = socket.create_connection((address.hostname, address.port), timeout=30)
    with suppress(ConnectionError):
        connection.sendall(data)
    return connection


@contextmanager
def connections(url, count, data=b""):
    with ExitStack() as stack:
        yield [stack.enter_context(connect(url, data)) for _ in range(count)]


def response_on(connection):
    """The status, and an error's message."""
    with HTTPResponse(connection) as response:
        response.begin()
        body = response.read()
    if response.status == 200:
        return 200, None
    return response.status, json.loads(body)["error"]["message"]


def has_input(connection):
    """True too once the server has closed it."""
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))


def read_until_closed(connection):
    data = b""
    with suppress(ConnectionResetError):
        while piece := connection.recv(2**20):
            data += piece
    return data
