"""From one state of a job to the next, as guarded writes."""

from agent_reach.model.jobs import WAITING, Job
from agent_reach.model.writes import NEW, Count, Drop, Put, Write
from agent_reach.rules.claims import claim_writes

JOB = "call/"
WAITING_COUNT = "count/waiting"
HELD_COUNT = "count/held"


def rank(job: Job) -> float:
    """Higher priorities come first, and within one the earlier message."""
    priority = job.route.priority if job.route else 0
    return job.call.started_at - priority * 1e9


def writes_for(before: Job | None, after: Job, value: str | None, now: float, cap: int | None) -> list[Write]:
    """`value` is the job as stored, or None if it needs no live record. `cap` bounds the queue that it joins."""
    key = JOB + after.call.audit_id
    waits = after.queue is not None and after.queue.startswith(WAITING)
    waited = before is not None and before.queue is not None and before.queue.startswith(WAITING)
    writes: list[Write] = []
    if value is not None:
        expect = after.version or NEW
        if waits:
            writes.append(Put(key, value, expect, after.due, after.queue, rank(after)))
        else:
            writes.append(Put(key, value, expect, after.due, after.queue, None, cap if after.queue else None))
    elif after.version:
        writes.append(Drop(key, after.version))
    if waits != waited:
        # One bound covers all of a tenant's waiting queues, however many routes its senders invent.
        writes.append(Count(WAITING_COUNT, 1, cap) if waits else Count(WAITING_COUNT, -1))
    held = after.call.needs == "approval"
    if held != (before is not None and before.call.needs == "approval"):
        writes.append(Count(HELD_COUNT, 1, cap) if held else Count(HELD_COUNT, -1))
    if after.claims is not None and (before is None or not before.call.finished):
        # A twin that ends unknown must not keep a running call from being renewed or cancelled.
        starting = before is None or before.call.attempts != after.call.attempts
        writes += claim_writes(after, after.claims, now, starting=starting)
    return writes
