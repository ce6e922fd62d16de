"""The routes that describe the server: its model, its schemas, its health and its metrics."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from datetime import UTC, datetime

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from prometheus_client.core import Metric
from starlette.exceptions import HTTPException
from starlette.responses import Response

from cluster.api.access import TENANT
from cluster.api.body import Body
from cluster.api.errors import not_served
from cluster.api.openapi import openapi_document
from cluster.gateway.gateway import Gateway
from cluster.generation.text_processor import TextProcessor
from cluster.settings import ApiSettings
from cluster.telemetry.exposition import ingress_metrics, render, replica_metrics
from cluster.validation import Json

OtherIngresses = Callable[[], Awaitable[Iterable[Metric]]]
"""Gathers what they have measured."""


def add_pages(
    app: FastAPI,
    model: str,
    text_processor: TextProcessor,
    gateway: Gateway,
    settings: ApiSettings,
    other_ingresses: OtherIngresses | None,
    bodies: Mapping[str, type[Body]],
) -> None:
    """`bodies` are those of the other routes, by path."""
    started = datetime.now(UTC).replace(microsecond=0)

    @app.get("/v1/models")
    async def list_models() -> Json:
        page = {"has_more": False, "first_id": model, "last_id": model}
        return {"object": "list", "data": [await show_model(model)], **page}

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Json:
        """With the fields of both OpenAI and Anthropic."""
        if name != model:
            raise not_served(name, model)
        context = gateway.fleet.limits.max_model_len
        openai = {"object": "model", "created": int(started.timestamp()), "owned_by": "headrace"}
        anthropic = {"type": "model", "created_at": started, "display_name": model, "lifecycle": "active"}
        return {"id": model, **openai, **anthropic, "max_model_len": context, "max_input_tokens": context}

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Json:
        return {
            name: getattr(text_processor.tokenizer.hf_tokenizer, name)
            for name in ("bos_token", "eos_token", "pad_token")
        }

    @app.get("/openapi.json")
    def openapi() -> Json:
        return openapi_document(bodies, ["/v1/models", "/tokenizer_info", "/health", "/metrics"])

    @app.get("/health")
    async def health(request: Request) -> Json:
        if not gateway.dispatcher.is_staffed:
            if settings.api_key and TENANT not in request.scope:  # the cause may name paths and hosts
                raise HTTPException(503, "no replica is running")
            raise HTTPException(503, f"no replica is running: {gateway.fleet.last_loss}")
        return {"status": "ok", "replicas": len(gateway.views)}

    @app.get("/metrics")
    async def metrics() -> Response:
        page = [
            *(await other_ingresses() if other_ingresses else ()),
            *replica_metrics(gateway.views.values(), model),
            *ingress_metrics(gateway.dispatcher, gateway.metrics),
        ]
        return Response(await asyncio.to_thread(render, page), media_type=CONTENT_TYPE_LATEST)
