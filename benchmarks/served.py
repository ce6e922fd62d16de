"""A server to measure, with a collector on loopback that keeps its spans."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from transformers import AutoTokenizer

from engine.core.settings import EngineSettings


def engine_settings(model: str, flags: Sequence[str]) -> EngineSettings:
    """From flags of `headrace serve`, each followed by its value."""
    given = {flag[2:].replace("-", "_"): value for flag, value in zip(flags[::2], flags[1::2], strict=True)}
    return EngineSettings.model_validate({"model": model} | given)


def synthetic_settings(shape: str, flags: Sequence[str]) -> EngineSettings:
    return engine_settings(shape, [*flags, "--synthetic", "true"])


def write_full_tokenizer(source: str, vocabulary: int, folder: Path) -> None:
    """Gives every id a word, since a token without text would cost the server no event."""
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    words = tokenizer["model"]["vocab"]
    taken = {*words.values(), *(added["id"] for added in tokenizer["added_tokens"])}
    words |= {f"\u0120w{index}": index for index in range(vocabulary) if index not in taken}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


@contextmanager
def serving(
    arguments: list[str], collector: str | None = None, variables: dict[str, str] | None = None
) -> Iterator[str]:
    """Yields the base URL, which ends in /v1."""
    command = [sys.executable, "-m", "headrace", "serve", *arguments, "--port", "0"]
    environment = os.environ | ({"OTEL_EXPORTER_OTLP_ENDPOINT": collector} if collector else {})
    environment |= variables or {}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            assert server.stdout is not None
            for line in server.stdout:
                print(line, end="", file=sys.stderr)
                if found := re.match(r"Serving .* at (\S+)", line):
                    break
            else:
                sys.exit("The server did not start.")
            Thread(target=sys.stderr.writelines, args=(server.stdout,), daemon=True).start()
            yield found[1]
        finally:
            server.terminate()
            server.wait()


@contextmanager
def collecting() -> Iterator[tuple[str, list[bytes]]]:
    """Yields an OTLP endpoint, and the list to which it adds each export."""
    exports: list[bytes] = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            exports.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response_only(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as collector:
        Thread(target=collector.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{collector.server_port}", exports
        finally:
            collector.shutdown()


def spans_in(exports: list[bytes]) -> list[Span]:
    requests = map(ExportTraceServiceRequest.FromString, exports)
    return [
        s for each in requests for r in each.resource_spans for scope in r.scope_spans for s in scope.spans
    ]
