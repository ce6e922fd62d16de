"""Builds the OpenAPI document from the classes that validate the requests."""

from collections.abc import Iterable, Mapping

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from cluster.validation import Json

_RESPONSES = {
    "200": {"description": "The answer"},
    "default": {"description": "An error that names its cause"},
}


def openapi_document(body_classes: Mapping[str, type[BaseModel]], get_paths: Iterable[str]) -> Json:
    """`body_classes` maps each POST route's path to the class of its body."""
    references, schemas = models_json_schema(
        [(body_class, "validation") for body_class in body_classes.values()],
        ref_template="#/components/schemas/{model}",
    )
    paths: Json = {path: {"get": {"responses": _RESPONSES}} for path in get_paths}
    for path, body_class in body_classes.items():
        content = {"application/json": {"schema": references[body_class, "validation"]}}
        request_body = {"required": True, "content": content}
        paths[path] = {"post": {"requestBody": request_body, "responses": _RESPONSES}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Headrace", "version": "1"},
        "paths": paths,
        "components": {"schemas": schemas["$defs"]},
    }
