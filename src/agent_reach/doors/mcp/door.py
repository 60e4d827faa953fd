"""The `/mcp` endpoint. It keeps no session, so any node serves any request."""

import asyncio
from typing import Any

from agent_reach.doors.asgi import Endpoint, Http
from agent_reach.doors.mcp import protocol
from agent_reach.doors.mcp.methods import Methods, Rpc
from agent_reach.doors.mcp.origins import OriginGuard
from agent_reach.doors.mcp.protocol import Message, RpcError
from agent_reach.doors.node import Node
from agent_reach.doors.rest import unreadable
from agent_reach.model.errors import ReachError, refusal_status
from agent_reach.model.identity import Identity

_METADATA = "/.well-known/oauth-protected-resource"
_SERVER_INFO_KEY = protocol.META_PREFIX + "serverInfo"
_MAX_BATCH = 100


class McpDoor:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._guard = OriginGuard(node.settings)
        self._methods = Methods(node)
        self.endpoints = [
            Endpoint("POST", "/mcp", self.post, "MCP over streamable HTTP", dict, dict),
            Endpoint("GET", _METADATA, self.metadata, "Where MCP clients get a token", None, dict, public=True),
            Endpoint(
                "GET", f"{_METADATA}/mcp", self.metadata, "Where MCP clients get a token", None, dict, public=True
            ),
        ]

    async def post(self, http: Http) -> None:
        self._guard.check(http)
        try:
            who = await self._node.identities.caller(http.bearer, http.query("tenant"))
        except ReachError as error:
            if error.code != "unauthenticated" or not self._issuers():
                raise
            challenge = f'Bearer resource_metadata="{self._guard.base_url(http)}{_METADATA}/mcp"'
            return await http.refuse(error, [(b"www-authenticate", challenge.encode())])

        revision = http.header(b"mcp-protocol-version")
        try:
            messages = protocol.read_messages(await http.body())
            if type(messages) is list and not (revision in (None, "2025-03-26") and 0 < len(messages) <= _MAX_BATCH):
                raise ReachError(
                    "invalid_request", f"Only revision 2025-03-26 takes batches, of 1 to {_MAX_BATCH} messages."
                )
        except ReachError as error:
            await unreadable(self._node, who, "mcp", error)
            body = {"jsonrpc": "2.0", "id": None, "error": {"code": protocol.rpc_code(error), "message": error.message}}
            return await http.json(body, refusal_status(error.code))

        modern = revision is not None and revision not in protocol.HANDSHAKE_REVISIONS
        answer: Any
        if isinstance(messages, Message):
            status, answer = await self._answer(who, http, messages, modern)
        else:
            answers = await asyncio.gather(*(self._answer(who, http, message, modern) for message in messages))
            status, answer = 200, [one for _, one in answers if one is not None]
        return await (http.json(answer, status) if answer else http.respond(202, headers=()))

    async def _answer(
        self, who: Identity, http: Http, message: Message, modern: bool
    ) -> tuple[int, dict[str, Any] | None]:
        if message.id is None or message.method is None:
            return 202, None
        try:
            if modern:
                protocol.check_modern(http, message)
            method = (self._methods.modern if modern else self._methods.handshake).get(message.method)
            if method is None:
                raise RpcError(
                    protocol.METHOD_NOT_FOUND, f"There is no method {message.method[:100]!r}.", 404 if modern else 200
                )
            try:
                result = await method(Rpc(who, http, message, modern))
            except ReachError as error:
                raise RpcError(
                    protocol.rpc_code(error), error.message, refusal_status(error.code), error.problem
                ) from None
        except RpcError as error:
            return error.status, {"jsonrpc": "2.0", "id": message.id, "error": error.body}
        if modern:
            result.setdefault("resultType", "complete")
            result.setdefault("_meta", {})[_SERVER_INFO_KEY] = protocol.SERVER_INFO
        return 200, {"jsonrpc": "2.0", "id": message.id, "result": result}

    async def metadata(self, http: Http) -> None:
        """Protected-resource metadata, as in RFC 9728."""
        self._guard.check(http)
        if not (issuers := self._issuers()):
            raise ReachError("not_found", "No OIDC provider is configured. Send a key as the bearer token.")
        resource = self._guard.base_url(http) + "/mcp"
        await http.json(
            {"resource": resource, "authorization_servers": issuers, "bearer_methods_supported": ["header"]}
        )

    def _issuers(self) -> list[str]:
        return sorted(
            {space.tenant.oidc.issuer for space in self._node.catalog.snapshot.spaces.values() if space.tenant.oidc}
        )
