"""The live table of a tenant's agents."""

from typing import Any

from agent_reach.catalog.snapshot import Space
from agent_reach.mesh.instances import Instance
from agent_reach.mesh.registry import Registry
from agent_reach.mesh.router import Router


async def overview(space: Space, registry: Registry, router: Router, now: float) -> dict[str, Any]:
    instances: dict[str, list[Instance]] = {name: [] for name in sorted(space.agents)}
    for instance in registry.instances.get(space.tenant.name, {}).values():
        instances.get(instance.agent, []).append(instance)
    items = []
    for name, own in instances.items():
        shown = [_instance(space, one, now) for one in own]
        online = [one for one in shown if one["status"] == "online"]
        items.append(
            {
                "name": name,
                "status": "disabled" if f"agents/{name}" in space.directory.off else "online" if online else "offline",
                "abilities": [one.key for versions in space.offers.get(name, {}).values() for one in versions],
                "running": sum(one["running"] for one in shown),
                "max_concurrent": sum(one["max_concurrent"] for one in online),
                "instances": shown,
            }
        )
    waiting = [
        {
            "dest_agent": route.dest_agent,
            "abilities": route.abilities,
            "constraints": route.constraints,
            "messages": count,
        }
        for route, count in await router.waiting(space.tenant.name)
        if count
    ]
    return {"items": items, "waiting": waiting}


def _instance(space: Space, instance: Instance, now: float) -> dict[str, Any]:
    presence, figures = instance.presence, instance.figures.faded(now)
    return {
        "id": instance.key.partition("/")[2],
        "status": "offline" if isinstance(instance.abilities(space), str) else "online",
        "labels": presence.labels,
        "running": len(instance.busy),
        "max_concurrent": presence.max_concurrent,
        "load": round(max(presence.load, len(instance.busy) / presence.max_concurrent), 2),
        "success_rate": round(figures.success, 3),
        "latency_ms": round(figures.latency * 1000, 1),
        "silent_for": round(max(0, now - presence.seen_at), 1),
    }
