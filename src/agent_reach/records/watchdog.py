"""Notices that a store is away or hung, so that calls are refused at once instead of each waiting for it."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from agent_reach.background import Background
from agent_reach.model.errors import Effect, ReachError

log = logging.getLogger(__name__)

_STEP = 0.25
_PATIENCE = 10  # Steps. Counting them, and not seconds, keeps this node's own pauses from being blamed on the store.


class Watchdog:
    def __init__(self, store: str, probe: Callable[[], Coroutine[Any, Any, None]], abandon: Callable[[], None]) -> None:
        """`probe` raises `ReachError` if the store is unfit. `abandon` fails whatever still waits for it."""
        self._store = store
        self._probe = probe
        self._abandon = abandon
        self._fault: str | None = None
        self._background = Background()

    def start(self) -> None:
        self._background.every(_STEP, self._look, f"watching {self._store}")

    async def stop(self) -> None:
        await self._background.stop()

    def check(self) -> None:
        if self._fault is not None:
            raise ReachError("unavailable", self._fault, retry_after=1, effect=Effect.NONE)

    async def _look(self) -> None:
        probe = self._background.spawn(self._verdict(), f"probing {self._store}")
        for _ in range(_PATIENCE):
            if (await asyncio.wait([probe], timeout=_STEP))[0]:
                return self._conclude(probe.result())
        self._conclude(f"{self._store} is unavailable: it does not answer.")
        probe.cancel()
        self._abandon()
        await asyncio.wait([probe], timeout=1)
        return None

    async def _verdict(self) -> str | None:
        try:
            await self._probe()
        except ReachError as error:
            return error.message
        return None

    def _conclude(self, fault: str | None) -> None:
        if fault is not None and self._fault is None:
            log.error("%s", fault)
        elif fault is None and self._fault is not None:
            log.info("%s is back", self._store)
        self._fault = fault
