"""Finding, among what a caller may call, whatever fits some words."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from agent_reach.catalog.catalog import Catalog
from agent_reach.catalog.snapshot import Space
from agent_reach.catalog.targets import AbilityTarget, Target
from agent_reach.model.errors import ReachError
from agent_reach.model.identity import Identity
from agent_reach.search.entries import Entry

if TYPE_CHECKING:
    from agent_reach.search.index import Index
    from agent_reach.search.ranking import Ranker

MAX_QUERY_CHARS = 6000


@dataclass(frozen=True)
class Shelf:
    """One tenant's index, as of one snapshot."""

    space: Space
    index: "Index"
    keys: Mapping[Target, bytes]
    entries: Mapping[bytes, Entry]


@dataclass
class Scope:
    """What some callers may see. It lives as long as its snapshot, and gets a ranker when first searched."""

    targets: Sequence[Target]
    ranker: "Ranker | None" = None

    def __len__(self) -> int:
        return len(self.targets)


class Finder:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._shelves: dict[str, Shelf] = {}
        self._locks: dict[str, asyncio.Lock] = {}

    async def find(self, who: Identity, query: str, limit: int) -> list[Target]:
        """The best first. `who` already has its user, if any: roles decide what may be seen."""
        if len(query) > MAX_QUERY_CHARS:
            raise ReachError("too_large", f"A query may have {MAX_QUERY_CHARS:,} characters at most. Shorten it.")
        space = self._catalog.snapshot.space(who.tenant)
        space.directory.check_identity(who)
        scope = space.view(who, "search", Scope)
        if scope.ranker is None:
            async with self._locks.setdefault(who.tenant, asyncio.Lock()):
                await asyncio.to_thread(self._prepare, space, scope)
        assert scope.ranker is not None
        return [scope.targets[hit.position] for hit in scope.ranker.rank(query, limit)]

    def _prepare(self, space: Space, scope: Scope) -> None:
        # Imported here, off the event loop: NumPy would be a tenth of the server's start-up time.
        from agent_reach.search.index import Index
        from agent_reach.search.ranking import Ranker

        shelf = self._shelves.get(space.tenant.name) or Shelf(space, Index(), {}, {})
        if shelf.space is not space or not shelf.keys:
            keys, entries = {}, {}
            for target in space.targets.values():
                key = shelf.keys.get(target)
                entry = _entry(space, target) if key is None else shelf.entries[key]
                keys[target] = key = key or entry.key
                entries[key] = entry
            shelf = self._shelves[space.tenant.name] = Shelf(space, shelf.index.holding(entries), keys, entries)
        scope.ranker = scope.ranker or Ranker(shelf.index, [shelf.keys[target] for target in scope.targets])


def _entry(space: Space, target: Target) -> Entry:
    agents = target.offered if isinstance(target, AbilityTarget) else ()
    context = tuple(space.agents[agent].definition.description for agent in sorted(agents))
    return Entry((target.name, *target.gate.aliases), target.description, target.examples, target.parameters, context)
