"""OpenTelemetry, as the standard OTEL_* variables set it up. Without them it is off."""

import os
from collections.abc import Mapping
from importlib.metadata import entry_points
from threading import Thread

from opentelemetry import propagate
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind
from opentelemetry.util.types import Attributes

from engine.core.errors import HeadraceError

_OTLP_EXPORTERS = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
# The SDK's 2,048 is less than one full batch of streams makes in its first pass.
_QUEUED_SPANS = 16384
_FLUSH_S = 3


def exporter_classes() -> list[type[SpanExporter]]:
    """Those that the environment asks for. Raises if one cannot be had."""

    def variable(*names: str) -> str:
        return next((os.environ[f"OTEL_{n}"].strip() for n in names if os.environ.get(f"OTEL_{n}")), "")

    has_endpoint = variable("EXPORTER_OTLP_TRACES_ENDPOINT", "EXPORTER_OTLP_ENDPOINT")
    names = variable("TRACES_EXPORTER") or ("otlp" if has_endpoint else "none")
    if variable("SDK_DISABLED").lower() == "true":
        return []
    classes = []
    for name in {each.strip() for each in names.split(",")} - {"none"}:
        if name == "otlp":
            protocol = variable("EXPORTER_OTLP_TRACES_PROTOCOL", "EXPORTER_OTLP_PROTOCOL") or "http/protobuf"
            if protocol not in _OTLP_EXPORTERS:
                raise HeadraceError(
                    f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}; use http/protobuf or grpc."
                )
            name = _OTLP_EXPORTERS[protocol]
        found = entry_points(group="opentelemetry_traces_exporter", name=name)
        if not found:
            package = f"opentelemetry-exporter-{name.replace('_', '-')}"
            raise HeadraceError(f"The OTEL_* variables ask for the {name!r} exporter. Install {package}.")
        classes.append(found[name].load())
    return classes


class Tracing:
    """Its provider is its own, so that neither Ray's nor FastAPI's spans mix in."""

    def __init__(self, exporters: list[SpanExporter]) -> None:
        self._is_on = bool(exporters)
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "headrace"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        queued_spans = None if os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE") else _QUEUED_SPANS
        for exporter in exporters:
            self._provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=queued_spans))
        self.tracer = self._provider.get_tracer("headrace")

    def begin(self, name: str, headers: Mapping[str, str], start_s: float, attributes: Attributes) -> Span:
        """A request's own span, under the client's if it sent one."""
        if not self._is_on:
            return INVALID_SPAN
        parent = propagate.extract(headers)
        return self.tracer.start_span(
            name, parent, SpanKind.SERVER, attributes, start_time=int(start_s * 1e9)
        )

    def flush(self) -> None:
        """Gives up soon on a collector that does not answer."""
        thread = Thread(target=self._provider.force_flush, daemon=True)
        thread.start()
        thread.join(_FLUSH_S)
