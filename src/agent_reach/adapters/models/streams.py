"""Reading an upstream's chat completion, whole or as server-sent events."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from agent_reach.adapters.http.transport import transport_error
from agent_reach.model.errors import ReachError, output_too_large
from agent_reach.model.wire import ANY
from agent_reach.rules.completions import Json


class ChunkRelay(ABC):
    """A door's channel for the chunks of a completion. They have been scrubbed."""

    @abstractmethod
    async def chunk(self, chunk: Json) -> None: ...


class _Function(Struct):
    name: str | None = None
    arguments: Any = None


class _ToolCall(Struct):
    index: int = 0
    id: str | None = None
    function: _Function | None = None


class _Message(Struct):
    tool_calls: list[_ToolCall] | None = None


class _Choice(Struct):
    message: _Message


class _Completion(Struct):
    choices: list[_Choice]


class _Piece(Struct):
    index: int = 0
    delta: _Message | None = None


class _Chunk(Struct):
    choices: list[_Piece] | None = None


def read_completion(data: bytes) -> Json:
    completion = _read(data, _Completion)
    if not completion["choices"]:
        raise _unexpected("it has no choices")
    return completion


def read_chunk(data: bytes) -> Json:
    chunk = _read(data, _Chunk)
    pieces = chunk.get("choices") or ()
    return chunk | {"choices": [{"index": 0, **piece, "delta": piece.get("delta") or {}} for piece in pieces]}


async def events(response: aiohttp.ClientResponse, max_bytes: int) -> AsyncGenerator[bytes, None]:
    """The data of each event. `max_bytes` bounds one event."""
    pending, lines, size = b"", [], 0
    try:
        async for block in response.content.iter_any():
            *complete, pending = (pending + block).split(b"\n")
            for line in complete:
                if line.startswith(b"data:"):
                    lines.append(line[5:].strip())
                    size += len(line)
                elif lines and not line.strip():
                    yield b"\n".join(lines)
                    lines, size = [], 0
            if size + len(pending) > max_bytes:
                raise output_too_large(max_bytes)
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
        raise transport_error(error) from None


def _read(data: bytes, shape: type) -> Json:
    """Only what the gateway itself reads is checked. Other fields pass as they are."""
    try:
        value: Json = ANY.decode(data)
        if isinstance(value, dict) and value.get("error"):
            raise ReachError("upstream_error", "The upstream reported an error.", retryable=True, detail=value["error"])
        msgspec.convert(value, shape)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise _unexpected(str(error)) from None
    return value


def _unexpected(cause: str) -> ReachError:
    return ReachError("upstream_error", f"The upstream's answer is not a chat completion: {cause}.")
