"""`GET /v1/tools`: what a caller may call, all of it or the best for a query, in any vendor's format."""

from collections.abc import Sequence
from typing import Any

from agent_reach.catalog.targets import Target
from agent_reach.doors import vendors
from agent_reach.doors.asgi import Endpoint, Http
from agent_reach.doors.node import Node
from agent_reach.model.calls import Request
from agent_reach.model.wire import encode

_MAX_LIMIT = 1_000_000
_FOUND_BY_DEFAULT = 10
_MAX_FOUND = 1000


class ListingDoor:
    def __init__(self, node: Node) -> None:
        self._node = node
        query = ("query", "limit", "format", "session_id", "tenant")
        self.endpoints = [
            Endpoint("GET", "/v1/tools", self.tools, "List or search the tools that you may call", None, dict, query)
        ]

    async def tools(self, http: Http) -> None:
        identities = self._node.identities
        who = await identities.caller(http.bearer, http.query("tenant"))
        who = await identities.for_user(who, Request("rest", None, session_id=http.query("session_id")))
        format = vendors.format_named(name) if (name := http.query("format")) else None
        if query := (http.query("query") or "").strip():
            found = await self._node.finder.search(who, query, int(http.number("limit", _FOUND_BY_DEFAULT, _MAX_FOUND)))
            return await http.json(
                _listing(format, found.targets) | {"scores": found.scores, "ranked_by": found.ranked_by}
            )
        space = self._node.catalog.snapshot.space(who.tenant)
        space.directory.check_identity(who)
        limit = int(http.number("limit", _MAX_LIMIT, _MAX_LIMIT))
        body = space.view(who, ("rest", limit, format), lambda targets: encode(_listing(format, targets[:limit])))
        return await http.respond(200, body)


def _listing(format: vendors.Format | None, targets: Sequence[Target]) -> dict[str, Any]:
    if format is not None:
        return vendors.definitions(format, targets)
    return {
        "tools": [{"name": one.name, "description": one.description, "parameters": one.parameters} for one in targets]
    }
