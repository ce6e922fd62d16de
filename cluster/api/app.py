"""The routes. A request is checked and tokenized whole before any byte of a reply is sent."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import Response

from cluster.api.access import TENANT, add_access_control
from cluster.api.anthropic.body import MessagesBody
from cluster.api.body import Body, GenerationBody
from cluster.api.chat import ChatBody
from cluster.api.completions import CompletionBody
from cluster.api.delivery import Delivery
from cluster.api.errors import error_response, not_served
from cluster.api.exchange import Exchange
from cluster.api.pages import OtherIngresses, add_pages
from cluster.api.responses.body import ResponsesBody
from cluster.api.tokens import DetokenizeBody, TokenizeBody
from cluster.api.uploads import BodyBudget, whole_body
from cluster.api.writer import encoded
from cluster.gateway.gateway import Gateway
from cluster.generation.prompts import Prompter
from cluster.generation.text_processor import TextProcessor
from cluster.settings import ApiSettings
from cluster.telemetry.tracing import Tracing
from cluster.tenant import preparing_for, tenant_key
from cluster.validation import Json, unsupported
from engine.core.errors import HeadraceError
from engine.core.sizes import KiB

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
    text_processor: TextProcessor,
    gateway: Gateway,
    tracing: Tracing,
    settings: ApiSettings,
    other_ingresses: OtherIngresses | None = None,
) -> FastAPI:
    """`model` is the name that clients ask for."""
    # FastAPI's documentation pages load scripts from other hosts, and its telemetry would export by itself.
    app = FastAPI(openapi_url=None, telemetry={"tracing": False, "auto_configure": False})
    for kind in (HeadraceError, HTTPException, Exception):
        app.add_exception_handler(kind, lambda request, error: error_response(request.scope, error))
    add_access_control(app, settings)
    threads = ThreadPoolExecutor(_PREPARING_THREADS, "prepare")
    body_budget = BodyBudget()

    async def prepare(request: Request, schema: type[B], work: Callable[[B, Prompter], T]) -> tuple[B, T]:
        def run(raw: bytes, prompter: Prompter) -> tuple[B, T]:
            with preparing_for(request.scope.get(TENANT, "")):
                body = schema.parse(raw)
                if not body.asks_for(model):
                    raise not_served(body.model, model)
                if isinstance(body, GenerationBody):
                    body.cache_salt = tenant_key(body.cache_salt or "") or None
                return body, work(body, prompter)

        async with whole_body(request, body_budget) as raw:
            prompter = Prompter(text_processor, gateway.fleet.limits)
            if len(raw) <= _QUICK_BODY_BYTES and not any(word in raw for word in _MAY_BE_COSTLY):
                return run(raw, prompter)
            return await asyncio.get_running_loop().run_in_executor(threads, run, raw, prompter)

    def add_generating(path: str, schema: type[GenerationBody]) -> None:
        @app.post(path)
        async def generate(request: Request) -> Response:
            arrived_s = monotonic()
            body, writer = await prepare(request, schema, lambda body, prompter: body.begin(prompter, model))
            client = body.caller or (request.client.host if request.client else "")
            if len(settings.api_key) > 1:  # then each is a tenant, who must not gain by naming more users
                client = request.scope[TENANT]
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
    bodies = {**_GENERATING, **{path: schema for path, (schema, _) in _COUNTING.items()}}
    add_pages(app, model, text_processor, gateway, settings, other_ingresses, bodies)
    return app
