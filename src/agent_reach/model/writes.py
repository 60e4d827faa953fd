"""The guarded writes that rules produce and a live store applies."""

from msgspec import Struct

ANY_VERSION = -1
ABSENT = 0
NEW = -2  # The key holds a fresh id, so a store need not look before it writes.


class Write(Struct, frozen=True, array_like=True, gc=False):
    key: str


class Put(Write, frozen=True, tag="put"):
    """Store a value under the next version, if the record is at the expected one.

    A record is in at most one queue, and joins it only while the queue holds fewer than `cap`. A queue is read
    in order of `rank`; inboxes have no rank and keep the order of arrival.
    """

    value: str
    expect: int = ANY_VERSION
    due: float | None = None
    queue: str | None = None
    rank: float | None = None
    cap: int | None = None


class Drop(Write, frozen=True, tag="drop"):
    expect: int = ANY_VERSION


class Check(Write, frozen=True, tag="check"):
    """Write nothing, but fail the change unless the record is at this version."""

    expect: int = ABSENT


class Count(Write, frozen=True, tag="count"):
    """Add to a counter, unless that would pass `cap`. The count is read as the record's version."""

    by: int
    cap: int | None = None
    due: float | None = None


class Hold(Struct, frozen=True, array_like=True, gc=False):
    """One of at most `cap` places under a key, until a time. Places are not durable: they serve slots and rates."""

    key: str
    cap: int
    until: float
