"""Finds adapters by their entry points, and loads each only when a tool first needs it."""

from functools import cached_property
from importlib.metadata import EntryPoints, entry_points
from threading import Lock

from agent_reach.adapters.contract import ENTRY_POINTS, Adapter, Services
from agent_reach.model.errors import ReachError, suggest


class Adapters:
    def __init__(self, services: Services) -> None:
        self.services = services
        self._loaded: dict[str, Adapter] = {}
        self._lock = Lock()

    @cached_property
    def _installed(self) -> EntryPoints:
        return entry_points(group=ENTRY_POINTS)

    def __getitem__(self, kind: str) -> Adapter:
        with self._lock:
            if kind not in self._loaded:
                names = sorted(self._installed.names)
                if kind not in names:
                    hint = suggest(kind, names) or f" The installed types are: {', '.join(names)}."
                    raise ReachError("invalid_definition", f"executor.type: no adapter is named {kind!r}.{hint}")
                self._loaded[kind] = self._installed[kind].load()(self.services)
            return self._loaded[kind]

    async def close(self) -> None:
        for adapter in self._loaded.values():
            await adapter.close()
        await self.services.http.close()
