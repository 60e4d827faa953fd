"""`GET /v1/tools`: what a caller may call."""

from agent_reach.catalog.targets import Target
from agent_reach.doors.asgi import Endpoint, Http
from agent_reach.doors.node import Node
from agent_reach.model.calls import Request
from agent_reach.model.wire import encode

_MAX_LIMIT = 1_000_000


class ListingDoor:
    def __init__(self, node: Node) -> None:
        self._node = node
        query = ("limit", "session_id", "tenant")
        self.endpoints = [
            Endpoint("GET", "/v1/tools", self.tools, "List the tools that you may call", None, dict, query)
        ]

    async def tools(self, http: Http) -> None:
        identities = self._node.identities
        who = await identities.caller(http.bearer, http.query("tenant"))
        who = await identities.for_user(who, Request("rest", None, session_id=http.query("session_id")))
        space = self._node.catalog.snapshot.space(who.tenant)
        space.directory.check_identity(who)
        limit = int(http.number("limit", _MAX_LIMIT, _MAX_LIMIT))
        await http.respond(200, space.view(who, ("rest", limit), lambda targets: _render(targets[:limit])))


def _render(targets: list[Target]) -> bytes:
    tools = [{"name": one.name, "description": one.description, "parameters": one.parameters} for one in targets]
    return encode({"tools": tools})
