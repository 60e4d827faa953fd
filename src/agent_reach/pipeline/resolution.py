"""From the name or the route in a request to its target."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from agent_reach.catalog.snapshot import Space
from agent_reach.catalog.targets import AbilityTarget, Target
from agent_reach.model.calls import Route
from agent_reach.model.definitions import Ability
from agent_reach.model.errors import ReachError, suggest
from agent_reach.model.identity import Identity
from agent_reach.rules.access import Gate
from agent_reach.rules.matching import Handler, of_version

_MAX_REMEMBERED = 4096


class Destination(Struct, frozen=True):
    target: AbilityTarget
    abilities: tuple[str, ...]  # With aliases replaced by canonical names.
    handlers: Sequence[Handler]  # Those declared so far that could be given the message.


def resolve_name(space: Space, who: Identity, name: str) -> Target:
    target = space.spellings.get(name) or space.ability(name)
    if target is None:
        hint = suggest(name, (one.name for one in space.visible(who))) or " List the tools that you may call."
        raise ReachError("not_found", f"There is no tool {name!r}.{hint}")
    return target


def resolve_route(space: Space, who: Identity, route: Route) -> tuple[Destination, Route]:
    key = (route.dest_agent, route.abilities)
    destination: Destination | None = space.routes.get(key)
    if destination is None:
        if len(space.routes) > _MAX_REMEMBERED:
            space.routes.clear()
        destination = space.routes[key] = _destination(space, who, *key)
    if destination.abilities != route.abilities:
        route = replace(route, abilities=destination.abilities)
    return destination, route


def reachable_abilities(space: Space, who: Identity, agent: str | None) -> dict[Target, str | None]:
    """What an intent may choose from, each with the agent that a message must name to be granted, if any."""
    reachable: dict[Target, str | None] = {}
    for target in space.targets.values():
        if isinstance(target, AbilityTarget):
            servers = [
                name for name, one in space.agents.items() if agent in (None, name) and one.may_serve(target.gate)
            ]
            servers.sort(key=lambda name: (name not in target.offered, name))
            for name in (agent, *servers) if servers else ():
                if space.directory.denial(who, target.gate, name) is None:
                    reachable[target] = name
                    break
        elif agent is None and target.skill is not None and space.directory.denial(who, target.gate) is None:
            reachable[target] = None
    return reachable


def gate_for(space: Space, who: Identity, target: Target, route: Route) -> Gate:
    """Until its agent has declared a handler, a message may wait on a grant for any that it could declare."""
    if not route.abilities and target.gate.switch not in space.directory.off:
        for name in sorted(space.agents[target.name].may_declare.literals):
            ability = space.ability(name)
            if ability is not None and space.directory.denial(who, ability.gate) is None:
                return ability.gate
    return target.gate


def _destination(space: Space, who: Identity, agent: str | None, abilities: tuple[str, ...]) -> Destination:
    if agent is None and not abilities:
        raise ReachError("invalid_request", "Say where the message goes: give `abilities`, `dest_agent` or `intent`.")
    if agent is not None and agent not in space.agents:
        hint = suggest(agent, (name for name in space.agents if _may_reach(space, who, name)))
        raise ReachError("not_found", f"There is no agent {agent!r}.{hint}")
    if agent is not None and not abilities:
        abilities = _only_ability(space, who, agent)
        if not abilities:
            # It has never registered, so its handler is found, and checked, once it does.
            unbound = AbilityTarget(Ability.model_construct(name=agent), Gate("agents", agent, None), None, {})
            unbound.masker = space.every_mask
            return Destination(unbound, (), ())

    servers = list(space.agents.values()) if agent is None else [space.agents[agent]]
    targets: list[AbilityTarget] = []
    names: list[str] = []
    for ability in abilities:
        name, at, version = ability.partition("@")
        target = space.ability(name)
        servers = [one for one in servers if target is not None and one.may_serve(target.gate)]
        if target is None or not servers:
            known = (one.name for one in space.visible(who) if isinstance(one, AbilityTarget) and one is not target)
            together = f" together with {', '.join(names)}" if names and target else ""
            subject = "No agent is defined that may" if agent is None else f"{agent} may not"
            raise ReachError("not_found", f"{subject} serve {name!r}{together}.{suggest(name, known)}")
        targets.append(target)
        names.append(target.name + at + version)
    handlers = targets[0].handlers if agent is None else targets[0].offered.get(agent, ())
    return Destination(targets[0], tuple(names), of_version(handlers, names[0].partition("@")[2]))


def _only_ability(space: Space, who: Identity, agent: str) -> tuple[str, ...]:
    declared = sorted(space.offers.get(agent, ()))
    if len(declared) > 1:
        if not _may_reach(space, who, agent):
            space.directory.check_grant(who, Gate("agents", agent, None))
        raise ReachError(
            "invalid_request", f"{agent} has several handlers. Name one in `abilities`: {', '.join(declared)}."
        )
    allowed = space.agents[agent].may_declare
    return tuple(declared or (allowed.literals if len(allowed.literals) == 1 and not allowed.has_wildcards else ()))


def _may_reach(space: Space, who: Identity, agent: str) -> bool:
    gates = [Gate("agents", agent, None), *(space.targets[name].gate for name in space.offers.get(agent, ()))]
    return any(space.directory.denial(who, gate) is None for gate in gates)
