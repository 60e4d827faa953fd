"""A JSON Schema as a graph of its subschemas, each with what it costs to apply."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from agent_reach.model.errors import ReachError
from agent_reach.model.wire import encode

_MAX_PARTS = 20_000
_MAX_TARGETS = 2000
_MAX_UNEVALUATED = 4
_SAME_VALUE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contentSchema")
_ITEMS = ("items", "prefixItems", "additionalItems", "contains", "unevaluatedItems")
_MEMBERS = ("additionalProperties", "unevaluatedProperties")


class Part:
    """A subschema: what it costs by itself, and the subschemas to which it leads."""

    __slots__ = ("cost", "items", "members", "named", "names", "patterns", "same", "unevaluated", "unique")

    def __init__(self, schema: dict[str, Any]) -> None:
        listed = [schema.get(key) for key in ("required", "properties", "dependentRequired", "dependencies")]
        self.cost = 1 + sum(len(one) for one in listed if isinstance(one, list | dict))
        if isinstance(choices := schema.get("enum"), list):
            self.cost += len(choices) // 8 if all(type(one) is str for one in choices) else len(encode(choices))
        if type(schema.get("multipleOf")) is float:
            self.cost += 1000  # It is worked out in exact fractions, which can have hundreds of digits.
        self.unique = schema.get("uniqueItems") is True
        self.unevaluated = "unevaluatedProperties" in schema or "unevaluatedItems" in schema
        self.patterns = [schema["pattern"]] if isinstance(schema.get("pattern"), str) else []
        self.named: dict[str, Part] = {}
        self.same: list[Part] = []
        self.items: list[Part] = []
        self.members: list[Part] = []
        self.names: list[Part] = []


class Outline:
    """The parts of a schema, linked. Where a reference could mean several parts, it leads to all of them."""

    def __init__(self, schema: dict[str, Any], place: str) -> None:
        self._schema, self._place = schema, place
        self._references: list[tuple[Part, str]] = []
        self._labelled: dict[str, list[dict[str, Any]]] | None = None
        self.parts: list[Part] = []
        self.dynamic = self.branches = False
        self.root = self._part(schema, 0)
        targets: dict[str, list[Part]] = {}
        for part, reference in self._references:  # The list grows as targets are read.
            if reference not in targets:
                targets[reference] = [self._part(one, 0) for one in self._targets(reference) if isinstance(one, dict)]
                if len(targets) > _MAX_TARGETS:
                    raise self.refusal(f"it refers to more than {_MAX_TARGETS:,} definitions")
            part.same += targets[reference]

    def refusal(self, cause: str) -> ReachError:
        return ReachError("invalid_definition", f"{self._place}: too slow to check values against: {cause}")

    def ways_through(self, start: Part) -> int:
        """To learn what is unevaluated, the validator goes through the neighbouring parts again, by every route."""
        count = 0
        waiting: list[tuple[Part, tuple[Part, ...]]] = [(start, ())]
        while waiting:
            part, route = waiting.pop()
            count += 2 ** sum(one.unevaluated for one in route)
            if count > 1000:
                raise self.refusal("`unevaluatedProperties` or `unevaluatedItems` spans too many subschemas")
            waiting += [(one, (*route, part)) for one in part.same if one not in route]
        return count

    def _part(self, schema: dict[str, Any], closed: int) -> Part:
        part = Part(schema)
        self.parts.append(part)
        if len(self.parts) > _MAX_PARTS:
            raise self.refusal(f"it has more than {_MAX_PARTS:,} subschemas")
        closed += part.unevaluated and any(key in schema for key in _SAME_VALUE)
        if closed > _MAX_UNEVALUATED:
            raise self.refusal(f"`unevaluatedProperties` or `unevaluatedItems` nests more than {_MAX_UNEVALUATED} deep")
        part.cost <<= closed

        def parts(held: Any) -> list[Part]:
            return [self._part(one, closed) for one in (held if type(held) is list else [held]) if type(one) is dict]

        for key, held in schema.items():
            if key in _SAME_VALUE:
                self.branches = True
                part.same += parts(held)
            elif key in _ITEMS:
                part.items += parts(held)
            elif key in _MEMBERS:
                part.members += parts(held)
            elif key == "propertyNames":
                part.names += parts(held)
            elif key in ("$ref", "$dynamicRef", "$recursiveRef") and isinstance(held, str):
                self.dynamic |= key != "$ref"
                self._references.append((part, held))
            elif not isinstance(held, dict):
                continue
            elif key == "properties":
                part.named = {name: self._part(one, closed) for name, one in held.items() if type(one) is dict}
            elif key == "patternProperties":
                part.members += parts(list(held.values()))
                part.names += parts([{"pattern": pattern} for pattern in held])
            elif key in ("dependentSchemas", "dependencies"):
                part.same += parts(list(held.values()))
        return part

    def _targets(self, reference: str) -> Iterator[Any]:
        if self._labelled is None:
            self._labelled = _labelled(self._schema)
            if len(self._labelled["/"]) > 100:
                raise self.refusal("it has more than 100 subschemas with an `$id`")
        address, _, fragment = unquote(reference).partition("#")
        if fragment and not fragment.startswith("/"):
            yield from self._labelled.get(f"#{fragment}", ())
            return
        for found in self._labelled.get(address.rpartition("/")[2] or "/") or self._labelled["/"]:
            target: Any = found
            for escaped in fragment.split("/")[1:]:
                step = escaped.replace("~1", "/").replace("~0", "~")
                if isinstance(target, list) and step.isdecimal() and len(step) < 9 and int(step) < len(target):
                    target = target[int(step)]
                else:
                    target = target.get(step) if isinstance(target, dict) else None
            yield target


def _labelled(schema: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """Subschemas by `#anchor`, and by the last segment of their id. Under `/` are the root and all with an id."""
    labelled = {"/": [schema]}
    waiting: list[Any] = [schema]
    while waiting:
        one = waiting.pop()
        waiting += [held for held in (one.values() if type(one) is dict else one) if type(held) in (dict, list)]
        for key in ("$id", "id", "$anchor", "$dynamicAnchor") if type(one) is dict else ():
            if isinstance(label := one.get(key), str) and (key != "id" or "draft-04" in str(schema.get("$schema"))):
                address, _, anchor = unquote(label if key.endswith("id") else f"#{label}").partition("#")
                labelled.setdefault(f"#{anchor}" if anchor else address.rpartition("/")[2], []).append(one)
                if address and one is not schema:
                    labelled["/"].append(one)
    return labelled
