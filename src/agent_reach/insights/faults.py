"""Which parameter makes a tool fail, and what its description should say. No advice quotes a caller's value."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from agent_reach.model.calls import Call
from agent_reach.model.wire import ANY, encode

_ENOUGH = 3  # Failures. Fewer are an accident.
_ABSENT = "absent"
_FORMATS = {
    "date": "a date in the form YYYY-MM-DD",
    "date-time": "a time in the form YYYY-MM-DDThh:mm:ssZ",
    "time": "a time of day in the form hh:mm:ssZ",
    "email": "an email address",
    "uri": "a full URL, with its scheme",
    "uuid": "a UUID",
}
_TYPES = {
    "string": "text",
    "integer": "a whole number, without quotes",
    "number": "a number, without quotes",
    "boolean": "true or false, without quotes",
    "array": "a list",
    "object": "an object",
}
_BOUNDS = {
    "minimum": "at least {}",
    "maximum": "at most {}",
    "exclusiveMinimum": "above {}",
    "exclusiveMaximum": "below {}",
    "minLength": "at least {} characters long",
    "maxLength": "at most {} characters long",
    "minItems": "with at least {} items",
    "maxItems": "with at most {} items",
    "pattern": "matching {}",
}
_TEXT_FORMS = [
    (re.compile(pattern), form)
    for pattern, form in (
        (r"\d{4}-\d\d-\d\d", _FORMATS["date"]),
        (r"\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-][\d:]+)", _FORMATS["date-time"]),
        (r"\d{4}-\d\d-\d\d[T ][\d:.]+", "a date and time without a zone"),
        (r"\d{4}/\d\d/\d\d", "a date in the form YYYY/MM/DD"),
        (r"\d\d?[/.-]\d\d?[/.-]\d{4}", "a date with the year last"),
        (r"(19|20)\d\d[01]\d[0-3]\d", "a date in the form YYYYMMDD"),
        (r"\d+", "digits, in quotes"),
        (r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}", _FORMATS["uuid"]),
        (r"https?://\S+", _FORMATS["uri"]),
        (r"[^@\s]+@[^@\s]+", _FORMATS["email"]),
        (r"[A-Z]+", "capital letters"),
        (r"[A-Z]+[-_]?\d+", "a code of capital letters and digits"),
        (r"[a-z]+", "one word in lower case"),
        (r"[ -~]+", "text in Latin letters"),
        (r"\s*", "empty text"),
    )
]
_COMPLAINT = re.compile(r"(?:was not called: |; )(?:\"([^\"]+)\" is a required property|([^\s:;]+): )")
_UNEXPECTED = re.compile(r"(?:was not called: |; )Additional properties are not allowed")


class Fault(Struct, frozen=True):
    parameter: str
    failures: int
    evidence: str
    sentence: str  # To add to the tool's description.
    audit_id: str  # Of the newest such failure.


def faults(parameters: dict[str, Any], calls: Sequence[Call]) -> list[Fault]:
    """From some calls of one tool, the newest first. The fault behind the most failures comes first."""
    found = [*_refused_by_the_schema(parameters, calls), *_refused_by_the_tool(parameters, calls)]
    return sorted((one for one in found if one.failures >= _ENOUGH), key=lambda one: -one.failures)


def _refused_by_the_schema(parameters: dict[str, Any], calls: Sequence[Call]) -> Iterator[Fault]:
    blamed: dict[tuple[str, str], list[Call]] = {}
    for call in calls:
        if call.error is not None and call.error.code == "invalid_arguments":
            complaints = {
                (missing, _ABSENT) if missing else (re.sub(r"\[\d+]", "[]", path), "wrong")
                for missing, path in _COMPLAINT.findall(call.error.message)
            }
            for complaint in complaints | ({("", "unknown")} if _UNEXPECTED.search(call.error.message) else set()):
                blamed.setdefault(complaint, []).append(call)
    for (path, kind), some in blamed.items():
        schema = _schema_at(parameters, path)
        if kind == "unknown":
            known = ", ".join(f"`{name}`" for name in parameters.get("properties", ())) or "none"
            path, what, sentence = (
                "(others)",
                "gave a parameter that does not exist",
                f"The only parameters are: {known}.",
            )
        elif schema is None:
            continue
        elif kind == _ABSENT:
            what, sentence = "left it out", f"`{path}` is required: give it as {_in_words(schema)}."
        else:
            what, sentence = "broke its schema", f"Give `{path}` as {_in_words(schema)}."
        yield Fault(path, len(some), f"{len(some)} of {len(calls)} calls {what}.", sentence, some[0].audit_id)


def _refused_by_the_tool(parameters: dict[str, Any], calls: Sequence[Call]) -> Iterator[Fault]:
    """A parameter is at fault when a form of it fails nearly always, and its other forms nearly never."""
    kept = [(call, ANY.decode(call.arguments)) for call in calls if not call.payloads_dropped]
    kept = [(call, given) for call, given in kept if isinstance(given, dict)]
    good = [given for call, given in kept if call.status == "succeeded"]
    bad = [(call, given) for call, given in kept if call.status == "failed" and call.error and not call.error.retryable]
    for name in list(parameters.get("properties", ()))[:100] if bad and len(good) >= _ENOUGH else ():
        works = Counter(_form(given, name) for given in good)
        fails = Counter(_form(given, name) for _, given in bad)
        wrong = {form for form, count in fails.items() if count >= 9 * works[form]}
        blamed = [call for call, given in bad if _form(given, name) in wrong]
        right, count = works.most_common(1)[0]
        if right in wrong or len(blamed) < 0.6 * len(bad):
            continue
        if wrong == {_ABSENT}:
            sentence = f"Always give `{name}`."
        elif count < 0.8 * len(good):
            continue
        else:
            sentence = f"Leave out `{name}`." if right == _ABSENT else f"Give `{name}` as {right}."
        usual = max(sorted(wrong), key=fails.__getitem__)
        evidence = (
            f"{len(blamed)} of {len(bad)} failed calls had it in a form that does not work, most often {usual}."
            f" In {count} of {len(good)} that succeeded it was {right}."
        )
        yield Fault(name, len(blamed), evidence, sentence, blamed[0].audit_id)


def _form(arguments: dict[str, Any], name: str) -> str:
    if name not in arguments:
        return _ABSENT
    value = arguments[name]
    if isinstance(value, str):
        return next((form for pattern, form in _TEXT_FORMS if pattern.fullmatch(value[:200])), "text in another script")
    if isinstance(value, int | float) and not isinstance(value, bool):
        return "a number above zero" if value > 0 else "zero" if value == 0 else "a negative number"
    return {bool: _TYPES["boolean"], list: _TYPES["array"], dict: _TYPES["object"]}.get(type(value), "null")


def _schema_at(parameters: dict[str, Any], path: str) -> dict[str, Any] | None:
    schema: Any = parameters
    for step in re.findall(r"\[]|[^.\[]+", path):
        schema = schema.get("items") if step == "[]" else schema.get("properties", {}).get(step)
        if isinstance(schema, dict) and isinstance(reference := schema.get("$ref"), str):
            schema = parameters.get("$defs", {}).get(reference.rpartition("/")[2])
        if not isinstance(schema, dict):
            return None
    return dict(schema)


def _in_words(schema: dict[str, Any]) -> str:
    if isinstance(choices := schema.get("enum"), list):
        return "one of " + ", ".join(encode(choice).decode() for choice in choices[:20])
    types = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    kind = _FORMATS.get(schema.get("format", "")) or " or ".join(_TYPES[one] for one in types if one in _TYPES)
    bounds = [words.format(schema[key]) for key, words in _BOUNDS.items() if key in schema]
    if required := schema.get("required"):
        bounds.append("with " + " and ".join(f"`{name}`" for name in required))
    return ", ".join([kind or "its schema describes", *bounds])
