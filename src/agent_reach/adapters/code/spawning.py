"""Long-lived sandboxed programs, for adapters that talk to one over its standard streams.

    program = Program(services, access, config.command, config.sandbox, env=config.env, secrets=config.secrets,
                      origin=f"source:{source.name}")      # In `bind` or `connect`: checks, and starts nothing.
    process = await program.start()
    process.stdin, process.stdout, process.stderr          # asyncio streams; read both outputs.
    await process.wait()                                   # The exit status. `process.failure(stderr)` says why.
    await process.kill()                                   # The whole tree. Call it in the end, whatever happened.

Declare the keys with `Command`, `Sandbox`, `Word` and `SecretSource` from `agent_reach.model.sandbox`. The program
sees its own interpreter, venv and node_modules, and its script; anything else, such as a browser, is a mount. It
cannot make namespaces, so Chromium needs `--no-sandbox`. With `network: ["127.0.0.1:PORT"]` it reaches that port.
"""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from agent_reach.adapters.access import Access
from agent_reach.adapters.contract import Services
from agent_reach.model.errors import ReachError
from agent_reach.model.sandbox import Sandbox, SecretSource, host_and_port
from agent_reach.model.wire import MAX_FRAME_BYTES
from agent_reach.sandbox.host import Host, exposure
from agent_reach.sandbox.installations import installation_of
from agent_reach.sandbox.launch import CannotRun, Launch
from agent_reach.sandbox.process import Process

__all__ = ["Process", "Program", "SharedHost"]


class SharedHost(Host):
    def __init__(self, services: Services) -> None:
        super().__init__(services.settings.data)


class Program:
    def __init__(
        self,
        services: Services,
        access: Access,
        command: Sequence[str],
        sandbox: Sandbox | None = None,
        *,
        origin: str,
        env: Mapping[str, str] | None = None,
        secrets: Mapping[str, SecretSource] | None = None,
        elsewhere: bool = False,
    ) -> None:
        """`origin` is what a stored secret must be bound to. With `elsewhere`, paths are another host's."""
        access.operator_only("code to run")
        sandbox = sandbox or Sandbox()
        for entry in sandbox.network:
            access.host(host_and_port(entry)[0].removeprefix("*."))
        mounts = [mount.model_copy(update={"path": os.path.normpath(mount.path)}) for mount in sandbox.mounts]
        _check_paths(tuple(command), sandbox, access, services.settings.data, elsewhere)
        values = {name: access.credential(one.key_env, one.secret, origin) for name, one in (secrets or {}).items()}
        sandbox = sandbox.model_copy(update={"mounts": tuple(mounts)})
        self.launch = Launch(access.tenant, tuple(command), sandbox, dict(env or {}), values)
        self._host = services.part(SharedHost)

    async def start(self, line_limit: int = MAX_FRAME_BYTES) -> Process:
        """Raises `ReachError`, with no effect, if this host cannot enforce the sandbox.

        `line_limit` bounds `stdout.readline()`. Put `process.backend` in the call's notes as `sandbox`.
        """
        return await self._host.start(self.launch, line_limit)


def _check_paths(command: tuple[str, ...], sandbox: Sandbox, access: Access, data: Path, elsewhere: bool) -> None:
    visible = [Path(mount.path) if elsewhere else access.file(mount.path) for mount in sandbox.mounts]
    if sandbox.image is None and not elsewhere:
        try:
            visible += installation_of(command or (sys.executable,)).paths
        except CannotRun as error:
            raise ReachError("invalid_definition", error.why.rstrip(".")) from None
    if path := exposure(visible, data):
        raise ReachError(
            "invalid_definition",
            f"{path} would show the server's data folder to the code. Name a narrower folder, or move --data",
        )
