"""A request for a sandboxed process, and the errors that name its limits."""

from typing import Literal

from msgspec import Struct

from agent_reach.model.errors import Effect, ReachError
from agent_reach.model.sandbox import Sandbox

Limit = Literal["memory", "processes", "scratch"]

MB = 1024 * 1024
DEFAULT_PROCESSES = 256


class Launch(Struct, frozen=True):
    tenant: str
    command: tuple[str, ...]
    sandbox: Sandbox
    environment: dict[str, str] = {}
    secrets: dict[str, str] = {}
    """More variables. These never appear on a command line."""
    arguments: tuple[str, ...] = ()
    """Words that follow the command. A caller chose them, so they have no say in what is mounted."""

    @property
    def processes(self) -> int:
        return self.sandbox.processes or DEFAULT_PROCESSES

    def ended(self, code: str, message: str, detail: str | None = None) -> ReachError:
        """The error for code that stopped before it answered."""
        effect = Effect.UNKNOWN if self.sandbox.has_effects else Effect.ANSWERED
        return ReachError(code, message, effect=effect, detail=detail or None)

    def exceeded(self, limit: Limit, detail: str | None = None) -> ReachError:
        code, what, key = {
            "memory": ("memory_limit", f"{self.sandbox.memory_mb} MB of memory", "memory_mb"),
            "processes": ("process_limit", f"{self.processes} processes and threads", "processes"),
            "scratch": ("scratch_limit", f"{self.sandbox.scratch_mb} MB of scratch space", "scratch_mb"),
        }[limit]
        message = f"The tool was stopped at its limit of {what}. Ask for less, or raise `sandbox.{key}`."
        return self.ended(code, message, detail)


class CannotRun(ReachError):
    def __init__(self, why: str, code: str = "misconfigured") -> None:
        super().__init__(code, f"The tool was not run: {why}", effect=Effect.NONE, retryable=code == "unavailable")
        self.why = why


def bad_arguments(message: str) -> ReachError:
    return ReachError("invalid_arguments", message, effect=Effect.NONE)
