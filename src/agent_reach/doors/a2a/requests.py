"""The parameters of A2A's operations, which are the same in both bindings."""

from datetime import datetime
from typing import Annotated, Any, TypeVar

from msgspec import Meta, Struct, field

from agent_reach.model.a2a import Id, Json, UserMessage, checked

T = TypeVar("T")
Count = Annotated[int, Meta(ge=0)]
_OF_A2A = ("message", "configuration", "parts")  # What other keys hold, such as `data` and `metadata`, is the sender's.


class Configuration(Struct, rename="camel"):
    history_length: Count | None = None
    return_immediately: bool = False
    task_push_notification_config: Any = None


class Send(Struct):
    message: UserMessage
    configuration: Configuration = field(default_factory=Configuration)
    metadata: Json = field(default_factory=dict)


class OneTask(Struct, rename="camel"):
    id: Annotated[str, Meta(min_length=1)]
    history_length: Count | None = None


class Listing(Struct, rename="camel"):
    context_id: Id | None = None
    status: str | None = None
    page_size: Annotated[int, Meta(ge=1, le=100)] = 50
    page_token: Annotated[str, Meta(pattern=r"\A(\d{20}[0-9a-f]{32})?\Z")] = ""
    history_length: Count | None = None
    status_timestamp_after: Annotated[datetime, Meta(tz=True)] | None = None
    include_artifacts: bool = False


def read(params: Json, shape: type[T]) -> T:
    found: T = checked(params, shape, "The request")
    return found


def normalized(value: Any, depth: int = 4) -> Any:
    """Protobuf's JSON lets a field be spelled `task_id` as well as `taskId`, and be null to mean that it is absent."""
    if depth and type(value) is list:
        return [normalized(item, depth - 1) for item in value]
    if depth and type(value) is dict:
        return {
            _camel(key) if "_" in key else key: normalized(item, depth - 1) if key in _OF_A2A else item
            for key, item in value.items()
            if item is not None or (key == "data" and not any(value.get(one) for one in ("text", "raw", "url")))
        }
    return value


def _camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(word.capitalize() for word in rest)
