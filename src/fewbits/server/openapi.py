"""Describes the routes' requests, for tools that generate clients or tests."""

from collections.abc import Collection
from importlib.metadata import version

from pydantic.json_schema import models_json_schema

from fewbits.server.routes import Document, Route

_RESPONSES = {"default": {"description": "The protocol's own response, or an error."}}


def openapi(routes: Collection[Route]) -> Document:
    references, found = models_json_schema(
        [(route.fields, "validation") for route in routes],
        ref_template="#/components/schemas/{model}",
    )
    paths: Document = {
        path: {"get": {"responses": _RESPONSES}} for path in ("/health", "/metrics", "/v1/models")
    }
    for route in routes:
        content = {"application/json": {"schema": references[route.fields, "validation"]}}
        body = {"required": True, "content": content}
        paths[route.path] = {"post": {"requestBody": body, "responses": _RESPONSES}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "fewbits", "version": version("fewbits")},
        "paths": paths,
        "components": {"schemas": found["$defs"]},
    }
