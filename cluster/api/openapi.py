"""The OpenAPI document, made from the classes that check the requests."""

from collections.abc import Iterable, Mapping
from math import inf

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from cluster.validation import Json
from engine.core.request import RANGES

_RESPONSES = {
    "200": {"description": "The answer"},
    "default": {"description": "An error that names its cause"},
}


def openapi_document(bodies: Mapping[str, type[BaseModel]], pages: Iterable[str]) -> Json:
    references, schemas = models_json_schema(
        [(body, "validation") for body in bodies.values()], ref_template="#/components/schemas/{model}"
    )
    for body in bodies.values():  # whose ranges SamplingParams checks
        properties = schemas["$defs"][body.__name__]["properties"]
        for name, (_, low, high) in RANGES.items():
            if name in properties and "anyOf" in properties[name]:
                properties[name]["anyOf"][0] |= {"minimum": low} | ({"maximum": high} if high < inf else {})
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
