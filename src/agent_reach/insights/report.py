"""One tenant's insights, as the admin API, the command line and the console show them."""

import asyncio
from typing import Any

from agent_reach.catalog.snapshot import Space
from agent_reach.insights.faults import faults
from agent_reach.insights.wording import review
from agent_reach.pipeline.finding import Finder
from agent_reach.records.ledger import CallFilter, Ledger

_TOP = 10
_EXAMINED = 5  # Tools,
_SAMPLE = 100  # and the newest calls of each.
_OFTEN = 0.1


async def report(space: Space, ledger: Ledger, finder: Finder, since: float) -> dict[str, Any]:
    tenant = space.tenant.name
    by_target = await ledger.sums.by(["target"], since=since, tenant=tenant)
    outcomes = await ledger.sums.by(["status", "error_code"], since=since, tenant=tenant)
    used = {name: figures for (name,), figures in by_target.items() if name in space.targets}

    def shown(name: str) -> dict[str, Any]:
        return {"tool": name, **used[name].as_dict()}

    slowest = sorted((name for name in used if used[name].ended), key=lambda name: -(used[name].mean_latency_ms or 0))
    often = [name for name, one in used.items() if one.errors >= max(3, _OFTEN * one.calls)]
    failing = []
    for name in sorted(often, key=lambda name: -used[name].errors)[:_EXAMINED]:
        calls, _ = await ledger.page(CallFilter(tenant, target=name, since=since), limit=_SAMPLE)
        failing.append(shown(name) | {"faults": await asyncio.to_thread(faults, space.targets[name].parameters, calls)})
    return {
        "tenant": tenant,
        "since": since,
        "busiest": [shown(name) for name in list(used)[:_TOP]],
        "slowest": [shown(name) for name in slowest[:_TOP]],
        "errors": [
            {"code": code, "status": status, "calls": one.calls} for (status, code), one in outcomes.items() if code
        ],
        "failing": failing,
        **await review(space, finder),
    }
