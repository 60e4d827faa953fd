"""A TCP relay to servers on loopback: a load balancer with no memory, and a wire that can be cut."""

import asyncio
import threading
from itertools import count

from tests.harness.programs import free_port


class Relay:
    """Each connection goes to the next of these ports that accepts it."""

    def __init__(self, *ports):
        self.ports = list(ports)
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._turns = count()
        self._ends = set()
        self._loop = asyncio.new_event_loop()

    def __enter__(self):
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        listening = self._loop.create_server(lambda: _End(self), "127.0.0.1", self.port, backlog=1024)
        self._server = asyncio.run_coroutine_threadsafe(listening, self._loop).result()
        return self

    def __exit__(self, *exception):
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def cut(self):
        self._loop.call_soon_threadsafe(lambda: [end.transport.abort() for end in list(self._ends)])

    async def _close(self):
        self._server.close()
        self.cut()
        await asyncio.sleep(0.05)

    async def _join(self, near):
        first = next(self._turns)
        for step in range(len(self.ports)):
            port = self.ports[(first + step) % len(self.ports)]
            try:
                _, near.other = await self._loop.create_connection(lambda: _End(self, near), "127.0.0.1", port)
            except OSError:
                continue
            return near.other.transport.abort() if near.transport.is_closing() else near.transport.resume_reading()
        return near.transport.abort()


class _End(asyncio.Protocol):
    def __init__(self, relay, other=None):
        self.relay = relay
        self.other = other

    def connection_made(self, transport):
        self.transport = transport
        self.relay._ends.add(self)
        if self.other is None:
            transport.pause_reading()
            self.joining = asyncio.ensure_future(self.relay._join(self))

    def data_received(self, data):
        if not self.other.transport.is_closing():
            self.other.transport.write(data)

    def connection_lost(self, error):
        self.relay._ends.discard(self)
        if self.other is not None:
            self.other.transport.close()
