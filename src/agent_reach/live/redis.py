"""Live state in Redis or Valkey, shared by the nodes of a cluster. Ledger entries pass through an outbox stream."""

import asyncio
import logging
from collections.abc import Awaitable, Sequence
from importlib.resources import files
from typing import Any, TypeVar

import msgspec
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError, ResponseError

from agent_reach.background import Background
from agent_reach.live.store import RESYNC, Change, Conflict, LiveStore, Record
from agent_reach.model.errors import Effect, ReachError
from agent_reach.model.wire import ANY, encode
from agent_reach.model.writes import Hold
from agent_reach.records import ledger
from agent_reach.records.database import Database, unavailable

log = logging.getLogger(__name__)

T = TypeVar("T")
_TENANTS = "reach:tenants"
_ENTRIES = msgspec.json.Decoder(list[ledger.Entry])
_DRAIN_EVERY = 0.25
_DRAIN_BATCHES = 128
_pack = msgspec.msgpack.Encoder().encode


class RedisStore(LiveStore):
    shared = True

    def __init__(self, url: str, database: Database, node: str) -> None:
        super().__init__()
        # A script that was sent is never sent again: whether it ran is unknown.
        pool = BlockingConnectionPool.from_url(
            url, max_connections=32, timeout=3, socket_timeout=3, socket_connect_timeout=1, retry=Retry(NoBackoff(), 0)
        )
        self._redis: Any = Redis.from_pool(pool)
        self._channel = f"reach:notices:{pool.connection_kwargs.get('db', 0)}"  # Channels span databases.
        self._database = database
        self._node = node
        self._apply = self._redis.register_script(files(__package__).joinpath("apply.lua").read_text())
        self._hold = self._redis.register_script(files(__package__).joinpath("hold.lua").read_text())
        self._tenants: set[str] = set()
        self._holds: dict[str, list[tuple[Any, asyncio.Future[Any] | None]]] = {}
        self._notices: list[tuple[str, Any]] = []
        self._draining = asyncio.Lock()
        self._background = Background()

    async def open(self) -> None:
        await self._ask(self._redis.ping())
        subscribed = asyncio.Event()
        self._background.every(0.2, lambda: self._listen(subscribed), "listening to Redis")
        self._background.every(_DRAIN_EVERY, self._drain_in_turn, "draining the outbox")
        await subscribed.wait()

    async def close(self) -> None:
        await super().close()
        await self._background.stop()
        try:
            await self.flush()
        except ReachError as error:
            log.warning("The outbox is left for another node: %s", error.message)
        await self._redis.aclose()

    async def _ask(self, command: Awaitable[T], effect: Effect = Effect.NONE) -> T:
        try:
            return await command
        except (RedisError, OSError) as error:
            refused = isinstance(error, ResponseError) or "connecting to" in str(error)
            raise unavailable("Redis", error, Effect.NONE if refused else effect) from None

    async def _commit(self, batch: Sequence[Change]) -> Sequence[Exception | None]:
        positions: dict[str, list[int]] = {}
        for position, change in enumerate(batch):
            positions.setdefault(change.tenant, []).append(position)
        if new := positions.keys() - self._tenants:
            await self._ask(self._redis.sadd(_TENANTS, *new))
            self._tenants |= new
        outcomes: list[Exception | None] = [None] * len(batch)

        async def commit_for(tenant: str) -> None:
            changes = [batch[position] for position in positions[tenant]]
            packed = _pack([(one.writes, encode(one.entry).decode() if one.entry else "") for one in changes])
            try:
                guards = await self._ask(self._apply([_prefix(tenant)], [packed]), Effect.UNKNOWN)
            except ReachError as error:
                for position in positions[tenant]:
                    outcomes[position] = error
                return
            for position, guard in zip(positions[tenant], guards, strict=True):
                if guard:
                    outcomes[position] = Conflict(batch[position].writes[abs(guard) - 1].key, full=guard < 0)

        await (commit_for(batch[0].tenant) if len(positions) == 1 else asyncio.gather(*map(commit_for, positions)))
        if isinstance(outcomes[0], ReachError) and len(positions) == 1:
            raise outcomes[0]
        return outcomes

    async def get(self, tenant: str, key: str) -> Record | None:
        version, value = await self._ask(self._redis.hmget(f"{_prefix(tenant)}record:{key}", "version", "value"))
        return None if version is None else Record(tenant, key, int(version), value.decode())

    async def due(self, now: float, limit: int) -> list[Record]:
        tenants = await self._all_tenants()
        pipeline = self._redis.pipeline(transaction=False)
        for tenant in tenants:
            pipeline.zrangebyscore(_prefix(tenant) + "due", "-inf", now, start=0, num=limit, withscores=True)
        found = await self._ask(pipeline.execute())
        timers = sorted((due, tenant, key) for tenant, keys in zip(tenants, found, strict=True) for key, due in keys)
        return await self._records([(tenant, key.decode()) for _, tenant, key in timers[:limit]], due_by=now)

    async def peek(self, tenant: str, queue: str, limit: int) -> list[Record]:
        return await self._records([(tenant, key) for key in await self._front(tenant, queue, limit)])

    async def keys_in(self, tenant: str, queue: str) -> list[str]:
        return await self._front(tenant, queue, 2**31)

    async def size(self, tenant: str, queue: str) -> int:
        pipeline = self._redis.pipeline(transaction=False)
        pipeline.zcard(f"{_prefix(tenant)}queue:{queue}").xlen(f"{_prefix(tenant)}stream:{queue}")
        return int(sum(await self._ask(pipeline.execute())))

    async def ranked_queues(self, tenant: str) -> list[str]:
        return [name.decode() for name in await self._ask(self._redis.smembers(_prefix(tenant) + "ranked"))]

    async def _all_tenants(self) -> list[str]:
        self._tenants = {name.decode() for name in await self._ask(self._redis.smembers(_TENANTS))}
        return list(self._tenants)

    async def _front(self, tenant: str, queue: str, limit: int) -> list[str]:
        pipeline = self._redis.pipeline(transaction=False)
        pipeline.zrange(f"{_prefix(tenant)}queue:{queue}", 0, limit - 1)
        pipeline.xrange(f"{_prefix(tenant)}stream:{queue}", count=limit)
        ranked, arrived = await self._ask(pipeline.execute())
        return [key.decode() for key in (*ranked, *(fields[b"key"] for _, fields in arrived))]

    async def _records(self, keys: list[tuple[str, str]], due_by: float | None = None) -> list[Record]:
        pipeline = self._redis.pipeline(transaction=False)
        for tenant, key in keys:
            pipeline.hmget(f"{_prefix(tenant)}record:{key}", "version", "value")
        if due_by is not None:
            # A record may have been renewed since it was listed, and its new version must not pass for overdue.
            for tenant, key in keys:
                pipeline.zscore(_prefix(tenant) + "due", key)
        found = await self._ask(pipeline.execute()) if keys else []
        return [
            Record(tenant, key, int(found[index][0]), found[index][1].decode())
            for index, (tenant, key) in enumerate(keys)
            if found[index][0] is not None and (due_by is None or (found[len(keys) + index] or due_by + 1) <= due_by)
        ]

    async def hold(self, tenant: str, holder: str, holds: Sequence[Hold], now: float) -> tuple[Hold, float] | None:
        future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._queue_hold(tenant, (holder, now, holds, ()), future)
        full = await future
        return (holds[full[0] - 1], float(full[1])) if full else None

    def release(self, tenant: str, holder: str, keys: Sequence[str]) -> None:
        self._queue_hold(tenant, (holder, 0, (), keys), None)

    def _queue_hold(self, tenant: str, request: Any, future: asyncio.Future[Any] | None) -> None:
        if tenant not in self._holds:
            self._holds[tenant] = []
            self._background.spawn(self._send_holds(tenant), "holding places")
        self._holds[tenant].append((request, future))

    async def _send_holds(self, tenant: str) -> None:
        while requests := self._holds[tenant]:
            self._holds[tenant] = []
            try:
                outcomes = await self._ask(self._hold([_prefix(tenant)], [_pack([one for one, _ in requests])]))
            except ReachError as error:
                outcomes = [error] * len(requests)
            for (_, future), outcome in zip(requests, outcomes, strict=True):
                if future is not None and not future.done():
                    (future.set_exception if isinstance(outcome, ReachError) else future.set_result)(outcome)
        del self._holds[tenant]

    def notify(self, topic: str, body: Any) -> None:
        if not self._notices:
            self._background.spawn(self._publish(), "notifying other nodes")
        self._notices.append((topic, body))

    async def _publish(self) -> None:
        notices, self._notices = self._notices, []
        await self._ask(self._redis.publish(self._channel, self._node.encode() + encode(notices)))

    async def _listen(self, subscribed: asyncio.Event) -> None:
        own = self._node.encode()
        async with self._redis.pubsub() as channel:
            await self._ask(channel.subscribe(self._channel))
            while True:
                message = await self._ask(channel.get_message(timeout=2))
                if message is None:
                    await self._ask(channel.ping())
                elif message["type"] == "subscribe":
                    if subscribed.is_set():
                        self._heard(RESYNC, None)
                    subscribed.set()
                elif message["type"] == "message" and not message["data"].startswith(own):
                    for topic, body in ANY.decode(message["data"][len(own) :]):
                        self._heard(topic, body)

    async def flush(self, tenant: str | None = None) -> None:
        async with self._draining:
            for name in await self._all_tenants() if tenant is None else [tenant]:
                await self._drain(_prefix(name) + "outbox")

    async def _drain_in_turn(self) -> None:
        if await self._ask(self._redis.set("reach:drainer", self._node, nx=True, px=int(_DRAIN_EVERY * 900))):
            await self.flush()

    async def _drain(self, outbox: str) -> None:
        """Entries leave the outbox only once the ledger has them, and the ledger ignores those that it already has."""
        while batches := await self._ask(self._redis.xrange(outbox, count=_DRAIN_BATCHES)):
            entries = [entry for _, fields in batches for entry in _ENTRIES.decode(fields[b"entries"])]
            await self._database.write(lambda connection: ledger.record(connection, entries))  # noqa: B023
            await self._ask(self._redis.xdel(outbox, *(position for position, _ in batches)))
            if len(batches) < _DRAIN_BATCHES:
                return


def _prefix(tenant: str) -> str:
    return f"reach:{{{tenant}}}:"
