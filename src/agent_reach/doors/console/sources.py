"""Sources: import one, see what it offers, and accept its held changes."""

from fastapi import APIRouter, Response

from agent_reach.doors.admin import sources as operations
from agent_reach.doors.admin.requests import Named
from agent_reach.doors.console.definitions import create, described
from agent_reach.doors.console.forms import auth_of, filled, mapping, merged
from agent_reach.doors.console.signin import Visitor

router = APIRouter()


@router.get("/sources")
async def sources(visit: Visitor) -> Response:
    names = sorted(visit.node.catalog.snapshot.space(visit.home).connections)
    return await visit.page("sources", sources=[visit.node.sources.status(visit.home, name) for name in names])


@router.get("/new/sources")
async def new(visit: Visitor) -> Response:
    return await visit.page("new_source", secrets=visit.node.credentials.secrets(visit.actor, visit.home))


@router.post("/import")
async def import_source(visit: Visitor) -> Response:
    form = visit.form
    source = filled(form, "name", "type", "on_change") | auth_of(form)
    if address := form.get("address", "").strip():
        source["spec" if form.get("type") == "openapi" else "url"] = address
    return await create(visit, "sources", merged(source, await mapping(form.get("more", ""), "More settings")))


@router.get("/sources/{name}")
async def source(visit: Visitor, name: Named) -> Response:
    values = await described(visit, "sources", name)
    return await visit.page("source", status=visit.node.sources.status(visit.home, name), **values)


@router.post("/sources/{name}/refresh")
async def refresh(visit: Visitor, name: Named) -> Response:
    await operations.refresh(visit.node, visit.actor, name, visit.home)
    return visit.done("refreshed", "sources", name)


@router.post("/sources/{name}/accept")
async def accept(visit: Visitor, name: Named) -> Response:
    tool = visit.form.get("tool")
    body = {"digest": visit.form.get("digest", ""), "tools": [tool] if tool else []}
    await operations.accept(visit.node, visit.actor, body, name, visit.home)
    return visit.done("accepted", "sources", name)
