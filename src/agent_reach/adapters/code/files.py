"""The `files` executor: list, read and write below one folder."""

import base64
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec.structs import replace
from pydantic import Field

from agent_reach.adapters.access import Access
from agent_reach.adapters.code.binding import CodeExecutor
from agent_reach.adapters.contract import Adapter, Executor, Invocation, Services
from agent_reach.model.errors import Effect, ReachError
from agent_reach.model.sandbox import Mount, Sandbox
from agent_reach.model.shapes import HostPath
from agent_reach.model.tools import ExecutorConfig, Tool
from agent_reach.rules.schemas import Schema
from agent_reach.sandbox.backends.contract import INSIDE
from agent_reach.sandbox.launch import bad_arguments
from agent_reach.sandbox.tasks import Code

_CODE = Code("/agent-reach", "files.py", "run", {"files.py": (INSIDE / "files.py").read_text()})
_ARGUMENTS = {
    "list": {"after": "To list: the `next` of the page before"},
    "read": {},
    "write": {"content": "To write: the file's whole text", "base64": "To write: its bytes, in place of `content`"},
}


class FilesConfig(ExecutorConfig):
    root: HostPath
    operations: Annotated[tuple[Literal["list", "read", "write"], ...], Field(min_length=1)] = ("list", "read")


class FilesAdapter(Adapter):
    config = FilesConfig

    def bind(self, tool: Tool, config: FilesConfig, access: Access) -> Executor:
        return FilesExecutor(self.services, access, tool, config)


class FilesExecutor(CodeExecutor):
    def __init__(self, services: Services, access: Access, tool: Tool, config: FilesConfig) -> None:
        self._name, self._root, self._operations = tool.name, os.path.normpath(config.root), config.operations
        if services.settings.executor_endpoint is None:
            self._root = str(access.file(config.root).resolve())
            if not Path(self._root).is_dir():
                raise ReachError("invalid_definition", f"executor.root: {config.root} is not a folder")
        self.idempotent = "write" not in config.operations
        self.parameters = _parameters(config.operations)
        self._schema = Schema(self.parameters, "parameters")
        mounts = (Mount(path=self._root, writable=not self.idempotent),)
        sandbox = (tool.sandbox or Sandbox()).model_copy(update={"mounts": mounts})
        super().__init__(services, access, tool, (), sandbox=sandbox)
        self.task = replace(self.task, code=_CODE)

    async def run(self, call: Invocation) -> Any:
        fixed = {"root": self._root, "max_bytes": self.task.max_output_bytes}
        result = await self._run(call, self._request(call) | fixed)
        if "refused" in result:
            code, message = result["refused"]
            raise ReachError(code, message, effect=Effect.NONE)
        return result

    def preview(self, call: Invocation) -> dict[str, Any]:
        return {name: value for name, value in self._request(call).items() if value} | self._grants()

    def _request(self, call: Invocation) -> dict[str, Any]:
        given = call.arguments
        if not self._schema.accepts(given):  # The tool's own `parameters` may be wider.
            raise bad_arguments(self._schema.refusal(self._name, given).message)
        request = {"operation": self._operations[0], "path": ".", "content": "", "base64": "", "after": ""} | given
        if "\0" in request["path"]:
            raise bad_arguments("A path cannot contain a NUL character.")
        if request["operation"] == "write" and ("content" in given) == ("base64" in given):
            raise bad_arguments("To write, give either `content` or `base64`.")
        try:
            base64.b64decode(request["base64"], validate=True)
        except ValueError:
            raise bad_arguments("`base64` is not valid base64.") from None
        return request


def _parameters(operations: tuple[str, ...]) -> dict[str, Any]:
    properties: dict[str, Any] = {
        "operation": {"type": "string", "enum": list(operations)},
        "path": {"type": "string", "maxLength": 4096, "description": "Relative to the tool's folder, which is `.`"},
    }
    for operation in operations:
        properties |= {name: {"type": "string", "description": text} for name, text in _ARGUMENTS[operation].items()}
    required = ["operation"] * (len(operations) > 1) + ["path"] * ("list" not in operations)
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
