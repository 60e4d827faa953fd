"""Liveness and readiness. They need no key, and tell nothing about tenants."""

from agent_reach.doors.asgi import Endpoint, Http
from agent_reach.doors.node import Node
from agent_reach.model.errors import ReachError
from agent_reach.model.shapes import DEFAULT_TENANT
from agent_reach.model.writes import Put

_PROBE_EVERY = 1


class HealthDoor:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._probed_at = 0.0
        self.endpoints = [
            Endpoint("GET", "/healthz", self.alive, "Whether the process runs", response=dict, public=True),
            Endpoint(
                "GET", "/readyz", self.ready, "Whether calls can be served, or why not", response=dict, public=True
            ),
        ]

    async def alive(self, http: Http) -> None:
        await http.json({"status": "ok"})

    async def ready(self, http: Http) -> None:
        node, live = self._node, self._node.jobs.live
        try:
            if node.stopping:
                raise ReachError("unavailable", "The server is stopping.")
            node.jobs.ledger.database.check()
            await node.catalog.current()
            if node.clock() - self._probed_at > _PROBE_EVERY or live.fault is not None:
                self._probed_at = node.clock()
                await live.apply(DEFAULT_TENANT, Put("probe", ""))
            live.check()
        except ReachError as error:
            await http.json({"status": "unavailable", "reason": error.message}, 503, retry_after=1)
        else:
            await http.json({"status": "ready"})
