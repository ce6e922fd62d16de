"""The routes. A request is checked and tokenized whole before any byte of a reply is sent."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from time import monotonic
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from prometheus_client.core import Metric
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from cluster import limits
from cluster.api.access import KEY_NUMBER, RequireKey
from cluster.api.anthropic.body import MessagesBody
from cluster.api.body import Body, GenerationBody
from cluster.api.chat import ChatBody
from cluster.api.completions import CompletionBody
from cluster.api.delivery import Delivery
from cluster.api.errors import error_response
from cluster.api.exchange import Exchange
from cluster.api.openapi import openapi_document
from cluster.api.responses.body import ResponsesBody
from cluster.api.tokens import DetokenizeBody, TokenizeBody
from cluster.api.writer import encoded
from cluster.gateway.gateway import Gateway
from cluster.generation.prompts import Prompter
from cluster.generation.voice import Voice
from cluster.settings import ApiSettings
from cluster.telemetry.exposition import ingress_metrics, render, replica_metrics
from cluster.telemetry.tracing import Tracing
from cluster.validation import Json, unsupported
from engine.core.errors import HeadraceError, InvalidRequest
from engine.core.sizes import KiB, format_size

B = TypeVar("B", bound=Body)
T = TypeVar("T")

_GENERATING: dict[str, type[GenerationBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
}
_COUNTING: dict[str, tuple[type[Body], Callable[[Any, Prompter], Json]]] = {
    "/tokenize": (TokenizeBody, TokenizeBody.answer),
    "/detokenize": (DetokenizeBody, DetokenizeBody.answer),
    "/v1/messages/count_tokens": (MessagesBody, MessagesBody.count),
    "/v1/responses/input_tokens": (ResponsesBody, ResponsesBody.count),
}
_REFUSED = {
    "/v1/embeddings": "embeddings",
    "/v1/images/{rest:path}": "images",
    "/v1/audio/{rest:path}": "audio",
    "/v1/load_lora_adapter": "LoRA",
    "/v1/responses/{rest:path}": "stored responses",
}
# Up to this size, with no grammar and one choice, preparing a request is quicker than handing it over.
_QUICK_BODY_BYTES = 2 * KiB
_MAY_BE_COSTLY = (b"tools", b"schema", b"json_object", b'"n"', b"\\u")
# Enough that a few costly requests leave threads for the rest.
_PREPARING_THREADS = 32


def build_api(
    model: str,
    voice: Voice,
    gateway: Gateway,
    tracing: Tracing,
    settings: ApiSettings,
    other_ingresses: Callable[[], Awaitable[Iterable[Metric]]] | None = None,
) -> FastAPI:
    """`model` is the name that clients ask for."""
    # FastAPI's documentation pages load scripts from other hosts, and its telemetry would export by itself.
    app = FastAPI(openapi_url=None, telemetry={"tracing": False, "auto_configure": False})
    for kind in (HeadraceError, HTTPException, Exception):
        app.add_exception_handler(kind, lambda request, error: error_response(request.scope, error))
    if settings.api_key:
        app.add_middleware(RequireKey, keys=[key.get_secret_value() for key in settings.api_key])
    if settings.cors_origin:  # outermost, since a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origin,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-ID"],
        )
    threads = ThreadPoolExecutor(_PREPARING_THREADS, "prepare")

    async def prepare(request: Request, schema: type[B], work: Callable[[B, Prompter], T]) -> tuple[B, T]:
        raw, prompter = await _read(request), Prompter(voice, gateway.limits)

        def run() -> tuple[B, T]:
            if not (body := schema.parse(raw)).asks_for(model):
                raise _not_served(body.model, model)
            return body, work(body, prompter)

        if len(raw) <= _QUICK_BODY_BYTES and not any(word in raw for word in _MAY_BE_COSTLY):
            return run()
        return await asyncio.get_running_loop().run_in_executor(threads, run)

    def add_generating(path: str, schema: type[GenerationBody]) -> None:
        @app.post(path)
        async def generate(request: Request) -> Response:
            arrived_s = monotonic()
            body, writer = await prepare(request, schema, lambda body, prompter: body.begin(prompter, model))
            client = body.caller or (request.client.host if request.client else "")
            if len(settings.api_key) > 1:  # then each is a tenant, who must not gain by naming more users
                client = f"key {request.scope[KEY_NUMBER]}"
            exchange = Exchange(gateway, tracing, writer, client, arrived_s, request.headers)
            return Delivery(exchange, body.stream, settings.heartbeat)

    def add_counting(path: str, schema: type[Body], answer: Callable[[Any, Prompter], Json]) -> None:
        @app.post(path)
        async def count(request: Request) -> Response:
            _, data = await prepare(request, schema, lambda body, prompter: encoded(answer(body, prompter)))
            return Response(data, media_type="application/json")

    def add_refusal(path: str, subject: str) -> None:
        @app.api_route(path, methods=["GET", "POST", "DELETE"])
        async def refuse() -> None:
            raise unsupported("route", f"Headrace does not serve {subject}")

    for path, generating in _GENERATING.items():
        add_generating(path, generating)
    for path, counting in _COUNTING.items():
        add_counting(path, *counting)
    for path, subject in _REFUSED.items():
        add_refusal(path, subject)
    _add_pages(app, model, voice, gateway, other_ingresses)
    return app


def _add_pages(
    app: FastAPI,
    model: str,
    voice: Voice,
    gateway: Gateway,
    other_ingresses: Callable[[], Awaitable[Iterable[Metric]]] | None,
) -> None:
    started = datetime.now(UTC).replace(microsecond=0)

    @app.get("/v1/models")
    async def list_models() -> Json:
        page = {"has_more": False, "first_id": model, "last_id": model}
        return {"object": "list", "data": [await show_model(model)], **page}

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Json:
        """With the fields of both OpenAI and Anthropic."""
        if name != model:
            raise _not_served(name, model)
        context = gateway.limits.max_model_len
        openai = {"object": "model", "created": int(started.timestamp()), "owned_by": "headrace"}
        anthropic = {"type": "model", "created_at": started, "display_name": model, "lifecycle": "active"}
        return {"id": model, **openai, **anthropic, "max_model_len": context, "max_input_tokens": context}

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Json:
        return {
            name: getattr(voice.codec.tokenizer, name) for name in ("bos_token", "eos_token", "pad_token")
        }

    @app.get("/openapi.json")
    def openapi() -> Json:
        bodies = {**_GENERATING, **{path: schema for path, (schema, _) in _COUNTING.items()}}
        return openapi_document(bodies, ["/v1/models", "/tokenizer_info", "/health", "/metrics"])

    @app.get("/health")
    async def health() -> Json:
        if not gateway.dispatcher.is_staffed:
            raise HTTPException(503, f"no replica is running: {gateway.last_loss}")
        return {"status": "ok", "replicas": len(gateway.views)}

    @app.get("/metrics")
    async def metrics() -> Response:
        page = [
            *(await other_ingresses() if other_ingresses else ()),
            *replica_metrics(gateway.views.values(), model),
            *ingress_metrics(gateway.dispatcher, gateway.metrics),
        ]
        return Response(await asyncio.to_thread(render, page), media_type=CONTENT_TYPE_LATEST)


async def _read(request: Request) -> bytes:
    too_large = HTTPException(413, f"body: is larger than {format_size(limits.BODY_BYTES)}")
    raw = bytearray()
    try:
        async for piece in request.stream():
            raw += piece
            if len(raw) > limits.BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise InvalidRequest("body", "was cut short") from None
    return bytes(raw)


def _not_served(name: str | None, model: str) -> InvalidRequest:
    return InvalidRequest(
        "model", f"{name!r:.200} is not served here; the model is {model!r}", "model_not_found"
    )
