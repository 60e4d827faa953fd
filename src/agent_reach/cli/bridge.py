"""MCP between standard streams and the gateway's endpoint, in whichever revision the client speaks."""

import asyncio
import sys
import threading
from contextlib import suppress
from typing import Any

import aiohttp

from agent_reach.adapters.mcp import wire
from agent_reach.adapters.mcp.events import Events
from agent_reach.adapters.mcp.lines import Lines
from agent_reach.adapters.mcp.wire import Json, Message, part
from agent_reach.background import Background
from agent_reach.model.errors import ReachError
from agent_reach.model.wire import ANY, decode, encode

_MAX_EVENT_BYTES = 512 * 1024 * 1024


class Bridge:
    _http: aiohttp.ClientSession

    def __init__(self, endpoint: str, key: str) -> None:
        self._endpoint = endpoint
        self._headers = {
            "Authorization": f"Bearer {key}",
            "Accept": "application/json, text/event-stream",
            "Content-Type": "application/json",
        }
        self._session: dict[str, str] = {}
        self._schemas: dict[str, Json] = {}
        self._open: dict[Any, tuple[Message, asyncio.Task[None]]] = {}
        self._background = Background()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        lines: asyncio.Queue[bytes | None] = asyncio.Queue()

        def read() -> None:
            for line in sys.stdin.buffer:
                loop.call_soon_threadsafe(lines.put_nowait, line)
            loop.call_soon_threadsafe(lines.put_nowait, None)

        threading.Thread(target=read, daemon=True).start()
        timeout, connector = aiohttp.ClientTimeout(sock_connect=10), aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(headers=self._headers, timeout=timeout, connector=connector) as self._http:
            while (line := await lines.get()) is not None:
                if line.strip():
                    await self._take(line)
            if calls := [task for message, task in self._open.values() if message.method != "subscriptions/listen"]:
                await asyncio.wait(calls)
            await self._background.stop()

    async def _take(self, line: bytes) -> None:
        try:
            message = decode(wire.MESSAGE, line, "The line")
        except ReachError as error:
            return _write(encode({"jsonrpc": "2.0", "id": None, **wire.refusal(wire.PARSE_ERROR, error.message)}))
        if message.method == wire.CANCELLED and not self._session:
            # In the modern era, closing a request's connection is what cancels it.
            if (request := self._open.get(str(message.params.get("requestId")))) is not None:
                request[1].cancel()
        elif message.method in (None, "initialize") or message.id is None:
            await self._post(message, line)
        else:
            task = self._background.spawn(self._post(message, line), "relaying a request")
            self._open[str(message.id)] = (message, task)
            task.add_done_callback(lambda _: self._open.pop(str(message.id), None))
        return None

    async def _post(self, message: Message, line: bytes) -> None:
        try:
            async with self._http.post(self._endpoint, data=line, headers=self._headers_for(message)) as response:
                if response.content_type == "text/event-stream":
                    if await self._copy_events(response):
                        return
                    trouble = "The gateway ended its response early. The call may have taken effect."
                elif response.status == 202:
                    return
                else:
                    trouble = self._answered(message, response, decode(ANY, await response.read(), "The answer"))
        except aiohttp.ClientConnectorError as error:
            trouble = f"The gateway cannot be reached, so nothing was sent: {error}"
        except (aiohttp.ClientError, OSError, ReachError) as error:
            trouble = f"The exchange with the gateway failed. A call may have taken effect: {error}"
        if trouble:
            print(trouble, file=sys.stderr)
            if message.id is not None and message.method is not None:
                _write(encode({"jsonrpc": "2.0", "id": message.id, **wire.refusal(wire.INTERNAL_ERROR, trouble)}))

    def _answered(self, message: Message, response: aiohttp.ClientResponse, answer: Any) -> str:
        """Pass an answer on, or say why it is none."""
        if type(answer) is not dict or answer.get("id") is None:
            said = part(answer, "error").get("message", "") if type(answer) is dict else ""
            return f"The gateway answered HTTP {response.status}. {said}"
        result = part(answer, "result")
        if message.method == "initialize" and "Mcp-Session-Id" in response.headers:
            if not self._session:
                self._background.spawn(self._listen(), "listening for notices")
            revision = result["protocolVersion"]
            self._session = {"Mcp-Session-Id": response.headers["Mcp-Session-Id"], "Mcp-Protocol-Version": revision}
        elif message.method == "tools/list":
            schemas = ((tool["name"], tool["inputSchema"]) for tool in result.get("tools", ()))
            self._schemas = {name: schema for name, schema in schemas if wire.mirrors_arguments(schema)}
        _write(encode(answer))
        return ""

    def _headers_for(self, message: Message) -> dict[str, str]:
        revision = message.meta.get(wire.VERSION_KEY)
        if revision is None or message.method is None:
            return self._session
        headers = {"Mcp-Protocol-Version": str(revision), "Mcp-Method": message.method}
        name = message.params.get(wire.NAMED_BY.get(message.method, ""))
        headers = {key: wire.header_value(value) for key, value in headers.items()}
        if type(name) is str:
            headers["Mcp-Name"] = wire.header_value(name)
            if message.method == "tools/call" and name in self._schemas:
                from mcp.shared.inbound import mcp_param_headers, x_mcp_header_map

                headers |= mcp_param_headers(x_mcp_header_map(self._schemas[name]), part(message.params, "arguments"))
        return headers

    async def _listen(self) -> None:
        while True:
            with suppress(aiohttp.ClientError, OSError, ReachError):
                async with self._http.get(self._endpoint, headers=self._session) as response:
                    if response.status in (401, 403, 404):
                        return
                    await self._copy_events(response)
            await asyncio.sleep(1)

    async def _copy_events(self, response: aiohttp.ClientResponse) -> bool:
        """Says whether the last of them was a response."""
        last = b"{}"
        async for _, data in Events().read(response, Lines(lambda: _MAX_EVENT_BYTES)):
            if isinstance(data, bytes):
                _write(last := data)
        return "id" in (message := ANY.decode(last)) and "method" not in message


def _write(line: bytes) -> None:
    sys.stdout.buffer.write(line + b"\n")
    sys.stdout.buffer.flush()
