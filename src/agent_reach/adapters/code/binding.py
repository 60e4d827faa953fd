"""What the three kinds of code tool share: their grants, and the pools that run them."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field

from agent_reach.adapters.access import Access
from agent_reach.adapters.code.spawning import Program, SharedHost
from agent_reach.adapters.contract import Executor, Invocation, Services
from agent_reach.model.sandbox import Sandbox, SecretSource, Word
from agent_reach.model.shapes import EnvName
from agent_reach.model.tools import ExecutorConfig, Tool
from agent_reach.sandbox.pools import Pools
from agent_reach.sandbox.tasks import Runner, Task


class CodeConfig(ExecutorConfig):
    env: dict[EnvName, Word] = Field(default_factory=dict)
    secrets: dict[EnvName, SecretSource] = Field(default_factory=dict)


class LocalPools(Pools):
    def __init__(self, services: Services) -> None:
        super().__init__(services.part(SharedHost))


class CodeExecutor(Executor):
    def __init__(
        self,
        services: Services,
        access: Access,
        tool: Tool,
        command: Sequence[str],
        config: CodeConfig | None = None,
        sandbox: Sandbox | None = None,
    ) -> None:
        self.upstream = f"tool:{tool.name}"
        elsewhere = services.settings.executor_endpoint is not None
        launch = Program(
            services, access, command, sandbox or tool.sandbox, origin=self.upstream, elsewhere=elsewhere,
            env=config.env if config else None, secrets=config.secrets if config else None,
        ).launch  # fmt: skip
        writes = any(mount.writable for mount in launch.sandbox.mounts)
        self.task = Task(tool.name, launch, tool.max_output_bytes, warm=tool.risk == "low" if tool.risk else not writes)
        self._runner: Runner
        if elsewhere:
            from agent_reach.adapters.code.remote import RemotePools

            self._runner = services.part(RemotePools)
        else:
            self._runner = services.part(LocalPools)

    async def _run(self, call: Invocation, arguments: dict[str, Any]) -> Any:
        if self.task.launch.sandbox.backend == "process":
            call.notes["isolated"] = False
        return await self._runner.run(self.task, arguments, call.timeout, call.notes)

    def _grants(self) -> dict[str, Any]:
        launch = self.task.launch
        return {
            "sandbox": launch.sandbox.model_dump(mode="json", exclude_none=True),
            "secrets": sorted(launch.secrets),
            "risk": "low" if self.task.warm else "high",
        }
