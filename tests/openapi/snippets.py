"""Pieces of OpenAPI documents."""

TEXT = {"type": "string"}
BINARY = {"type": "string", "format": "binary"}


def get(name, *parameters, **fields):
    return {"get": {"operationId": name, "parameters": parameters, **fields}}


def post(name, schema, media_type="application/json", encoding=None, required=True, **fields):
    body = {"required": required, "content": {media_type: {"schema": schema, "encoding": encoding}}}
    return {"post": {"operationId": name, "requestBody": body, **fields}}


def parameter(name, place, schema=None, **fields):
    return {"name": name, "in": place, "schema": schema or {}, **fields}


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": required}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def components(**schemas):
    return {"components": {"schemas": schemas}}
