"""A seeded month of calls, written straight into a server's database."""

from functools import partial
from itertools import accumulate, islice
from random import Random

from msgspec import Raw

from agent_reach.model.calls import Call, Event
from agent_reach.model.errors import Problem
from agent_reach.records.ledger import Ledger, record
from agent_reach.rules.names import new_audit_id

MONTH = 30 * 86400
_OUTCOMES = [
    ("failed", Problem("upstream_error", "The upstream answered HTTP 503.", True)),
    ("failed", Problem("timeout", "No answer came within 30 s.", True)),
    ("rejected", Problem("rate_limited", "Too many calls. Wait a second.", True)),
]


def month_of_calls(count, now, routes):
    """`routes` are tenant, caller and tool; the earlier are the busier. One call in twenty goes wrong."""
    random, weights = Random(count), list(accumulate(1 / (rank + 1) for rank in range(len(routes))))
    for number in range(count):
        at = now - MONTH * (1 - (number + random.random()) / count)
        audit_id, (tenant, caller, tool) = new_audit_id(at, random), random.choices(routes, cum_weights=weights)[0]
        status, error = random.choice(_OUTCOMES) if random.random() < 0.05 else ("succeeded", None)
        took = round(random.lognormvariate(4, 0.6), 2)
        call = Call(
            *(audit_id, audit_id, tenant, caller, "app", "mcp", tool, at, status),
            user_id=f"user_{random.randrange(500)}",
            tool_version=1,
            arguments=Raw(b'{"city":"Hangzhou"}'),
            output=Raw(b"null" if error else b'{"temp":21.5,"sky":"clear"}'),
            error=error,
            duration_ms=took,
            attempts=1 + (random.random() < 0.03),
            events=(Event(at, "attempt"), Event(at + took / 1000, status)),
        )
        yield 1, call


async def fill(database, count, now, routes):
    entries = month_of_calls(count, now, routes)
    while batch := list(islice(entries, 10_000)):
        await database.write(partial(record, entries=batch))
    await Ledger(database).sums.catch_up(now)
