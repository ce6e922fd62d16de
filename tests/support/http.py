"""Plain HTTP, for what the SDK will not send or show."""

import json
import socket
import time
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, Request, build_opener

from prometheus_client.parser import text_string_to_metric_families


def fetch(url, body=None):
    """The status and the text. A body that is not bytes is sent as JSON."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    try:
        with build_opener(ProxyHandler({})).open(Request(url, data), timeout=120) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        return error.code, error.read().decode()


def metrics(url):
    families = text_string_to_metric_families(fetch(f"{url}/metrics")[1])
    return {
        sample.name.removeprefix("headrace_"): sample.value for each in families for sample in each.samples
    }


def open_completion(url, **body):
    """Send a request and return its socket, which the caller closes to hang up."""
    address, data = urlsplit(url), json.dumps(body).encode()
    connection = socket.create_connection((address.hostname, address.port))
    connection.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data)
    )
    return connection


def wait_until(condition, timeout_s=60):
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline_s, "timed out"
        time.sleep(0.02)
