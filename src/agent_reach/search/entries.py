"""What is searched of one tool or ability, and how much each part of it counts."""

import hashlib
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from agent_reach.model.wire import encode
from agent_reach.search.words import spaced, terms

_NAME, _DESCRIPTION, _DETAIL = 2.0, 1.0, 0.5
_MAX_CHARS = 8000  # Of each part.
_MAX_SCHEMAS = 500
_BRANCHES = ("items", "additionalProperties", "anyOf", "oneOf", "allOf", "prefixItems")


class Entry(Struct, frozen=True):
    names: tuple[str, ...]
    description: str
    examples: tuple[str, ...]
    parameters: dict[str, Any]
    context: tuple[str, ...] = ()  # The descriptions of the agents that serve an ability.

    @property
    def key(self) -> bytes:
        return hashlib.sha256(encode(self)).digest()

    @property
    def gist(self) -> str:
        """What an embedding model reads."""
        arguments = ", ".join(map(spaced, self.parameters.get("properties", ())))
        parts = (f"{spaced(self.names[0])}:", self.description, *self.examples, *self.context, arguments)
        return " ".join(filter(None, parts))[:2000]

    def weighted_terms(self) -> dict[str, float]:
        weights: dict[str, float] = {}
        for weight, texts in (
            (_NAME, self.names),
            (_DESCRIPTION, (self.description,)),
            (_DESCRIPTION, self.examples),
            (_DETAIL, self.context),
            (_DETAIL, _prose(self.parameters)),
        ):
            for term in terms("\n".join(texts)[:_MAX_CHARS]):
                weights[term] = weights.get(term, 0) + weight
        return weights


def _prose(parameters: dict[str, Any]) -> Iterator[str]:
    """The names, descriptions and choices of the parameters, the outermost first."""
    schemas: list[Any] = [parameters]
    for count, schema in enumerate(schemas):
        if count == _MAX_SCHEMAS:
            return
        if isinstance(schema, list):
            schemas += schema
        elif isinstance(schema, dict):
            choices = schema["enum"] if isinstance(schema.get("enum"), list) else ()
            yield from (text for text in (schema.get("description"), *choices) if isinstance(text, str))
            if isinstance(properties := schema.get("properties"), dict):
                yield from properties
                schemas += properties.values()
            if isinstance(shared := schema.get("$defs"), dict):
                schemas += shared.values()
            schemas += [schema[key] for key in _BRANCHES if key in schema]
