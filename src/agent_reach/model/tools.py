"""The definition of a tool."""

from typing import Annotated, Any

from pydantic import ConfigDict, Field

from agent_reach.model.policies import Policy
from agent_reach.model.sandbox import Risk, Sandbox
from agent_reach.model.shapes import Name, Seconds, Shape


class ExecutorConfig(Shape):
    """The base of each adapter's `executor:` block."""

    type: Name


class AnyExecutor(ExecutorConfig):
    """How the tool runs. The adapter that `type` names defines the other keys."""

    model_config = ConfigDict(extra="allow")


class Retry(Shape):
    attempts: Annotated[int, Field(ge=1, le=10)] = 3
    backoff: Seconds = 0.1


class Tool(Policy):
    parameters: dict[str, Any] = Field(default_factory=lambda: {"type": "object"})
    output_schema: dict[str, Any] | None = None
    executor: AnyExecutor
    idempotent: bool | None = None
    timeout: Annotated[float, Field(gt=0, le=86400)] = 30
    retry: Retry = Field(default_factory=Retry)
    fallback: Name | None = None
    risk: Risk | None = None
    sandbox: Sandbox | None = None
