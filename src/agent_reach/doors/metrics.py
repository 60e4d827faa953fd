"""`/metrics`, for Prometheus. A tenant's admin key gets that tenant's series only."""

import asyncio
import socket
from typing import Any

from cachetools import TTLCache

from agent_reach.doors.asgi import Endpoint, Http
from agent_reach.doors.node import Node
from agent_reach.rules.transitions import WAITING_COUNT
from agent_reach.telemetry.metrics import Sample, exposition

_TEXT = [(b"content-type", b"text/plain; version=0.0.4; charset=utf-8")]
_SHARE_EVERY = 2


class MetricsDoor:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.endpoints = [Endpoint("GET", "/metrics", self.scrape, "Metrics for Prometheus; it needs an admin key")]
        # Workers share a port, so whichever is scraped must speak for all.
        self._siblings: TTLCache[str, list[Sample]] = TTLCache(1024, 5 * _SHARE_EVERY)
        self._topic = f"metrics {socket.gethostname()}:{node.settings.port}"
        if node.settings.workers > 1:
            node.jobs.live.listen(self._topic, lambda notice: self._siblings.update([notice]))
            node.duties.every(_SHARE_EVERY, self._share, "sharing metrics")

    async def scrape(self, http: Http) -> None:
        admin = await self._node.identities.administrator(http.bearer)
        samples = [
            *self._own(),
            *(one for some in self._siblings.values() for one in some),
            *await self._cluster_wide(),
        ]
        if admin.tenant is not None:
            samples = [sample for sample in samples if sample[1].get("tenant") == admin.tenant]
        alone = admin.tenant is None and self._node.settings.workers == 1
        await http.respond(200, await asyncio.to_thread(exposition, samples, with_process=alone), _TEXT)

    async def _share(self) -> None:
        self._node.jobs.live.notify(self._topic, (self._node.jobs.node, self._own()))

    def _own(self) -> list[Sample]:
        node, now, load = self._node, self._node.clock(), self._node.slots.load()
        samples = list(node.telemetry.metrics.samples())
        samples += [
            ("unauthenticated_total", {}, node.identities.all_strangers),
            ("store_up", {}, node.jobs.live.fault is None),
        ]
        for tenant in node.catalog.snapshot.spaces:
            for state, count in zip(("running", "queued"), load.get(tenant, (0, 0)), strict=True):
                samples.append(("tool_executions", {"tenant": tenant, "state": state}, count))
            spared = sum(key[0] == tenant and one.open_until > now for key, one in node.upstreams.breakers.items())
            samples.append(("open_breakers", {"tenant": tenant}, spared))
        worker = {"worker": node.jobs.node} if node.settings.workers > 1 else {}
        return [(name, {**labels, **worker}, value) for name, labels, value in samples]

    async def _cluster_wide(self) -> list[Sample]:
        node, tenants = self._node, list(self._node.catalog.snapshot.spaces)
        counts: list[Any] = await asyncio.gather(
            *(node.jobs.live.get(one, WAITING_COUNT) for one in tenants), return_exceptions=True
        )
        samples: list[Sample] = []
        for tenant, count in zip(tenants, counts, strict=True):
            online = sum(not one.presence.away for one in node.registry.instances.get(tenant, {}).values())
            samples.append(("agent_instances", {"tenant": tenant}, online))
            if not isinstance(count, Exception):  # An outage is just when the other series are wanted.
                samples.append(("waiting_messages", {"tenant": tenant}, count.version if count else 0))
        return samples
