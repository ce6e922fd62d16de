"""Runs `headrace serve` for a benchmark, and a collector on loopback that keeps its spans."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span
from transformers import AutoTokenizer

from engine.core.settings import EngineSettings

# A byte-level vocabulary writes a space as this character.
_BYTE_LEVEL_SPACE = "\u0120"


def engine_settings(model: str, flags: Sequence[str]) -> EngineSettings:
    """Returns the settings for flags of `headrace serve`. Each flag must be followed by its value."""
    values = {"model": model}
    for flag, value in zip(flags[::2], flags[1::2], strict=True):
        name = flag.removeprefix("--").replace("-", "_")
        values[name] = value
    return EngineSettings.model_validate(values)


def synthetic_settings(shape: str, flags: Sequence[str]) -> EngineSettings:
    return engine_settings(shape, [*flags, "--synthetic", "true"])


def write_full_tokenizer(source: str, vocabulary_size: int, folder: Path) -> None:
    """Saves the `source` tokenizer with a word for every id. A token without text would send no event."""
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    path = folder / "tokenizer.json"
    tokenizer = json.loads(path.read_text())

    id_by_word = tokenizer["model"]["vocab"]
    used_ids = set(id_by_word.values())
    used_ids.update(token["id"] for token in tokenizer["added_tokens"])
    for token_id in range(vocabulary_size):
        if token_id not in used_ids:
            id_by_word[f"{_BYTE_LEVEL_SPACE}w{token_id}"] = token_id
    path.write_text(json.dumps(tokenizer))


@contextmanager
def serving(
    arguments: list[str], collector_url: str | None = None, env_vars: dict[str, str] | None = None
) -> Iterator[str]:
    """Runs a server on a free port, and yields its base URL, which ends in /v1."""
    command = [sys.executable, "-m", "headrace", "serve", *arguments, "--port", "0"]
    environment = dict(os.environ)
    if collector_url:
        environment["OTEL_EXPORTER_OTLP_ENDPOINT"] = collector_url
    environment.update(env_vars or {})

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            assert server.stdout is not None
            url = _wait_for_url(server.stdout)
            # The server's output goes to stderr, which leaves stdout for the benchmark's results.
            Thread(target=sys.stderr.writelines, args=(server.stdout,), daemon=True).start()
            yield url
        finally:
            server.terminate()
            server.wait()


def _wait_for_url(server_output: Iterable[str]) -> str:
    for line in server_output:
        print(line, end="", file=sys.stderr)
        match = re.match(r"Serving .* at (\S+)", line)
        if match:
            return match[1]
    sys.exit("The server did not start.")


@contextmanager
def collecting_traces() -> Iterator[tuple[str, list[bytes]]]:
    """Yields the URL of an OTLP endpoint, and the list to which it appends each export."""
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


def parse_spans(exports: list[bytes]) -> list[Span]:
    spans: list[Span] = []
    for export in exports:
        for resource_spans in ExportTraceServiceRequest.FromString(export).resource_spans:
            for scope_spans in resource_spans.scope_spans:
                spans += scope_spans.spans
    return spans
