"""A trace as a tree that a person can read."""

from collections.abc import Iterator, Sequence
from typing import Any

from agent_reach.cli.display import printable, shortened, when

_ROUTINE = ("attempt", "handed_over", "succeeded", "failed", "rejected", "unknown", "cancelled", "expired")


def trace_lines(calls: Sequence[dict[str, Any]], *, width: int | None = 160, brief: bool = False) -> Iterator[str]:
    first, known = calls[0], {call["audit_id"] for call in calls}
    children: dict[str | None, list[dict[str, Any]]] = {}
    for call in calls:
        children.setdefault(call["parent_id"] if call["parent_id"] in known else None, []).append(call)

    def branch(call: dict[str, Any], lead: str, indent: str) -> Iterator[str]:
        below = children.get(call["audit_id"], [])
        yield lead + printable(_headline(call))
        for name, value in () if brief else _details(call):
            text = printable(value)
            yield f"{indent}{'│' if below else ' '}  {name:<10}{text if width is None else shortened(text, width)}"
        for child in below:
            last = child is below[-1]
            yield from branch(child, indent + ("└─ " if last else "├─ "), indent + ("   " if last else "│  "))

    user = f", for {first['user_id']}" if first["user_id"] else ""
    yield printable(f"Trace {first['trace_id']} in tenant {first['tenant']}{user}, at {when(first['started_at'])}")
    for root in children.get(None, []):
        yield from branch(root, "", "")


def _headline(call: dict[str, Any]) -> str:
    version = f" v{call['tool_version']}" if call["tool_version"] else ""
    agent = f" @ {call['agent']}" if call["agent"] else ""
    state = call["status"] + (f" ({call['reason']})" if call["reason"] else "")
    took = "" if call["duration_ms"] is None else f" in {call['duration_ms']:g} ms"
    attempts = f", {call['attempts']} attempts" if call["attempts"] > 1 else ""
    return f"{call['caller']} → {call['target'] or '(unreadable request)'}{version}{agent}: {state}{took}{attempts}"


def _details(call: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    yield (
        "audit id",
        f"{call['audit_id']} (door {call['door']}"
        + (f", session {call['session_id']})" if call["session_id"] else ")"),
    )
    if call["replay_of"]:
        yield "replays", call["replay_of"]
    if call["payloads_dropped"]:
        yield "payloads", "not kept: this call was outside the sample"
    else:
        yield "arguments", call["arguments"]
        if call["status"] == "succeeded":
            yield "output", call["output"]
    if call["error"]:
        yield "error", f"{call['error']['code']}: {call['error']['message']}"
    if call["needs"]:
        yield "needs", f"{call['needs']} by a person"
    for event in call["events"]:
        detail, offset = event.get("detail", {}), f"+{(event['at'] - call['started_at']) * 1000:.0f} ms"
        if event["kind"] == "routed":
            scores = ", ".join(f"{one['instance']} {one['score']:.2f}" for one in detail["candidates"])
            yield offset, f"routed to {detail['instance']}; scores: {scores}"
            for instance, why in detail["left_out"].items():
                yield "", f"left out {instance}: {why}"
        elif event["kind"] not in _ROUTINE:
            yield (
                offset,
                event["kind"] + "".join(f" {key}={printable(value)}" for key, value in detail.items() if value),
            )
