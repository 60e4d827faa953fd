"""One version of one tool, in the form that a pool runs and that travels to the executor service."""

import hashlib
from functools import cached_property
from typing import Any, Protocol

import msgspec
from msgspec import Struct

from agent_reach.model.sandbox import Sandbox
from agent_reach.sandbox.launch import Launch

_encode = msgspec.json.Encoder(enc_hook=Sandbox.dump).encode


class Code(Struct, frozen=True):
    folder: str
    file: str
    function: str
    sources: dict[str, str]
    """By path within the folder."""


class Task(Struct, frozen=True, dict=True):
    """With `code`, the launch's command is a Python interpreter, or empty for the host's own."""

    tool: str
    launch: Launch
    max_output_bytes: int
    code: Code | None = None
    warm: bool = False
    exit_codes: tuple[int, ...] = (0,)

    @cached_property
    def text(self) -> bytes:
        return _encode(self)

    @cached_property
    def key(self) -> str:
        """Tasks share workers only if they are the same in everything: tenant, tool, code, grants and secrets."""
        return hashlib.sha256(self.text).hexdigest()


TASK = msgspec.json.Decoder(Task, dec_hook=lambda _, fields: Sandbox.model_validate(fields))


class Runner(Protocol):
    async def run(self, task: Task, arguments: dict[str, Any], seconds: float, notes: dict[str, Any]) -> Any:
        """A function gets the arguments as keywords. A command's are `words` and `stdin`."""
