"""The methods that serve resources and prompts. Each is pinned as an unlisted tool, so the same rules govern it."""

from agent_reach.adapters.mcp.wire import Json

_TEXT: Json = {"type": "string"}
_OBJECT: Json = {"type": "object"}
PARAMETERS: dict[str, tuple[Json, list[str]]] = {
    "resources/list": ({"cursor": _TEXT}, []),
    "resources/templates/list": ({"cursor": _TEXT}, []),
    "resources/read": ({"uri": _TEXT}, ["uri"]),
    "resources/subscribe": ({"uri": _TEXT | {"maxLength": 4096}}, ["uri"]),
    "prompts/list": ({"cursor": _TEXT}, []),
    "prompts/get": ({"name": _TEXT, "arguments": _OBJECT}, ["name"]),
    "completion/complete": ({"ref": _OBJECT, "argument": _OBJECT, "context": _OBJECT}, ["ref", "argument"]),
}
"""For each relayed method, what it takes and what it requires."""


def tool_name(method: str) -> str:
    return method.replace("/", ".")
