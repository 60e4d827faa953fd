"""The skills of outside A2A agents. They run as their source's tools, and messages reach them as abilities."""

from typing import Any

from agent_reach.catalog.snapshot import Space
from agent_reach.catalog.targets import Target, ToolTarget
from agent_reach.model.a2a import are_parts
from agent_reach.model.calls import Route
from agent_reach.model.errors import ReachError
from agent_reach.model.identity import Identity

_BESIDE_PARTS = frozenset({"parts", "task", "conversation"})


def skill_for(space: Space, who: Identity, route: Route) -> ToolTarget | None:
    """An ability of our own agents always comes first, so no card can draw away the messages meant for it."""
    if len(route.abilities) != 1 or route.dest_agent is not None or route.constraints:
        return None
    name = route.abilities[0]
    if (target := space.spellings.get(name)) is not None:
        return target if isinstance(target, ToolTarget) and target.skill is not None else None
    found = space.view(who, "skills", _by_id).get(name)
    if not found or space.ability(name) is not None:
        return None
    if len(found) > 1:
        names = ", ".join(one.name for one in found)
        raise ReachError("invalid_request", f"Several agents have the skill {name!r}. Name one in full: {names}.")
    return found[0]


def arguments_of(payload: Any) -> dict[str, Any]:
    """A message's payload, as the arguments of a skill's tool."""
    if type(payload) is dict and payload.keys() <= _BESIDE_PARTS and are_parts(payload.get("parts")):
        return payload
    return {"text" if type(payload) is str else "data": payload}


def _by_id(targets: list[Target]) -> dict[str, list[ToolTarget]]:
    skills: dict[str, list[ToolTarget]] = {}
    for target in targets:
        if isinstance(target, ToolTarget) and target.skill is not None:
            skills.setdefault(target.skill, []).append(target)
    return skills
