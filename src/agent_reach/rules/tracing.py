"""W3C trace context. A call's span id is the end of its audit id, so no id needs storing or looking up."""

import re

_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-((?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2})(-.*)?")
NO_PARENT = "0" * 16


def caller_context(header: object) -> str | None:
    """A caller's `traceparent` in version 00's form. One that is malformed is ignored, as the standard says."""
    found = _TRACEPARENT.fullmatch(header.strip()) if isinstance(header, str) else None
    return None if found is None else f"00-{found[1]}"


def new_context(audit_id: str) -> str:
    return f"00-{audit_id}-{NO_PARENT}-01"


def span_id(audit_id: str) -> str:
    return audit_id[16:]


def onward(context: str, audit_id: str) -> str:
    """The `traceparent` for whatever a call sends on."""
    return f"{context[:36]}{span_id(audit_id)}{context[52:]}"
