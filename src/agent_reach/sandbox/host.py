"""Starts sandboxes on this host, on a back end that has been seen to enforce what each one asks for."""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from agent_reach.background import Background
from agent_reach.model.errors import ReachError
from agent_reach.model.sandbox import Sandbox
from agent_reach.model.wire import encode
from agent_reach.sandbox.backends.bubblewrap import Bubblewrap
from agent_reach.sandbox.backends.containers import Containers
from agent_reach.sandbox.backends.contract import INSIDE, NEEDS_CGROUPS, Backend, Plan
from agent_reach.sandbox.backends.native import Landlock, PlainProcess
from agent_reach.sandbox.cgroups import Cgroups
from agent_reach.sandbox.inside.warden import clear
from agent_reach.sandbox.installations import system_paths
from agent_reach.sandbox.launch import CannotRun, Launch
from agent_reach.sandbox.process import Process
from agent_reach.sandbox.usage import Census

BACKENDS: dict[str, type[Backend]] = {kind.name: kind for kind in (Bubblewrap, Landlock, Containers, PlainProcess)}
_AUTOMATIC = ("bubblewrap", "landlock")
_PROBE = Sandbox(memory_mb=24)
_POLL_SECONDS = 0.25
_FIXES = {"cpu": NEEDS_CGROUPS, "processes": NEEDS_CGROUPS, "network": "only bubblewrap can grant hosts"}


@dataclass(frozen=True)
class Finding:
    """What a probe showed. `problem` is why the back end cannot be used, with the fix."""

    backend: Backend
    version: str = ""
    problem: str | None = None
    means: dict[str, str] = field(default_factory=dict)

    def objection(self, sandbox: Sandbox) -> str | None:
        for key, fix in _FIXES.items():
            if self.problem is None and getattr(sandbox, key) and key not in self.means:
                return f"it cannot enforce `sandbox.{key}` here; {fix}. Or remove that key."
        return self.problem


async def sandbox_problem() -> str | None:
    """Why this machine cannot sandbox a low-risk Python tool, with the fix, or None if it can."""
    host = Host()
    try:
        await host.backend_for(Sandbox())
    except CannotRun as error:
        return error.why
    finally:
        await host.close()
    return None


def exposure(paths: Sequence[Path], private: Path) -> Path | None:
    """The first of these paths through which a private folder could be read."""
    private = private.resolve()
    return next((p for p in paths if private.is_relative_to(real := p.resolve()) or real.is_relative_to(private)), None)


class Host:
    """Nothing is probed or started until a sandbox is first needed."""

    def __init__(self, data: Path | None = None) -> None:
        self._data = data
        self._background = Background()
        self._findings: dict[str, asyncio.Task[Finding]] = {}
        self._running: set[Process] = set()
        self._cgroups: Cgroups | None = None
        self._warden: subprocess.Popen[bytes] | None = None

    async def start(self, launch: Launch, line_limit: int = 65536) -> Process:
        return await self._start(await self.backend_for(launch.sandbox), launch, line_limit)

    async def backend_for(self, sandbox: Sandbox) -> Backend:
        names = ("container",) if sandbox.image else _AUTOMATIC if sandbox.backend == "auto" else (sandbox.backend,)
        objections = []
        for name in names:
            finding = await self.finding(name)
            if (objection := finding.objection(sandbox)) is None:
                return finding.backend
            objections.append(f"{name}: {objection}")
        raise CannotRun(f"this host has no suitable sandbox. {' '.join(objections)} See `agent-reach doctor`.")

    async def finding(self, name: str) -> Finding:
        if name not in self._findings:
            self._findings[name] = self._background.spawn(self._probe(name), f"probing {name}")
        return await asyncio.shield(self._findings[name])

    async def close(self) -> None:
        await asyncio.gather(*(process.kill() for process in list(self._running)))
        await self._background.stop()
        if self._warden is not None:
            await asyncio.to_thread(self._warden.communicate)

    def _open(self) -> Cgroups:
        if self._cgroups is None:
            self._cgroups = Cgroups()
            command = [sys.executable, "-I", "-S", str(INSIDE / "warden.py")]
            self._warden = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, start_new_session=True)
            self._tell_warden(0, {"cgroups": sorted(set(map(str, self._cgroups.roots.values())))})
            self._background.every(_POLL_SECONDS, self._enforce, "checking the limits of sandboxes")
        return self._cgroups

    async def _start(self, backend: Backend, launch: Launch, line_limit: int = 65536) -> Process:
        plan = Plan()
        try:
            backend.prepare(launch, plan)
            process = Process(launch, backend.name, plan, line_limit)
        except (OSError, ReachError) as error:
            clear(plan.remains)
            if plan.egress is not None:
                await plan.egress.close()
            if isinstance(error, ReachError):
                raise
            raise CannotRun(f"its sandbox did not start: {error}.", "unavailable") from None
        finally:
            for descriptor in plan.descriptors:
                os.close(descriptor)
        self._running.add(process)
        self._tell_warden(process.pid, plan.remains)
        try:
            await process.connect(partial(self._ended, process, plan))
        except BaseException:
            process.stop()
            raise
        return process

    def _ended(self, process: Process, plan: Plan) -> None:
        self._running.discard(process)
        self._tell_warden(process.pid, None)
        if plan.egress is not None:
            self._background.spawn(plan.egress.close(), "closing a sandbox's network")

    def _tell_warden(self, key: int, remains: object) -> None:
        if self._warden is not None and self._warden.stdin is not None:
            with suppress(OSError, ValueError):
                self._warden.stdin.write(encode([key, remains]) + b"\n")

    async def _enforce(self) -> None:
        def enforce(processes: list[Process]) -> None:
            census = Census()
            for process in processes:
                process.enforce(census)

        if self._running:
            await asyncio.to_thread(enforce, list(self._running))

    async def _probe(self, name: str) -> Finding:
        backend = BACKENDS[name](self._open())
        try:
            version = await asyncio.to_thread(backend.check)
            problem = await self._try_out(backend) if name in _AUTOMATIC else None
        except CannotRun as error:
            if error.code == "unavailable":
                del self._findings[name]  # The host was short of something, so the next call asks again.
            return Finding(backend, problem=error.why)
        return Finding(backend, version, problem, {} if problem else backend.means())

    async def _try_out(self, backend: Backend) -> str | None:
        if self._data is not None and (path := exposure(system_paths(), self._data)):
            return f"the data folder is within {path}, which every tool can read. Move it with --data."
        with tempfile.NamedTemporaryFile() as canary, socket.create_server(("127.0.0.1", 0)) as listener:
            Path(canary.name).chmod(0o644)
            facts = (canary.name, os.getpid(), listener.getsockname()[1], _PROBE.memory_mb)
            command = (sys.executable, "-I", "-S", "-c", (INSIDE / "probe.py").read_text(), *map(str, facts))
            process = await self._start(backend, Launch("probe", command, _PROBE))
            try:
                async with asyncio.timeout(60):
                    said, complaint = await asyncio.gather(process.stdout.read(), process.stderr.read())
            except TimeoutError:
                raise CannotRun("its probe gave no answer within a minute.", "unavailable") from None
            finally:
                await process.kill()
        started, *reached = said.decode().split() or [""]
        if started != "started":
            last = complaint.decode(errors="replace").strip().rpartition("\n")[2]
            return f"it did not start ({last}). {backend.advice(last)}".strip()
        return f"a probe found these unprotected: {', '.join(reached)}." if reached else None
