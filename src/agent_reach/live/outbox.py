"""The streams in which ledger entries wait in Redis until some node has written them to the database."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec

from agent_reach.live.servers import Servers, prefix
from agent_reach.model.errors import ReachError
from agent_reach.records import ledger
from agent_reach.records.database import Database

DRAIN_EVERY = 0.25
_BATCHES = 128
_ENTRIES = msgspec.json.Decoder(list[ledger.Entry])


class Outbox:
    def __init__(
        self, servers: Servers, database: Database, tenants: Callable[[], Awaitable[list[str]]], max_bytes: float
    ) -> None:
        self._servers = servers
        self._database = database
        self._tenants = tenants
        self._max_bytes = max_bytes
        self._draining = asyncio.Lock()
        self._requests = 0
        self._served: dict[str, int] = {}  # By tenant: the latest request made before a finished drain began.
        self.full: set[str] = set()
        """The tenants that may start no new call until the ledger has caught up."""

    async def flush(self, tenant: str | None = None) -> None:
        request = self._requests = self._requests + 1
        for name in await self._lengths() if tenant is None else [tenant]:
            async with self._draining:
                if self._served.get(name, 0) < request:
                    covered = self._requests
                    await self._drain(prefix(name) + "outbox")
                    self._served[name] = covered

    async def drain_in_turn(self) -> None:
        try:
            mine = await self._servers.ask(
                partial(self._servers.client.set, "reach:drainer", "", nx=True, px=int(DRAIN_EVERY * 900))
            )
        except ReachError:
            mine = True  # A Redis that is out of memory grants no turn, and draining is what frees it.
        if mine:
            await self.flush()

    async def measure(self) -> None:
        client, full = self._servers.client, set()
        for tenant in await self._lengths():
            size = await self._servers.ask(partial(client.memory_usage, prefix(tenant) + "outbox", samples=20))
            if (size or 0) > self._max_bytes:
                full.add(tenant)
        self.full = full

    async def _lengths(self) -> dict[str, int]:
        """Of those that are not empty."""
        tenants, pipeline = await self._tenants(), self._servers.client.pipeline(transaction=False)
        for tenant in tenants:
            pipeline.xlen(prefix(tenant) + "outbox")
        lengths = await self._servers.ask(pipeline.execute)
        return {tenant: length for tenant, length in zip(tenants, lengths, strict=True) if length}

    async def _drain(self, outbox: str) -> None:
        """Entries leave the outbox only once the ledger has them, and the ledger ignores those that it already has."""
        ask, client, last = self._servers.ask, self._servers.client, "+"
        while batches := await ask(partial(client.xrange, outbox, max=last, count=_BATCHES)):
            if len(batches) == _BATCHES and last == "+":  # Without an end, steady traffic would keep this going.
                newest = await ask(partial(client.xrevrange, outbox, count=1))
                last = (newest or batches)[-1][0]
            entries = [entry for _, fields in batches for entry in _ENTRIES.decode(fields[b"entries"])]
            await self._database.write(partial(ledger.record, entries=entries))
            await ask(partial(client.xdel, outbox, *(position for position, _ in batches)))
            if len(batches) < _BATCHES:
                return
