"""The rules that a tool and an ability can both carry."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from agent_reach.model.shapes import Resource, Seconds, Shape, Text


class Allow(Shape):
    """Narrows who may call, beyond each caller's `can_call`."""

    apps: tuple[Text, ...] | None = None
    roles: tuple[Text, ...] | None = None


class Mask(Shape):
    """What to hide in replies and in the ledger."""

    fields: tuple[Text, ...] = ()
    patterns: tuple[Literal["email", "phone", "card", "national_id"], ...] = ()
    regexes: tuple[Text, ...] = ()


class RateLimit(Shape):
    per_second: Annotated[int, Field(gt=0, le=1_000_000)] | None = None
    per_minute: Annotated[int, Field(gt=0, le=1_000_000)] | None = None
    per_day: PositiveInt | None = None


class TargetRateLimit(RateLimit):
    """For all callers together, and for each app or user by itself."""

    each_app: RateLimit | None = None
    each_user: RateLimit | None = None


class Cache(Shape):
    ttl: Seconds = 60


class Policy(Resource):
    description: Annotated[str, Field(max_length=100_000)] = ""
    examples: tuple[str, ...] = ()
    allow: Allow | None = None
    mask: Mask | None = None
    rate_limit: TargetRateLimit | None = None
    approval: Literal["required", "none"] = "none"
    approval_timeout: Seconds = 86400
    business_key: tuple[Text, ...] = ()
    duplicate_window: Seconds = 3600
    long_running: bool = False
    cache: Cache | None = None
    max_output_bytes: Annotated[int, Field(gt=0, le=256 * 1024 * 1024)] = 4 * 1024 * 1024
