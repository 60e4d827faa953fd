"""The request bodies of the REST door, which the WebSocket and the SDK share."""

from typing import Annotated, Any

from msgspec import Meta, Struct

MAX_WAIT = 300
MAX_TTL = 7 * 86400

Label = Annotated[str, Meta(min_length=1, max_length=256)]
Wait = Annotated[float, Meta(ge=0, le=MAX_WAIT)]


class ExecuteBody(Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """Call a tool, or an agent's ability as a tool. `params` is another name for `arguments`."""

    tool: Label
    arguments: dict[str, Any] | None = None
    params: dict[str, Any] | None = None
    session_id: Label | None = None
    user_id: Label | None = None
    turn_id: Label | None = None
    wait: Wait | None = None


class MessageBody(Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """Send a message to the agent with this id, with these abilities, or that fits this intent."""

    payload: Any
    dest_agent: Label | None = None
    abilities: Annotated[tuple[Label, ...], Meta(max_length=16)] | None = None
    intent: Annotated[str, Meta(min_length=1, max_length=2000)] | None = None
    constraints: Annotated[dict[Label, str | int | float | bool | list[str]], Meta(max_length=16)] | None = None
    msg_id: Label | None = None
    priority: Annotated[int, Meta(ge=-100, le=100)] = 0
    session_id: Label | None = None
    user_id: Label | None = None
    turn_id: Label | None = None
    timeout: Annotated[float, Meta(ge=0.1, le=86400)] = 30
    ttl: Annotated[float, Meta(gt=0, le=MAX_TTL)] = 3600
    wait: Wait = 30


class SessionBody(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """Bind the calling app to a user: one that it may act for, or one that `user_token` proves."""

    user_id: Label | None = None
    session_id: Label | None = None
    user_token: str | None = None


class SessionGrant(Struct, frozen=True):
    session_id: str
    token: str
    expires_at: float
