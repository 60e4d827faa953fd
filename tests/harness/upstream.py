"""An HTTP API for tools to call. It remembers each request, and misbehaves on demand."""

import asyncio
import json
import threading
import zlib
from dataclasses import dataclass

from aiohttp import web

from tests.harness.programs import free_port, until


@dataclass
class Seen:
    method: str
    target: str  # The path and query, exactly as sent.
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Upstream:
    """By default it echoes. `/slow/SECONDS`, `/status/CODE`, `/hold`, `/drop`, `/huge` and `/bomb` do as they say."""

    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.seen = []
        self.handlers = {}
        self.at_once = self.most_at_once = 0
        self._loop = asyncio.new_event_loop()
        self._released = asyncio.Event()

    def __enter__(self):
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *exception):
        self.release()
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def answer(self, path, *responses):
        """Answer this path with each of these in turn, and then with the last: JSON values, or a response's fields."""
        left = list(responses)

        async def handler(request):
            response = left.pop(0) if len(left) > 1 else left[0]
            return web.Response(**response.fields) if isinstance(response, Reply) else web.json_response(response)

        self.handlers[path] = handler
        return self.url + path

    def release(self):
        """Let the requests to `/hold` answer."""
        self._loop.call_soon_threadsafe(self._released.set)

    def wait_for(self, count=1):
        until(lambda: len(self.seen) >= count)

    async def _start(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_route("*", "/{path:(?s:.*)}", self._handle)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()

    async def _handle(self, request):
        seen = Seen(
            request.method, request.raw_path, {k.lower(): v for k, v in request.headers.items()}, await request.read()
        )
        self.seen.append(seen)
        self.at_once += 1
        self.most_at_once = max(self.most_at_once, self.at_once)
        try:
            return await self._behave(request, seen)
        finally:
            self.at_once -= 1

    async def _behave(self, request, seen):
        if request.path in self.handlers:
            return await self.handlers[request.path](request)
        verb, _, argument = request.path[1:].partition("/")
        if verb == "slow":
            await asyncio.sleep(float(argument))
        elif verb == "hold":
            await self._released.wait()
        elif verb == "drop":
            request.transport.close()
        elif verb in ("huge", "bomb"):
            return await _stream(request, compressed=verb == "bomb")
        echo = {
            "method": seen.method,
            "target": seen.target,
            "headers": seen.headers,
            "body": seen.body.decode(errors="replace"),
        }
        return web.json_response(echo, status=int(argument) if verb == "status" else 200)


class Reply:
    def __init__(self, status=200, **fields):
        self.fields = {"status": status, **fields}


async def _stream(request, compressed):
    """200 MB as it is, or 1 GB in about 1 MB of gzip."""
    response = web.StreamResponse(
        headers={"Content-Type": "application/json"} | ({"Content-Encoding": "gzip"} if compressed else {})
    )
    await response.prepare(request)
    megabyte = b" " * 2**20
    if compressed:
        packer = zlib.compressobj(9, wbits=31)
        head = packer.compress(megabyte) + packer.flush(zlib.Z_FULL_FLUSH)
        await response.write(head + (packer.compress(megabyte) + packer.flush(zlib.Z_FULL_FLUSH)) * 1023)
    for _ in range(0 if compressed else 200):
        await response.write(megabyte)
    return response
