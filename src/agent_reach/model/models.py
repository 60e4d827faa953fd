"""The definition of a model: a name that callers use, and the servers that answer to it."""

from typing import Annotated, Any

from pydantic import Field, PositiveInt

from agent_reach.model.policies import Allow, TargetRateLimit
from agent_reach.model.shapes import Resource


class Model(Resource):
    description: str = ""
    upstreams: Annotated[tuple[dict[str, Any], ...], Field(min_length=1, max_length=32)]
    """OpenAI-compatible servers, in the order in which they are tried. The adapter defines their keys."""
    allow: Allow | None = None
    rate_limit: TargetRateLimit | None = None
    timeout: Annotated[float, Field(gt=0, le=86400)] = 600
    max_concurrent: PositiveInt = 256
    max_output_bytes: Annotated[int, Field(gt=0, le=256 * 1024 * 1024)] = 4 * 1024 * 1024
