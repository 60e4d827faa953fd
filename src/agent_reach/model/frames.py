"""The agent protocol. Over HTTP each frame is a request body; over the WebSocket frames travel in JSON arrays."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct, field

from agent_reach.model.bodies import Label
from agent_reach.model.calls import Reply
from agent_reach.model.errors import Problem
from agent_reach.model.wire import NULL

Token = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.-]{1,128}\Z")]
Attempt = tuple[str, int]  # An audit id and an attempt number.


class Offer(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One ability, as an instance declares it."""

    name: Token
    version: Token = "1"
    description: Annotated[str, Meta(max_length=10_000)] = ""
    input_schema: dict[str, Any] | None = None
    output_schema: dict[str, Any] | None = None
    idempotent: bool = False
    examples: Annotated[tuple[str, ...], Meta(max_length=50)] = ()


class Frame(Struct, tag_field="op", forbid_unknown_fields=True, omit_defaults=True, gc=False):
    pass


class Register(Frame, tag="register"):
    abilities: Annotated[list[Offer], Meta(min_length=1, max_length=256)]
    agent: Label | None = None  # If stated, it must be the key's agent.
    instance: Token | None = None  # Stating the earlier id again keeps the work in hand.
    description: Annotated[str, Meta(max_length=10_000)] = ""
    labels: Annotated[dict[Label, str | int | float | bool], Meta(max_length=64)] = field(default_factory=dict)
    max_concurrent: Annotated[int, Meta(ge=1, le=10_000)] = 8
    holding: list[Attempt] | None = None  # With `instance`: every delivery received and not yet confirmed.


class Heartbeat(Frame, tag="heartbeat"):
    load: Annotated[float, Meta(ge=0, le=1)] = 0
    working: list[Attempt] = field(default_factory=list)  # Their leases are renewed.
    draining: bool = False


class Ack(Frame, tag="ack"):
    """The end of one delivery: an output, an error, or a handing back of what never started."""

    audit_id: str
    attempt: int
    output: Raw = field(default_factory=lambda: NULL)
    error: Problem | None = None
    unstarted: bool = False


class Unregister(Frame, tag="unregister"):
    pass


class Ask(Frame, tag="ask"):
    """A REST request carried by the WebSocket, where many share one write."""

    id: int
    route: Literal["execute", "messages", "wait"]
    body: Raw
    token: str | None = None  # Instead of the connection's credential.
    key: str | None = None  # The idempotency key.


class WaitBody(Struct, gc=False):
    audit_id: Label
    wait: Annotated[float, Meta(ge=0, le=300)]


class Registered(Frame, tag="registered"):
    agent: str
    instance: str
    heartbeat_every: float


class Delivery(Frame, tag="deliver"):
    audit_id: str
    attempt: int
    ability: str  # `name@version`, as this instance declared it.
    payload: Raw
    token: str  # The bearer credential for calls made on this message's behalf.
    trace_id: str
    caller: str
    deadline: float
    timeout: float
    hop: int = 1
    user_id: str | None = None
    msg_id: str | None = None


class Confirmed(Frame, tag="confirmed"):
    """These acknowledgements need not be sent again. The `late` ones were for deliveries that had been replaced."""

    acks: list[Attempt]
    late: list[Attempt] = field(default_factory=list)


class Cancel(Frame, tag="cancel"):
    """These deliveries are no longer wanted. Stop them, then acknowledge."""

    deliveries: list[Attempt]


class Answer(Frame, tag="answer"):
    id: int
    reply: Reply


class Refused(Frame, tag="error"):
    error: Problem


Inbound = Register | Heartbeat | Ack | Unregister | Ask
Outbound = Registered | Delivery | Confirmed | Cancel | Answer | Refused
