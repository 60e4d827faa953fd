"""Calls each imported operation of a document against a mock, and has openapi-core judge the request that arrives."""

import json
import re
from dataclasses import dataclass, field
from random import Random
from urllib.parse import parse_qsl, unquote

import yaml
from jsonschema_path import SchemaPath
from openapi_core import V30RequestValidator, V31RequestValidator
from openapi_core.datatypes import RequestParameters
from werkzeug.datastructures import Headers, ImmutableMultiDict

from tests.openapi.examples import example

DOCUMENTS = ("petstore3.yaml", "xero-files.yaml", "netlify.yaml", "twilio-messaging-v1.json", "box.json", "openai.yaml")
EXPLAINED = {
    "post_oauth2_revoke": "it requires a field that it does not declare, and openapi-core drops undeclared fields",
    "get_search": "no style defines a list of objects in a query; it is sent as a JSON array, as its description asks",
    "createFineTuningJob": "a 3.1 document has `exclusiveMinimum: true`, which openapi-core reads as the number 1",
    "createTranscription": "openapi-core reads an absent multipart array as an empty one, which `minItems` forbids",
}
"""The operations whose requests openapi-core can refuse, and why."""
_METHODS = ("get", "put", "post", "delete", "patch", "options", "head")


@dataclass
class Report:
    operations: int
    imported: int
    requests: int = 0
    refused: dict = field(default_factory=dict)  # By operation, the first complaint.
    overlapping: set = field(default_factory=set)  # A value fitted several alternatives of a `oneOf`; all else held.
    schema_bytes: list = field(default_factory=list)


@dataclass
class _Request:
    host_url: str
    path: str
    method: str
    parameters: RequestParameters
    body: bytes | None
    content_type: str


def judge(tenant, upstream, file, rounds):
    """Each operation is called once for each of `rounds`, which is the chance that an optional field is given."""
    document = json.loads(file.read_bytes()) if file.suffix == ".json" else yaml.load(file.read_bytes(), _AsWritten)
    document = _rewritten(document, _without_discriminator)
    lenient = _rewritten(document, _overlap_allowed)
    operations = {
        re.sub(r"[^\w.-]+", "_", operation["operationId"]): (path, method)
        for path, item in document["paths"].items()
        for method, operation in item.items()
        if method in _METHODS
    }
    tenant.define("sources", "api", type="openapi", spec=str(file), base_url=upstream.url)
    tools = {tool["name"][4:]: tool["parameters"] for tool in tenant.request("GET", "/v1/tools").json()["tools"]}
    report = Report(len(operations), len(tools), schema_bytes=[len(json.dumps(one)) for one in tools.values()])
    for name in tools:
        validators = _validators(document, *operations[name], upstream.url)
        for seed, fullness in enumerate(rounds):
            arguments = example(tools[name], Random(f"{name} {seed}"), fullness)
            upstream.seen.clear()
            answer = tenant.execute(f"api.{name}", arguments)
            report.requests += 1
            assert answer.status == "succeeded", (name, arguments, answer)
            (seen,) = upstream.seen
            request = _request(seen, upstream.url)
            if _refusal(validators, request):
                if error := _refusal(_validators(lenient, *operations[name], upstream.url), request):
                    report.refused.setdefault(name, _complaint(error))
                else:
                    report.overlapping.add(name)
    return report


def _refusal(validators, request):
    for validator in validators:
        if (error := next(validator.iter_errors(request), None)) is None:
            break
    return error


def _complaint(error):
    cause = error.__cause__ or error
    found = [one.message[-150:] for one in getattr(cause, "schema_errors", ())]
    return f"{type(cause).__name__}: {'; '.join(found) or str(cause)[:300]}"


def _request(seen, host):
    path, _, query = seen.target.partition("?")
    parameters = RequestParameters(ImmutableMultiDict(parse_qsl(query, True)), Headers(seen.headers))
    content_type = seen.headers.get("content-type", "")
    return _Request(host, unquote(path), seen.method.lower(), parameters, seen.body or None, content_type)


def _validators(document, path, method, host):
    """For one operation, since some paths differ only in a fragment or a query, which no router can tell apart."""
    item = document["paths"][path]
    operation = {key: value for key, value in item[method].items() if key not in ("servers", "security")}
    shared = item.get("parameters", [])
    if "swagger" in document:
        operation, shared = _from_swagger(document, operation, shared), []
    paths = {re.split(r"[?#]", path)[0]: {method: operation, "parameters": shared}}
    spec = SchemaPath.from_dict(document | {"paths": paths, "servers": [{"url": host}], "security": []})
    readers = {"application/json-patch+json": lambda data, **_: json.loads(data)}
    if not document.get("openapi", "").startswith("3.1"):
        return [V30RequestValidator(spec, extra_media_type_deserializers=readers)]
    # For 3.1 it leaves files and untyped parts as bytes, which are then no JSON Schema type at all.
    readers["application/octet-stream"] = readers["application/sdp"] = _untyped_part
    # Nor does it read numbers and booleans in text parts, so either reading of those parts may do.
    readings = (readers, readers | {"text/plain": _untyped_part})
    return [V31RequestValidator(spec, extra_media_type_deserializers=reading) for reading in readings]


def _untyped_part(data, **_):
    try:
        return json.loads(data)
    except ValueError:
        return data.decode()


def _rewritten(value, change):
    if isinstance(value, dict):
        return change({key: _rewritten(item, change) for key, item in value.items()})
    return [_rewritten(item, change) for item in value] if isinstance(value, list) else value


def _without_discriminator(schema):
    """It is only a hint, and openapi-core fails where a tag is not the name of a schema."""
    return {key: value for key, value in schema.items() if key != "discriminator"}


def _overlap_allowed(schema):
    if not isinstance(schema.get("oneOf"), list) or "anyOf" in schema:
        return schema
    return {"anyOf" if key == "oneOf" else key: value for key, value in schema.items()}


def _from_swagger(document, operation, shared):
    """openapi-core reads only OpenAPI 3. This shares no code with the product's own translation."""
    parameters, fields, result = [], {}, {}
    media_type = operation.get("consumes", document.get("consumes"))[0]
    for one in (*shared, *operation.get("parameters", ())):
        one = document["parameters"][one["$ref"].rpartition("/")[2]] if "$ref" in one else one
        schema = {key: one[key] for key in ("type", "format", "items", "enum", "minimum", "maximum") if key in one}
        if one["in"] == "body":
            result["requestBody"] = {"required": one.get("required", False), "content": {media_type: one}}
        elif one["in"] == "formData":
            fields[one["name"]] = {"type": "string", "format": "binary"} if one["type"] == "file" else schema
            result["requestBody"] = {"content": {media_type: {"schema": {"type": "object", "properties": fields}}}}
        else:
            parameters.append(one | {"schema": schema, "explode": one.get("collectionFormat") == "multi"})
    return result | {"parameters": parameters}


class _AsWritten(yaml.CSafeLoader):
    """Dates stay text."""


_AsWritten.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)
