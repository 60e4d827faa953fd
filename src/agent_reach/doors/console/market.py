"""The tool market: submit, review, subscribe, grant and revoke."""

from typing import Literal

from fastapi import APIRouter, Response

from agent_reach.doors.admin import market as operations
from agent_reach.doors.admin.requests import Named
from agent_reach.doors.console.forms import filled
from agent_reach.doors.console.signin import Visitor

router = APIRouter(prefix="/market")


@router.get("")
async def market(visit: Visitor) -> Response:
    market = visit.node.market
    return await visit.page(
        "market", listings=market.listings(visit.actor), subscriptions=market.subscriptions(visit.actor)
    )


@router.post("/listings/{tool}/{action}")
async def offer(visit: Visitor, tool: Named, action: Literal["submit", "withdraw"]) -> Response:
    operation = operations.submit if action == "submit" else operations.withdraw
    await operation(visit.node, visit.actor, tool, visit.form.get("owner") or visit.home)
    return visit.done(action, "market")


@router.post("/reviews/{owner}/{tool}/{verdict}")
async def review(visit: Visitor, owner: Named, tool: Named, verdict: Literal["approve", "decline"]) -> Response:
    await operations.review(visit.node, visit.actor, filled(visit.form, "version", "note"), owner, tool, verdict)
    return visit.done("reviewed", "market")


@router.post("/subscriptions")
async def subscribe(visit: Visitor) -> Response:
    await operations.request(visit.node, visit.actor, filled(visit.form, "owner", "tool", "name", "note"), visit.home)
    return visit.done("requested", "market")


@router.post("/subscriptions/{subscriber}/{name}/{action}")
async def amend(visit: Visitor, subscriber: Named, name: Named, action: Literal["grant", "revoke", "end"]) -> Response:
    if action == "grant":
        await operations.grant(visit.node, visit.actor, filled(visit.form, "quota"), subscriber, name)
    else:
        operation = operations.revoke if action == "revoke" else operations.unsubscribe
        await operation(visit.node, visit.actor, subscriber, name)
    return visit.done("granted" if action == "grant" else "ended", "market")
