"""Runs tasks on this host: low-risk functions in workers kept warm, and everything else in a fresh sandbox."""

import time
from typing import Any

from msgspec.structs import replace

from agent_reach.background import Background
from agent_reach.model.errors import ReachError
from agent_reach.sandbox.host import Host
from agent_reach.sandbox.tasks import Task
from agent_reach.sandbox.workers import Worker, run_command

IDLE_SECONDS = 60
IDLE_PER_TENANT = 32
IDLE_IN_ALL = 128


class Pools:
    """Busy workers are bounded by each tenant's `max_concurrent`, so only idle ones are counted here."""

    def __init__(self, host: Host, idle_seconds: float = IDLE_SECONDS) -> None:
        self._host = host
        self._idle_seconds = idle_seconds
        self._background = Background()
        self._by_task: dict[str, list[Worker]] = {}
        self._by_tenant: dict[str, dict[Worker, float]] = {}
        """When each became idle, oldest first."""
        self._idle = 0
        self._reaping = False

    async def run(self, task: Task, arguments: dict[str, Any], seconds: float, notes: dict[str, Any]) -> Any:
        if task.code is None:
            return await self._command(task, arguments, notes)
        worker = self._take(task) or await Worker.start(self._host, task, self._background)
        notes["sandbox"] = worker.process.backend
        try:
            return await worker.call(arguments)
        except ReachError:
            if not worker.reusable:
                await worker.process.kill()
            raise
        finally:
            if worker.reusable:
                self._keep(worker)
            else:
                worker.process.stop()

    async def close(self) -> None:
        for workers in self._by_tenant.values():
            for worker in workers:
                worker.process.stop()
        await self._background.stop()

    async def _command(self, task: Task, arguments: dict[str, Any], notes: dict[str, Any]) -> Any:
        process = await self._host.start(replace(task.launch, arguments=tuple(arguments["words"])))
        notes["sandbox"] = process.backend
        try:
            return await run_command(process, task, arguments["stdin"])
        finally:
            process.stop()

    def _take(self, task: Task) -> Worker | None:
        # The most recent, so that those left over from a burst grow old.
        while workers := self._by_task.get(task.key):
            self._remove(worker := workers[-1])
            if worker.process.returncode is None and worker.process.limit is None:
                return worker
            worker.process.stop()
        return None

    def _keep(self, worker: Worker) -> None:
        self._by_task.setdefault(worker.task.key, []).append(worker)
        own = self._by_tenant.setdefault(worker.task.launch.tenant, {})
        own[worker] = time.monotonic()
        self._idle += 1
        if len(own) > IDLE_PER_TENANT:
            self._retire(next(iter(own)))
        elif self._idle > IDLE_IN_ALL:
            most = max(self._by_tenant.values(), key=len)
            self._retire(next(iter(most)))
        if not self._reaping:
            self._reaping = True
            self._background.every(self._idle_seconds / 10, self._reap, "retiring idle workers")

    def _remove(self, worker: Worker) -> None:
        task = worker.task
        self._by_task[task.key].remove(worker)
        if not self._by_task[task.key]:
            del self._by_task[task.key]
        del self._by_tenant[task.launch.tenant][worker]
        self._idle -= 1

    def _retire(self, worker: Worker) -> None:
        self._remove(worker)
        worker.process.stop()

    async def _reap(self) -> None:
        oldest = time.monotonic() - self._idle_seconds
        for workers in self._by_tenant.values():
            for worker in [one for one, since in workers.items() if since < oldest]:
                self._retire(worker)
