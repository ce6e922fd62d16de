"""Errors in OpenAI's shape or Anthropic's. SDKs retry a 5xx, so whatever the client got wrong is a 4xx."""

from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import Scope

from cluster.errors import Overloaded, Rejected, SchemaViolation
from cluster.validation import Json
from engine.core.errors import HeadraceError, InvalidRequest

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}


@dataclass(frozen=True, slots=True)
class Fault:
    status: int
    message: str
    field: str | None = None
    code: str | None = None


def not_served(name: str | None, model: str) -> InvalidRequest:
    return InvalidRequest(
        "model", f"{name!r:.200} is not served here; the model is {model!r}", "model_not_found"
    )


def describe_error(error: Exception) -> Fault:
    if isinstance(error, InvalidRequest):
        return Fault(404 if error.code == "model_not_found" else 400, str(error), error.field, error.code)
    if isinstance(error, HTTPException):
        return Fault(
            error.status_code, error.detail, code="invalid_api_key" if error.status_code == 401 else None
        )
    if isinstance(error, Rejected):
        status, code = (429, "overloaded") if isinstance(error, Overloaded) else (503, "no_replica")
        return Fault(status, str(error), code=code)
    if isinstance(error, SchemaViolation):
        return Fault(500, str(error), code="schema_violation")
    return Fault(
        500, str(error) if isinstance(error, HeadraceError) else "the server failed; its log says why"
    )


def openai_error(error: Exception) -> Json:
    fault = describe_error(error)
    kind = _OPENAI_TYPES.get(fault.status, "invalid_request_error" if fault.status < 500 else "server_error")
    return {"error": {"message": fault.message, "type": kind, "param": fault.field, "code": fault.code}}


def anthropic_error(error: Exception) -> Json:
    fault = describe_error(error)
    kind = _ANTHROPIC_TYPES.get(fault.status, "invalid_request_error" if fault.status < 500 else "api_error")
    # Agents compact their history when they read these words.
    lead = "prompt is too long: " if fault.code == "context_length_exceeded" else ""
    return {"type": "error", "error": {"type": kind, "message": lead + fault.message}}


def error_response(scope: Scope, error: Exception) -> JSONResponse:
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if isinstance(error, Rejected):
        headers["Retry-After"] = str(error.retry_after_s)
    shape = anthropic_error if route_of(scope).startswith("/v1/messages") else openai_error
    return JSONResponse(shape(error), describe_error(error).status, headers)


def route_of(scope: Scope) -> str:
    """The path, without any prefix that Serve mounts the application under."""
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))
