"""One OpenAPI document for the admin API and the per-call doors."""

import re
from collections.abc import Sequence
from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from agent_reach.doors.admin.requests import SHAPES
from agent_reach.doors.asgi import Endpoint
from agent_reach.model.calls import Reply

_REFERENCE = "#/components/schemas/"


def document(api: FastAPI, endpoints: Sequence[Endpoint]) -> dict[str, Any]:
    found = get_openapi(title=api.title, version=api.version, routes=api.routes)
    _, shapes = models_json_schema([(shape, "validation") for shape in SHAPES], ref_template=_REFERENCE + "{model}")
    types = list({one for endpoint in endpoints for one in (endpoint.body, endpoint.response) if one} | {Reply})
    schemas, structs = msgspec.json.schema_components(types, ref_template=_REFERENCE + "{name}")
    schema_of = dict(zip(types, schemas, strict=True))

    for endpoint in endpoints:
        found["paths"].setdefault(endpoint.path, {})[endpoint.method.lower()] = _operation(endpoint, schema_of)
    for path, operations in found["paths"].items():
        for method, operation in operations.items():
            operation["operationId"] = re.sub(r"\W+", "_", f"{method} {path}").strip("_")
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {"description": "Not done; `error` says why", **_json(schema_of[Reply])}
    found["security"] = [{"bearer": []}]
    found["components"] = {
        "schemas": {**shapes["$defs"], **structs},
        "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
    }
    api.openapi_schema = found
    return found


def _operation(endpoint: Endpoint, schema_of: dict[Any, dict[str, Any]]) -> dict[str, Any]:
    in_path = [{"name": name, "in": "path", "required": True} for name in re.findall(r"\{(\w+)\}", endpoint.path)]
    in_query = [{"name": name, "in": "query"} for name in endpoint.query]
    operation: dict[str, Any] = {
        "summary": endpoint.summary,
        "parameters": [{**one, "schema": {"type": "string"}} for one in (*in_path, *in_query)],
        "responses": {"200": {"description": "Done", **_json(schema_of.get(endpoint.response, {}))}},
    }
    if endpoint.body is not None:
        operation["requestBody"] = {"required": True, **_json(schema_of[endpoint.body])}
    return operation | ({"security": []} if endpoint.public else {})


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}
