"""What an adapter for a kind of source implements."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from msgspec import Struct, field

from agent_reach.adapters.access import Access
from agent_reach.adapters.contract import Executor, Services
from agent_reach.model.shapes import Shape
from agent_reach.model.sources import Source
from agent_reach.model.tools import Tool

ENTRY_POINTS = "agent_reach.sources"


class Found(Struct, frozen=True):
    """One tool, as its source describes it. All of this is pinned, so it must be JSON and hold no credential."""

    name: str  # Within the source.
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=lambda: {"type": "object"})
    output_schema: dict[str, Any] | None = None
    idempotent: bool = False
    detail: dict[str, Any] = field(default_factory=dict)  # Whatever `executor` will need to call it.
    listed: bool = True  # False for one that only a door calls, such as reading an MCP resource.


class Findings(Struct, frozen=True):
    tools: list[Found]
    skipped: dict[str, str] = field(default_factory=dict)  # What could not become a tool, and why.
    filtered: bool = False  # The adapter has applied `include` and `exclude` itself, knowing more than names.


class Connection(ABC):
    """One version of one source's definition."""

    changed: bool = False
    """Set it when the source says that its tools have changed, to have them looked at soon."""

    @abstractmethod
    async def discover(self) -> Findings:
        """Ask what the source offers now. Raise `ReachError`, `retryable` if it is merely out of reach.

        Work that takes the processor for long belongs in a thread.
        """

    @abstractmethod
    def executor(self, tool: Tool, detail: dict[str, Any]) -> Executor:
        """Prepare to run a pinned tool, from what was pinned alone. This runs off the event loop, and does no I/O."""

    def keep(self) -> None:  # noqa: B027 - most sources hold nothing open.
        """Called every second for as long as this is the source's definition, and the source is enabled."""

    def watch(self) -> None:  # noqa: B027 - most sources tell of no changes.
        """Start listening for the source's notices of change, because a client waits for them."""

    def printed(self) -> list[str]:
        """The latest lines from a source that is a process, without credentials."""
        return []


class SourceAdapter(ABC):
    """One `type` of source. A server makes one of each, when a source first needs it; pools belong here."""

    config: ClassVar[type[Shape]]
    """The keys of a source's definition that are this type's own."""

    def __init__(self, services: Services) -> None:
        self.services = services

    @abstractmethod
    def connect(self, source: Source, config: Any, access: Access) -> Connection:
        """Check a definition, as `Adapter.bind` does, and under the same rules: it opens nothing.

        A connection is dropped without notice when its definition changes, so what it opens later must live in a
        pool of the adapter's that closes what is idle.
        """

    async def close(self) -> None:  # noqa: B027 - most adapters hold nothing.
        """Release pools and processes, as the server stops."""
