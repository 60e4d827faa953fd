"""The overview, the insights, and the history of changes."""

from collections.abc import Iterator, Sequence
from typing import Any

from fastapi import APIRouter, Response

from agent_reach.catalog.targets import ToolTarget
from agent_reach.doors.admin.calls import ledger_scope
from agent_reach.doors.admin.insights import insights_of
from agent_reach.doors.admin.requests import Serial
from agent_reach.doors.console.charts import call_map, timeline
from agent_reach.doors.console.signin import Visit, Visitor
from agent_reach.insights.health import Period, series, steps, systems
from agent_reach.pipeline.alerts import ALERTING_CODES
from agent_reach.pipeline.sessions import QUEUE

router = APIRouter()


@router.get("")
@router.get("/")
async def overview(visit: Visitor, period: Period = "24h") -> Response:
    node, sums = visit.node, visit.node.jobs.ledger.sums
    tenant, moments = await ledger_scope(node, visit.actor, visit.tenant), steps(period, node.clock())
    spaces = {name: space for name, space in node.catalog.snapshot.spaces.items() if tenant in (None, name)}
    period_of: dict[str, Any] = {"since": moments.start, "tenant": tenant}
    outcomes = await sums.by(["status", "error_code"], **period_of)
    targets = [target for space in spaces.values() for target in space.targets.values()]
    reach = {
        "tools": sum(isinstance(target, ToolTarget) and target.listed for target in targets),
        "systems": len({system for space in spaces.values() for system in systems(space)}),
        "agents": sum(len(space.agents) for space in spaces.values()),
        "sessions": sum([await node.jobs.live.size(name, QUEUE) for name in spaces]),
    }
    return await visit.page(
        "overview",
        period=period,
        chart=timeline(await series(sums, moments, tenant)),
        reach=reach,
        tools=await sums.by(["tenant", "target"], most=8, **period_of),
        tenants=await sums.by(["tenant"], most=8, **period_of) if tenant is None and len(spaces) > 1 else {},
        map=call_map(await sums.by(["tenant", "caller", "target"], most=20, **period_of), spaces),
        alerts={
            key: one for key, one in outcomes.items() if key[1] in ALERTING_CODES or key[0] in ("unknown", "expired")
        },
        problems=list(_problems(visit, list(spaces)))[:10],
        changes=await node.editor.history(visit.actor, visit.tenant, limit=6, before=None),
    )


def _problems(visit: Visit, tenants: Sequence[str]) -> Iterator[tuple[str, str, str, str]]:
    snapshot = visit.node.catalog.snapshot
    for (tenant, kind, name), error in snapshot.problems.items():
        if visit.tenant in (None, tenant):
            yield tenant, kind, name, error.message
    for tenant in tenants:
        for name in snapshot.space(tenant).connections:
            if cause := visit.node.sources.status(tenant, name)["error"]:
                yield tenant, "sources", name, cause


@router.get("/insights")
async def insights(visit: Visitor, period: Period = "7d") -> Response:
    return await visit.page("insights", period=period, **await insights_of(visit.node, visit.actor, visit.home, period))


@router.get("/changes")
async def changes(visit: Visitor, before: Serial = None) -> Response:
    found = await visit.node.editor.history(visit.actor, visit.tenant, limit=50, before=before)
    return await visit.page("changes", changes=found, following=found[-1]["revision"] if len(found) == 50 else None)
