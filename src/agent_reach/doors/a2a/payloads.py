"""From a message's parts to the payload that an ordinary handler expects."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from agent_reach.model.a2a import Json, value_of
from agent_reach.model.errors import ReachError
from agent_reach.model.wire import ANY, encode, freeze
from agent_reach.rules.matching import Handler, first_to_accept


def payload_of(parts: list[Json], handlers: Sequence[Handler]) -> Any:
    """The first reading that a handler accepts. If none does, the plainest: admission then says what is wrong."""
    value, schema = value_of(parts), handlers[0].offer.input_schema if handlers else None
    if schema is None:
        return value
    for reading in _readings(parts, value, schema):
        if first_to_accept(handlers, reading):
            return reading
    if any("raw" in part or "url" in part for part in parts):
        raise ReachError("unsupported_content", f"This skill takes {' or '.join(input_modes(schema))}, not this file.")
    return value


def input_modes(schema: Json | None) -> list[str]:
    if schema is not None and schema.get("type") == "string":
        return ["application/octet-stream" if "contentEncoding" in schema else "text/plain"]
    return ["application/json", *(["text/plain"] if schema is None or _field_for_text(schema) else [])]


def _readings(parts: list[Json], value: Any, schema: Json) -> Iterator[Any]:
    if len(parts) == 1 and "raw" in parts[0] and "contentEncoding" in schema:
        yield parts[0]["raw"]
    yield _typed(value, schema)
    if type(value) is str:
        with suppress(msgspec.DecodeError, RecursionError):
            yield _typed(ANY.decode(value), schema)
        if (name := _field_for_text(schema)) is not None:
            yield {name: value}


def _typed(value: Any, schema: Json) -> Any:
    """Clients built on protobuf send 42 as 42.0, which a handler that asks for an `int` could not read."""
    return _WHOLE.decode(freeze(value, "The message")) if b'"integer"' in encode(schema) else value


def _number(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() and abs(number) <= 2**53 else number


_WHOLE: msgspec.json.Decoder[Any] = msgspec.json.Decoder(float_hook=_number)


def _field_for_text(schema: Json) -> str | None:
    """The one field of an object that a text can only have been meant for."""
    fields = schema.get("properties") or {"text": {"type": "string"}}
    names = list(schema.get("required") or fields) if schema.get("type") == "object" else []
    field = fields.get(names[0]) if len(names) == 1 else None
    return names[0] if type(field) is dict and field.get("type") == "string" else None
