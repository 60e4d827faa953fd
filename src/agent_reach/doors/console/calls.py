"""The list of calls, a trace, and the one box that finds either."""

import re
from datetime import UTC, datetime
from typing import get_args

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from agent_reach.doors.admin.calls import call_filter, export_calls, get_call
from agent_reach.doors.admin.requests import Named, Word
from agent_reach.doors.console.rendering import redirect
from agent_reach.doors.console.signin import Visit, Visitor
from agent_reach.doors.console.waterfall import waterfall
from agent_reach.model.calls import Needs, Status
from agent_reach.model.shapes import Text, parse
from agent_reach.records.ledger import CallFilter

router = APIRouter()
_PAYLOAD_CHARS = 600_000  # On one page, shared among its calls.


class Filters(BaseModel):
    caller: Text | None = None
    user_id: Text | None = None
    session_id: Text | None = None
    target: Text | None = None
    status: Status | None = None
    error_code: Text | None = None
    needs: Needs | None = None
    since: datetime | None = None
    until: datetime | None = None


def _stated(request: Request) -> dict[str, str]:
    """A form sends its empty fields too."""
    fields = request.query_params.items()
    return {name: value.strip() for name, value in fields if name in Filters.model_fields and value.strip()}


async def _wanted(visit: Visit) -> CallFilter:
    return await call_filter(visit.node, visit.actor, visit.tenant, **dict(parse(Filters, _stated(visit.request))))


@router.get("/find")
async def find(visit: Visitor, q: str = "") -> Response:
    """An audit id is picked out of whatever was pasted with it. Anything else searches the tools."""
    if found := re.search(r"(?<![0-9a-f])[0-9a-f]{32}(?![0-9a-f])", q.lower()):
        return redirect(visit.request, visit.link("calls", found[0]))
    return redirect(visit.request, visit.link("tools", q=q.strip()[:256]))


@router.get("/calls")
async def calls(visit: Visitor, before: Word = None) -> Response:
    found, following = await visit.node.jobs.ledger.browse(await _wanted(visit), limit=50, before=before or None)
    reached = following and re.match(r"[0-9a-f]{13}", following)
    return await visit.page(
        "calls",
        calls=found,
        following=following,
        reached=datetime.fromtimestamp(int(reached[0], 16) / 1e6, UTC) if reached else None,
        filters=_stated(visit.request),
        statuses=get_args(Status),
    )


@router.get("/calls/export")
async def export(visit: Visitor) -> Response:
    response = await export_calls(visit.node, await _wanted(visit))
    response.headers["content-disposition"] = 'attachment; filename="calls.jsonl"'
    return response


@router.get("/calls/{audit_id}")
async def trace(visit: Visitor, audit_id: Named) -> Response:
    found = await visit.node.control.trace(visit.actor, audit_id)
    room = min(20_000, _PAYLOAD_CHARS // (2 * len(found)))
    return await visit.page("trace", chosen=audit_id, room=room, **waterfall(found, visit.node.clock()))


@router.get("/calls/{audit_id}/record")
async def record(visit: Visitor, audit_id: Named) -> Response:
    return await get_call(visit.node, visit.actor, audit_id)
