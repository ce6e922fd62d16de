"""Errors in OpenAI's shape. SDKs retry a 5xx, so whatever the client got wrong is a 4xx."""

from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from cluster.errors import Overloaded, Rejected
from engine.core.errors import InvalidRequest


def describe_error(error: Exception) -> tuple[int, dict[str, Any]]:
    """The HTTP status and the body."""
    status, message, field, code = 500, str(error), None, None
    if isinstance(error, InvalidRequest):
        status, field, code = 404 if error.code == "model_not_found" else 400, error.field, error.code
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, Rejected):
        status, code = (429, "overloaded") if isinstance(error, Overloaded) else (503, "no_replica")
    kind = (
        "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    )
    return status, {"error": {"message": message, "type": kind, "param": field, "code": code}}


def error_response(error: Exception) -> JSONResponse:
    status, body = describe_error(error)
    headers = {"Retry-After": str(error.retry_after_s)} if isinstance(error, Rejected) else None
    return JSONResponse(body, status, headers)
