"""Tools, calls and tasks in MCP's shapes."""

from datetime import UTC, datetime
from typing import Any

from agent_reach.catalog.targets import Target
from agent_reach.model.calls import Call
from agent_reach.model.wire import ANY
from agent_reach.rules.lifecycle import RESULT_KEPT

AUDIT_ID = "agent-reach/audit-id"
_WHY_WAITING = {
    "approval_required": "is held until a person approves it",
    "target_offline": "waits for its agent to come online",
    "no_matched_agent": "waits for an agent with this ability to come online",
}


def tool_entry(target: Target, *, modern: bool) -> dict[str, Any]:
    entry = {"name": target.name, "description": target.description, "inputSchema": target.parameters}
    schema = target.output_schema
    # Clients check outputs against this, which a masked output need not fit.
    if schema is not None and target.masker is None and (modern or schema.get("type") == "object"):
        entry["outputSchema"] = schema
    if target.idempotent:
        entry["annotations"] = {"idempotentHint": True}
    return entry


def call_result(call: Call, now: float, *, modern: bool) -> dict[str, Any]:
    meta: dict[str, Any] = {AUDIT_ID: call.audit_id}
    if call.budget_until is not None:
        meta["agent-reach/budget-remaining-ms"] = call.reply(now).meta.budget_remaining_ms
    if call.status != "succeeded":
        meta["agent-reach/status"] = call.status
        if call.error is not None:
            meta["agent-reach/error"] = call.error
        return {"content": [{"type": "text", "text": _bad_news(call)}], "isError": True, "_meta": meta}
    text = str(call.output, "utf-8")
    result = {
        "content": [{"type": "text", "text": ANY.decode(text) if text[0] == '"' else text}],
        "isError": False,
        "_meta": meta,
    }
    if text[0] == "{" or (modern and text != "null"):
        result["structuredContent"] = call.output
    return result


def task_of(call: Call) -> dict[str, Any]:
    """A tool's failure is a completed task whose result is an error."""
    task = {
        "taskId": call.audit_id,
        "status": "cancelled" if call.status == "cancelled" else "completed" if call.finished else "working",
        "createdAt": _timestamp(call.started_at),
        "lastUpdatedAt": _timestamp(call.events[-1].at if call.events else call.started_at),
        "ttlMs": None if call.duration_ms is None else int(call.duration_ms) + RESULT_KEPT * 1000,
        "pollIntervalMs": 1000,
    }
    if call.reason in _WHY_WAITING:
        task["statusMessage"] = f"The call {_WHY_WAITING[call.reason]}."
    return task


def _bad_news(call: Call) -> str:
    if call.error is not None:
        return f"{call.error.code}: {call.error.message} (audit id {call.audit_id})"
    state = _WHY_WAITING.get(call.reason or "", "is still running")
    return f"The call was accepted, and {state}. Do not repeat it. Its audit id is {call.audit_id}."


def _timestamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
