"""Descriptions from which a model cannot tell what a tool does, or cannot tell two tools apart."""

import asyncio
import re
from typing import Any

from agent_reach.catalog.compiler import OPERATOR
from agent_reach.catalog.snapshot import Space
from agent_reach.catalog.targets import Target
from agent_reach.model.identity import Identity
from agent_reach.pipeline.finding import Finder
from agent_reach.search.words import terms

SHOWN = 50
_COMPARED = 2000
_NEARLY = 0.85  # Of the score that a tool gets for its own description.
_EMPTY_WORDS = "tool api data info information thing stuff helper utility function handle process do get call misc"


def everyone_in(space: Space) -> Identity:
    """For searching a tenant's whole catalog, which any of its admins may read. It makes no call."""
    roles = {role for target in space.targets.values() for role in target.gate.roles or ()}
    return Identity(space.tenant.name, OPERATOR, "admin", token_roles=tuple(sorted(roles)))


async def review(space: Space, finder: Finder) -> dict[str, Any]:
    """Worked out once for each state of a tenant's definitions."""
    everyone = everyone_in(space)
    found: dict[str, Any] = space.view(everyone, "wording", lambda _: {})
    if not found:
        targets = space.visible(everyone)
        vague = await asyncio.to_thread(lambda: [(one.name, why) for one in targets if (why := vagueness(one))])
        confused = await _confused(finder, everyone, targets[:_COMPARED])
        found.update(vague=[{"tool": name, "why": why} for name, why in vague[:SHOWN]], confused=confused[:SHOWN])
    return found


def vagueness(target: Target) -> str | None:
    if not target.description.strip():
        return "It has no description."
    said = set(terms(target.description[:2000])) - set(terms(f"{target.name} {_EMPTY_WORDS}"))
    if not said:
        return "Its description says no more than its name."
    properties = target.parameters.get("properties")
    unclear = [
        f"`{name}`"
        for name, schema in (properties.items() if isinstance(properties, dict) else ())
        if isinstance(schema, dict)
        and schema.keys() <= {"type", "title"}
        and re.fullmatch(r".|(arg|param|data|value|input|type|mode|date|time)\d*", name)
        and not re.search(rf"`{re.escape(name)}`", target.description)
    ]
    return f"Nothing says what to give as {', '.join(unclear)}." if unclear else None


async def _confused(finder: Finder, who: Identity, targets: list[Target]) -> list[dict[str, Any]]:
    """Search for each tool by its own description, and see which other comes as high."""
    pairs: dict[tuple[str, ...], float] = {}
    for target in targets:
        await asyncio.sleep(0)  # Calls go between any two searches.
        if not target.description.strip():
            continue
        found = await finder.search(who, target.description[:500], 3)
        scores = {one.name: score for one, score in zip(found.targets, found.scores, strict=True)}
        own = scores.pop(target.name, 0)
        for rival, score in list(scores.items())[:1]:
            if score >= _NEARLY * own:
                pair = tuple(sorted((target.name, rival)))
                pairs[pair] = max(pairs.get(pair, 0), score / max(own, score))
    return [{"tools": pair, "likeness": round(pairs[pair], 2)} for pair in sorted(pairs, key=lambda one: -pairs[one])]
