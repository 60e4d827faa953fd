"""The public tool-selection sets, as definitions that the gateway accepts, and recall through its API."""

import json
import re

from tests.harness.programs import shared_data, until

SETS = ("metatool", "bfcl_live", "acebench_zh")
_TYPES = {"dict": "object", "float": "number", "tuple": "array", "list": "array", "int": "integer", "bool": "boolean"}
_LEGAL = ("object", "array", "string", "number", "integer", "boolean", "null")


def read_set(name):
    """Tools, and queries with the names of those that are relevant. A name that is not legal joins the description."""
    tools, queries = (
        [json.loads(line) for line in shared_data("tool-search", name, f"{part}.jsonl").read_text().splitlines()]
        for part in ("tools", "queries")
    )
    names, taken = {}, set()
    for number, tool in enumerate(tools):
        given = tool["name"]
        legal = re.sub(r"[^A-Za-z0-9_.-]+", "_", given)
        if not given.isascii():
            tool["description"] = f"{given} {tool['description']}"
        if not legal.strip("_") or legal.replace(".", "__") in taken:
            legal = f"{legal}_{number}"
        taken.add(legal.replace(".", "__"))
        tool["name"] = names[given] = legal
        tool["parameters"] = _standard(tool["parameters"]) | {"type": "object"}
    return tools, [(one["query"], {names[name] for name in one["relevant"]}) for one in queries]


def _standard(schema):
    if not isinstance(schema, dict):
        return {}
    kept = {"description": schema["description"]} if isinstance(schema.get("description"), str) else {}
    if (kind := _TYPES.get(str(schema.get("type")), schema.get("type"))) in _LEGAL:
        kept["type"] = kind
    if isinstance(schema.get("enum"), list):
        kept["enum"] = schema["enum"]
    if isinstance(schema.get("properties"), dict):
        kept["properties"] = {name: _standard(one) for name, one in schema["properties"].items()}
    return kept | ({"items": _standard(schema["items"])} if "items" in schema else {})


def stock(tenant, tools):
    """Define tools that are only ever searched."""
    fixed = {"tenant": tenant.name, "executor": {"type": "http", "endpoint": "http://127.0.0.1:9/unused"}}
    for start in range(0, len(tools), 2500):
        tenant.server.admin("POST", "/apply", {"tools": [tool | fixed for tool in tools[start : start + 2500]]})


def search(tenant, query, key=None, **params):
    response = tenant.request("GET", "/v1/tools", key=key, query=query, **params)
    assert response.status_code == 200, response.text
    return response.json()


def found(tenant, query, key=None, **params):
    return [tool["name"] for tool in search(tenant, query, key, **params)["tools"]]


def wait_for_vectors(tenant):
    until(lambda: search(tenant, "ready")["ranked_by"] == "words and meaning", 600)


def recall(results, queries):
    """The mean share of each query's relevant tools that are among its results, in percent."""
    shares = [
        len(wanted.intersection(names)) / len(wanted) for names, (_, wanted) in zip(results, queries, strict=True)
    ]
    return 100 * sum(shares) / len(shares)


def recall_at_5(tenant, queries):
    return recall([found(tenant, query, limit=5) for query, _ in queries], queries)
