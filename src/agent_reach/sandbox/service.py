"""The executor service: the same pools behind HTTP, so that tool code can run on another host than the gateway.

A gateway names a task by its key, and sends the task itself only when told that the key is unknown.
"""

import asyncio
import hmac
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from socket import socket
from typing import Any

import msgspec
from aiohttp import web
from cachetools import TTLCache
from msgspec import Raw, Struct

from agent_reach.model.errors import Effect, ReachError
from agent_reach.model.wire import NULL, decode, encode
from agent_reach.sandbox.host import Host
from agent_reach.sandbox.pools import Pools
from agent_reach.sandbox.tasks import TASK, Task

RUN = "/v1/run"
UNKNOWN_TASK = 409
_MAX_BODY = 64 * 1024 * 1024
_GRACE = 2  # The gateway's own timeout comes first. This one is for a gateway that has vanished.


class Order(Struct):
    key: str
    arguments: dict[str, Any]
    seconds: float
    task: Raw = NULL


class Failure(Struct):
    code: str
    message: str
    retryable: bool
    effect: Effect
    detail: Any


class Result(Struct):
    notes: dict[str, Any]
    output: Any = None
    failure: Failure | None = None


_ORDER = msgspec.json.Decoder(Order)


def authorization(secret: str) -> str:
    """Derived, so that any string can be the secret and still fit in a header."""
    return "Bearer " + hmac.new(secret.encode(), b"agent-reach executor", "sha256").hexdigest()


class Service:
    def __init__(self, secret: str) -> None:
        self.host = Host()
        self._authorization = authorization(secret).encode()
        self._pools = Pools(self.host)
        self._tasks: TTLCache[str, Task] = TTLCache(4096, 600)

    @asynccontextmanager
    async def serving(self, listener: socket) -> AsyncIterator[None]:
        app = web.Application(client_max_size=_MAX_BODY)
        app.add_routes([web.get("/healthz", self._health), web.get("/readyz", self._health), web.post(RUN, self._run)])
        # A gateway cancels a call by hanging up.
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=30)
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            yield
        finally:
            await runner.cleanup()
            await self._pools.close()
            await self.host.close()

    async def _health(self, request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _run(self, request: web.Request) -> web.Response:
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(given, self._authorization):
            return web.Response(status=401)
        try:
            order = decode(_ORDER, await request.read())
            if order.task != NULL:
                self._tasks[order.key] = decode(TASK, order.task)
        except ReachError:
            return web.Response(status=400)
        if (task := self._tasks.get(order.key)) is None:
            return web.Response(status=UNKNOWN_TASK)
        result = Result({})
        try:
            async with asyncio.timeout(order.seconds + _GRACE):
                result.output = await self._pools.run(task, order.arguments, order.seconds, result.notes)
        except TimeoutError:
            result.failure = Failure("timeout", f"{task.tool} gave no answer in time.", True, Effect.UNKNOWN, None)
        except ReachError as error:
            result.failure = Failure(error.code, error.message, error.retryable, error.effect, error.detail)
        return web.Response(body=encode(result), content_type="application/json")
