"""MCP's envelope: JSON-RPC messages, the two eras of revisions, and what each requires of a request."""

import base64
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from agent_reach import __version__
from agent_reach.doors.asgi import Http
from agent_reach.model.errors import ReachError
from agent_reach.model.wire import decode

HANDSHAKE_REVISIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
MODERN_REVISIONS = ("2026-07-28",)
SERVER_INFO = {"name": "agent-reach", "version": __version__}
META_PREFIX = "io.modelcontextprotocol/"

PARSE_ERROR, INVALID_REQUEST, METHOD_NOT_FOUND, INVALID_PARAMS, INTERNAL_ERROR = -32700, -32600, -32601, -32602, -32603
HEADER_MISMATCH, MISSING_CAPABILITY, UNSUPPORTED_REVISION = -32020, -32021, -32022

_VERSION_KEY = META_PREFIX + "protocolVersion"
_CAPABILITIES_KEY = META_PREFIX + "clientCapabilities"
_NAMED_BY = {
    "tools/call": "name",
    "prompts/get": "name",
    "resources/read": "uri",
    "tasks/get": "taskId",
    "tasks/update": "taskId",
    "tasks/cancel": "taskId",
}


class RpcError(Exception):
    def __init__(self, code: int, message: str, status: int = 200, data: Any = None) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"code": code, "message": message} | ({} if data is None else {"data": data})


class Message(Struct, gc=False):
    """A request if it has an id and a method; else a notification or a response, which need no answer."""

    jsonrpc: Literal["2.0"]
    id: int | str | None = None
    method: str | None = None
    params: dict[str, Any] = field(default_factory=dict)
    result: Any = None
    error: Any = None

    @property
    def meta(self) -> dict[str, Any]:
        meta = self.params.get("_meta")
        return meta if type(meta) is dict else {}

    @property
    def client_capabilities(self) -> dict[str, Any]:
        capabilities = self.meta.get(_CAPABILITIES_KEY)
        return capabilities if type(capabilities) is dict else {}


_MESSAGES: msgspec.json.Decoder[Any] = msgspec.json.Decoder(Message | list[Message])


def read_messages(body: bytes) -> Message | list[Message]:
    messages: Message | list[Message] = decode(_MESSAGES, body)
    return messages


def rpc_code(error: ReachError) -> int:
    return {"invalid_json": PARSE_ERROR, "unavailable": INTERNAL_ERROR}.get(error.code, INVALID_REQUEST)


def check_modern(http: Http, message: Message) -> None:
    """Each request states its revision, and repeats in headers what proxies route by. They must agree."""
    meta, revision = message.meta, http.header(b"mcp-protocol-version")
    for key in (_VERSION_KEY, _CAPABILITIES_KEY):
        if key not in meta:
            raise RpcError(INVALID_PARAMS, f"params._meta lacks {key}.", 400)
    if meta[_VERSION_KEY] != revision:
        raise _mismatch("MCP-Protocol-Version")
    if http.header(b"mcp-method") != message.method:
        raise _mismatch("Mcp-Method")
    name = message.params.get(_NAMED_BY.get(message.method or "", ""))
    if name is not None and _header_text(http.header(b"mcp-name")) != name:
        raise _mismatch("Mcp-Name")
    if revision not in MODERN_REVISIONS:
        data = {"supported": [*MODERN_REVISIONS, *HANDSHAKE_REVISIONS], "requested": revision}
        raise RpcError(UNSUPPORTED_REVISION, "Unsupported protocol version.", 400, data)


def _mismatch(header: str) -> RpcError:
    return RpcError(HEADER_MISMATCH, f"The header {header} is missing, or disagrees with the body.", 400)


def _header_text(value: str | None) -> str | None:
    if value is None or not (value.startswith("=?base64?") and value.endswith("?=")):
        return value
    try:
        return base64.b64decode(value[9:-2], validate=True).decode()
    except ValueError:
        return None
