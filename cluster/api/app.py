"""The routes. A request is checked and tokenized whole before any byte of a reply is sent."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from time import monotonic, time
from typing import TypeVar

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from prometheus_client.core import Metric
from starlette.exceptions import HTTPException
from starlette.responses import Response

from cluster.api.errors import error_response
from cluster.api.exchange import Exchange
from cluster.api.formats import ChatFormat, CompletionFormat, Format, Json
from cluster.api.response import GeneratedResponse
from cluster.api.schemas import Body, ChatBody, CompletionBody
from cluster.gateway.gateway import Gateway
from cluster.telemetry.exposition import ingress_metrics, render, replica_metrics
from cluster.telemetry.tracing import Tracing
from cluster.text.codec import Codec
from cluster.text.prompts import Prompter
from cluster.text.reply import Reply
from engine.core.errors import HeadraceError, InvalidRequest
from engine.core.sizes import KiB, MiB, format_size

_MAX_BODY_BYTES = 16 * MiB
# Up to this size, tokenizing takes less time than handing it to a thread.
_QUICK_BODY_BYTES = 2 * KiB

B = TypeVar("B", bound=Body)


def build_api(
    model: str,
    codec: Codec,
    gateway: Gateway,
    tracing: Tracing,
    other_ingresses: Callable[[], Awaitable[Iterable[Metric]]] | None = None,
) -> FastAPI:
    """`model` is the name that clients ask for."""
    # FastAPI's documentation pages load scripts from other hosts, and its telemetry would export by itself.
    app = FastAPI(openapi_url=None, telemetry={"tracing": False, "auto_configure": False})
    started = int(time())
    for kind in (HeadraceError, HTTPException):
        app.add_exception_handler(kind, lambda request, error: error_response(error))

    def check_model(name: str | None) -> None:
        if name not in (None, model):
            problem = f"{name!r:.200} is not served here; the model is {model!r}"
            raise InvalidRequest("model", problem, code="model_not_found")

    async def answer(
        request: Request, schema: type[B], form: Format, prompts: Callable[[Prompter, B], list[Reply]]
    ) -> Response:
        arrived_s, prompter, raw = monotonic(), Prompter(codec, gateway.limits), bytearray()
        async for piece in request.stream():
            raw += piece
            if len(raw) > _MAX_BODY_BYTES:
                raise HTTPException(413, f"body: is larger than {format_size(_MAX_BODY_BYTES)}")

        def prepare() -> tuple[B, list[Reply]]:
            body = schema.parse(bytes(raw))
            check_model(body.model)
            return body, prompts(prompter, body)

        body, replies = prepare() if len(raw) <= _QUICK_BODY_BYTES else await asyncio.to_thread(prepare)
        exchange = Exchange(
            gateway,
            tracing,
            operation=form.operation,
            model=model,
            response_id=f"{form.id_prefix}-{replies[0].request.id}",
            replies=replies,
            client=body.user or (request.client.host if request.client else ""),
            arrived_s=arrived_s,
            headers=request.headers,
        )
        return GeneratedResponse(exchange, body, form)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, ChatBody, ChatFormat(codec), _chat_prompts)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await answer(request, CompletionBody, CompletionFormat(codec), _completion_prompts)

    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [await show_model(model)]}

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Json:
        check_model(name)
        owner = {"object": "model", "created": started, "owned_by": "headrace"}
        return {"id": model, **owner, "max_model_len": gateway.limits.max_model_len}

    @app.get("/health")
    async def health() -> Json:
        if not gateway.views:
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

    return app


def _chat_prompts(prompter: Prompter, body: ChatBody) -> list[Reply]:
    return [prompter.chat(body, body.sampling(), body.cache_salt)]


def _completion_prompts(prompter: Prompter, body: CompletionBody) -> list[Reply]:
    sampling = body.sampling()
    return [prompter.complete(prompt, sampling, body.cache_salt) for prompt in body.prompt]
