"""A trace laid out in time: a row for each call, a bar for each attempt, and its events as steps to replay."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from agent_reach.model.calls import Call, Event

_BEGINS = ("attempt", "handed_over")
_WITHIN = ("adapter", "input_required", "late_answer")
_SAID = {
    "attempt": "{target} is called",
    "routed": "{target} is routed",
    "handed_over": "An agent starts on {target}",
    "waiting": "{target} waits: {reason}",
    "awaiting_approval": "{target} waits for approval",
    "approved": "{by} approves {target}",
    "denied": "{by} denies {target}",
    "resolved": "{by} resolves {target}",
    "replayed": "{by} replays {target}",
    "retry_backoff": "{target} will be tried again",
    "cache_hit": "{target} is answered from the cache",
    "fallback": "{target} falls back to {tool}",
    "succeeded": "{target} answers {caller}",
    "failed": "{target} fails",
    "rejected": "{target} is refused",
    "unknown": "{target} gives no answer, and may have taken effect",
}


class Row(Struct):
    """Positions are percentages of the trace's length."""

    call: Call
    depth: int
    start: float
    end: float
    attempts: list[tuple[float, float]]


class Step(Struct):
    at: float
    audit_id: str
    offset_ms: float
    position: float
    text: str
    event: Event | None


class _Blanks(dict[str, Any]):
    def __missing__(self, key: str) -> str:
        return "?"


def waterfall(calls: Sequence[Call], now: float) -> dict[str, Any]:
    def end_of(call: Call) -> float:
        return now if call.duration_ms is None else call.started_at + call.duration_ms / 1000

    began = min(call.started_at for call in calls)
    length = max(max(map(end_of, calls)) - began, 1e-5)

    def position(moment: float) -> float:
        return round(min(max((moment - began) / length, 0), 1) * 100, 2)

    rows, steps = [], []
    for call, depth in _depth_first(calls):
        attempts = [(position(start), position(end)) for start, end in _attempts(call, end_of(call))]
        rows.append(Row(call, depth, position(call.started_at), position(end_of(call)), attempts))
        for event in (None, *call.events):
            at = call.started_at if event is None else event.at
            steps.append(Step(at, call.audit_id, (at - began) * 1000, position(at), _said(call, event), event))
    steps.sort(key=lambda step: step.at)
    numbered: dict[str, list[tuple[int, Step]]] = {}
    for number, step in enumerate(steps):
        numbered.setdefault(step.audit_id, []).append((number, step))
    return {"rows": rows, "steps": numbered, "count": len(steps), "length_ms": length * 1000, "root": rows[0].call}


def _depth_first(calls: Sequence[Call]) -> Iterator[tuple[Call, int]]:
    known = {call.audit_id for call in calls}
    children: dict[str | None, list[Call]] = {}
    for call in reversed(calls):
        children.setdefault(call.parent_id if call.parent_id in known else None, []).append(call)
    stack = [(call, 0) for call in children[None]]
    while stack:
        call, depth = stack.pop()
        yield call, depth
        stack += [(child, depth + 1) for child in children.get(call.audit_id, ())]


def _attempts(call: Call, end: float) -> Iterator[tuple[float, float]]:
    events = [event for event in call.events if event.kind not in _WITHIN]
    for event, until in zip(events, [*(event.at for event in events[1:]), end], strict=False):
        if event.kind in _BEGINS:
            yield event.at, until


def _said(call: Call, event: Event | None) -> str:
    target = call.target or "an unreadable request"
    if event is None:
        return f"{call.caller} asks for {target}"
    facts = _Blanks(event.detail or {}, target=target, caller=call.caller, kind=event.kind.replace("_", " "))
    return _SAID.get(event.kind, "{target}: {kind}").format_map(facts)
