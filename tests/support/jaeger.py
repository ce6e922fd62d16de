"""A real Jaeger on loopback. conda-forge's predates OTLP, so a bridge turns spans into Zipkin's."""

import json
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.http import fetch, is_up, wait_until
from tests.support.programs import free_ports, require, running

_LISTENERS = (
    "query.http-server.host-port",
    "collector.zipkin.host-port",
    "admin.http.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "http-server.host-port",
    "query.grpc-server.host-port",
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
)


def _plain(value):
    kind = value.WhichOneof("value")
    return (
        ",".join(map(_plain, value.array_value.values))
        if kind == "array_value"
        else str(getattr(value, kind))
    )


def as_zipkin(export):
    return [
        {
            "traceId": span.trace_id.hex(),
            "id": span.span_id.hex(),
            **({"parentId": span.parent_span_id.hex()} if span.parent_span_id else {}),
            "name": span.name,
            "timestamp": span.start_time_unix_nano // 1000,
            "duration": max((span.end_time_unix_nano - span.start_time_unix_nano) // 1000, 1),
            "localEndpoint": {"serviceName": _tags(resource.resource)["service.name"]},
            "tags": _tags(span),
        }
        for resource in ExportTraceServiceRequest.FromString(export).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    ]


def _tags(owner):
    return {each.key: _plain(each.value) for each in owner.attributes}


@contextmanager
def jaeger(folder):
    """Yields `otlp`, the endpoint; `url`, the UI; `exports`, every body received; and `spans(trace_id)`."""
    require("jaeger-all-in-one")
    ports = free_ports(len(_LISTENERS))
    url, zipkin, exports = f"http://127.0.0.1:{ports[0]}", f"http://127.0.0.1:{ports[1]}/api/v2/spans", []

    class Bridge(BaseHTTPRequestHandler):
        def do_POST(self):
            assert (self.path, self.headers["Content-Type"]) == ("/v1/traces", "application/x-protobuf")
            exports.append(self.rfile.read(int(self.headers["Content-Length"])))
            assert fetch(zipkin, as_zipkin(exports[-1]))[0] == 202
            self.send_response_only(200)
            self.end_headers()

    def spans(trace_id):
        found = json.loads(fetch(f"{url}/api/traces/{trace_id}")[1])["data"] or [{"spans": []}]
        return [
            SimpleNamespace(
                id=span["spanID"],
                parent=span["references"][0]["spanID"] if span["references"] else None,
                name=span["operationName"],
                start_us=span["startTime"],
                end_us=span["startTime"] + span["duration"],
                tags={tag["key"].removeprefix("headrace."): tag["value"] for tag in span["tags"]},
            )
            for span in sorted(found[0]["spans"], key=lambda span: span["startTime"])
        ]

    flags = [f"--{name}=127.0.0.1:{port}" for name, port in zip(_LISTENERS, ports, strict=True)]
    with (
        running(folder / "jaeger.log", "jaeger-all-in-one", *flags, "--collector.queue-size=100000"),
        ThreadingHTTPServer(("127.0.0.1", 0), Bridge) as bridge,
    ):
        Thread(target=bridge.serve_forever, daemon=True).start()
        wait_until(lambda: is_up(url))
        try:
            otlp = f"http://127.0.0.1:{bridge.server_port}"
            yield SimpleNamespace(otlp=otlp, url=url, exports=exports, spans=spans)
        finally:
            bridge.shutdown()
