"""The definition of a source: a system that describes its own tools."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from agent_reach.model.policies import Allow, Cache, Mask, TargetRateLimit
from agent_reach.model.shapes import Name, Resource, Seconds, Shape, Text
from agent_reach.model.tools import Retry


class ToolRules(Shape):
    """What a source may state for all its tools. Each key means what it does on a tool."""

    allow: Allow | None = None
    mask: Mask | None = None
    rate_limit: TargetRateLimit | None = None
    timeout: Annotated[float, Field(gt=0, le=86400)] | None = None
    retry: Retry | None = None
    approval: Literal["required", "none"] | None = None
    max_output_bytes: Annotated[int, Field(gt=0, le=256 * 1024 * 1024)] | None = None


class ToolOverrides(ToolRules):
    description: str | None = None
    examples: tuple[str, ...] | None = None
    idempotent: bool | None = None
    business_key: tuple[Text, ...] | None = None
    duplicate_window: Seconds | None = None
    long_running: bool | None = None
    cache: Cache | None = None
    fallback: Name | None = None


class Source(Resource, ToolRules):
    """Its tools are named `SOURCE.NAME`. The adapter that `type` names defines the other keys."""

    model_config = ConfigDict(extra="allow")

    type: Name
    description: str = ""
    include: tuple[Text, ...] = ("*",)
    exclude: tuple[Text, ...] = ()
    on_change: Literal["hold", "accept"] = "hold"
    refresh: Seconds = 300
    tools: dict[Text, ToolOverrides] = Field(default_factory=dict)

    def rules_for(self, tool: str) -> dict[str, Any]:
        """What replaces the pinned definition's keys for one tool, by its name within the source."""
        shared = self.model_dump(mode="json", include=set(ToolRules.model_fields), exclude_none=True)
        own = self.tools[tool].model_dump(mode="json", exclude_none=True) if tool in self.tools else {}
        return shared | own
