"""The routes. A request is checked and tokenized whole before any byte of a reply is sent."""

import asyncio
from time import time
from typing import TypeVar

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.responses import Response

from cluster.api.errors import error_response
from cluster.api.formats import ChatFormat, CompletionFormat, Json
from cluster.api.response import GeneratedResponse
from cluster.api.schemas import Body, ChatBody, CompletionBody
from cluster.backend import Backend
from cluster.metrics import render_metrics
from cluster.text.codec import Codec
from cluster.text.prompts import Prompter
from engine.core.errors import GenerationError, HeadraceError, InvalidRequest
from engine.core.events import Stats
from engine.core.request import Limits
from engine.core.sizes import MiB, format_size

_MAX_BODY_BYTES = 16 * MiB
_STATS_TIMEOUT_S = 5

B = TypeVar("B", bound=Body)


def build_api(model: str, codec: Codec, limits: Limits, backend: Backend) -> FastAPI:
    """`model` is the name that clients ask for."""
    # FastAPI's documentation pages load scripts from other hosts, and its telemetry would export by itself.
    app = FastAPI(openapi_url=None, telemetry={"tracing": False, "auto_configure": False})
    started, prompter = int(time()), Prompter(codec, limits)
    for kind in (HeadraceError, HTTPException):
        app.add_exception_handler(kind, lambda request, error: error_response(error))

    def check_model(name: str | None) -> None:
        if name not in (None, model):
            problem = f"{name!r:.200} is not served here; the model is {model!r}"
            raise InvalidRequest("model", problem, code="model_not_found")

    async def read(request: Request, schema: type[B]) -> B:
        raw = bytearray()
        async for piece in request.stream():
            raw += piece
            if len(raw) > _MAX_BODY_BYTES:
                raise HTTPException(413, f"body: is larger than {format_size(_MAX_BODY_BYTES)}")
        body = await asyncio.to_thread(schema.parse, bytes(raw))
        check_model(body.model)
        return body

    async def engine_stats() -> Stats:
        try:
            return await asyncio.wait_for(backend.stats(), _STATS_TIMEOUT_S)
        except (GenerationError, TimeoutError) as error:
            raise HTTPException(503, str(error) or "the engine does not answer") from error

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = await read(request, ChatBody)
        reply = await asyncio.to_thread(prompter.chat, body, body.sampling(), body.cache_salt)
        return GeneratedResponse(backend, model, body, ChatFormat(codec), [reply])

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        body = await read(request, CompletionBody)
        sampling = body.sampling()
        replies = await asyncio.to_thread(
            lambda: [prompter.complete(prompt, sampling, body.cache_salt) for prompt in body.prompt]
        )
        return GeneratedResponse(backend, model, body, CompletionFormat(codec), replies)

    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [await show_model(model)]}

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Json:
        check_model(name)
        owner = {"object": "model", "created": started, "owned_by": "headrace"}
        return {"id": model, **owner, "max_model_len": limits.max_model_len}

    @app.get("/health")
    async def health() -> Json:
        await engine_stats()
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(render_metrics(await engine_stats()), media_type=CONTENT_TYPE_LATEST)

    return app
