"""The OpenAPI document, made from the classes that check the requests."""

from collections.abc import Iterable, Mapping

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from cluster.validation import Json

_RESPONSES = {
    "200": {"description": "The answer"},
    "default": {"description": "An error that names its cause"},
}


def openapi_document(bodies: Mapping[str, type[BaseModel]], pages: Iterable[str]) -> Json:
    references, schemas = models_json_schema(
        [(body, "validation") for body in bodies.values()], ref_template="#/components/schemas/{model}"
    )
    paths: Json = {path: {"get": {"responses": _RESPONSES}} for path in pages}
    for path, body in bodies.items():
        content = {"application/json": {"schema": references[body, "validation"]}}
        paths[path] = {
            "post": {"requestBody": {"required": True, "content": content}, "responses": _RESPONSES}
        }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Headrace", "version": "1"},
        "paths": paths,
        "components": {"schemas": schemas["$defs"]},
    }
