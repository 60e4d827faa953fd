"""Reading server-sent events, with a bound on each."""

from collections.abc import AsyncIterator

import aiohttp

from agent_reach.adapters.http.transport import transport_error
from agent_reach.adapters.mcp.lines import Lines, Overlong


class Events:
    """Gives each event's name and data. `last_id` and `retry` say how to resume a stream that has ended."""

    def __init__(self) -> None:
        self.last_id: str | None = None
        self.retry = 1.0

    async def read(self, response: aiohttp.ClientResponse, lines: Lines) -> AsyncIterator[tuple[str, bytes | Overlong]]:
        name, size = "message", 0
        data: list[bytes] = []
        while chunk := await _chunk(response):
            for line in lines.feed(chunk):
                if isinstance(line, Overlong):
                    yield name, line
                    continue
                field, _, value = line.removesuffix(b"\r").partition(b":")
                if field == b"data":
                    data.append(value.removeprefix(b" "))
                    if (size := size + len(value) + 1) > lines.limit():
                        yield name, Overlong(data[0], data[-1])
                        data, size = [], 0
                elif field == b"event":
                    name = value.strip().decode(errors="replace")
                elif field == b"id" and value.isascii() and value.strip().decode().isprintable():
                    self.last_id = value.strip().decode()
                elif field == b"retry" and value.strip().isdigit() and len(value) < 10:
                    self.retry = int(value) / 1000
                elif line in (b"", b"\r"):
                    if any(data):
                        yield name, b"\n".join(data)
                    name, data, size = "message", [], 0
            if lines.overlong is not None and lines.impatient:
                yield name, lines.overlong


async def _chunk(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.content.readany()
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
        raise transport_error(error) from None
