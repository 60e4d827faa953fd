"""The sums equal a recount of the ledger, whatever is written when."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack
from functools import partial
from random import Random

import pytest
from sqlalchemy import func, select

from agent_reach.model.calls import UNFINISHED, Call
from agent_reach.model.errors import Problem
from agent_reach.records.ledger import CallFilter, Ledger, record
from agent_reach.records.retention import apply_retention
from agent_reach.records.schema import corrections, sums
from agent_reach.records.sums import DAY, HOUR
from agent_reach.rules.names import new_audit_id
from agent_reach.settings import Settings
from agent_reach.stores import open_stores

START = 20_000 * DAY
STATUSES = ["succeeded"] * 4 + ["failed", "unknown", "rejected", "running", "awaiting_approval"]


@pytest.fixture(params=["sqlite", "postgresql"])
async def ledger(request, tmp_path):
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None
    async with AsyncExitStack() as stack:
        yield Ledger((await open_stores(Settings.model_construct(data=tmp_path, database_url=url), "node", stack))[0])


def entry(random, audit_id, revision):
    status, fixed = random.choice(STATUSES), Random(audit_id)
    return revision, Call(
        *(audit_id, audit_id, fixed.choice("ab"), fixed.choice(["web", "bot"]), "app", "rest"),
        *(random.choice(["x", "y", "天气"]), int(audit_id[:13], 16) / 1e6, status),
        error=Problem(random.choice(["timeout", "forbidden"]), "") if status in ("failed", "rejected") else None,
        duration_ms=None if status in UNFINISHED else round(random.uniform(0, 900), 2),
        attempts=random.randint(1, 3),
    )


async def check(ledger, random):
    everything = await ledger.all(CallFilter())
    for _ in range(6):
        since, until = sorted(START + random.uniform(-HOUR, 4 * DAY) for _ in range(2))
        since, until = random.choice([(since, until), (since, None), (None, None), (since, since + 900)])
        tenant = random.choice([None, "a"])
        calls = [
            call
            for call in everything
            if (since or 0) <= call.started_at < (until or 1e12) and tenant in (None, call.tenant)
        ]
        ended = [call for call in calls if call.finished and call.status != "rejected"]
        figures = await ledger.figures(CallFilter(tenant, since=since, until=until))
        assert figures["by_status"] == Counter(call.status for call in calls)
        if ended:
            assert figures["success_rate"] == sum(call.status == "succeeded" for call in ended) / len(ended)
            assert figures["retry_rate"] == sum(call.attempts > 1 for call in ended) / len(ended)
            assert figures["mean_latency_ms"] == pytest.approx(sum(call.duration_ms for call in ended) / len(ended))
        assert figures == await ledger.figures(CallFilter(tenant, status=tuple(STATUSES), since=since, until=until))
        for keys, key in {
            ("hour", "error_code"): lambda call: (
                call.started_at // HOUR * HOUR,
                call.error.code if call.error else "",
            ),
            ("day", "target"): lambda call: (call.started_at // DAY * DAY, call.target),
            ("tenant", "caller", "target"): lambda call: (call.tenant, call.caller, call.target),
        }.items():
            found = await ledger.sums.by(keys, since=since, until=until, tenant=tenant)
            assert {name: one.calls for name, one in found.items()} == Counter(map(key, calls))


async def test_late_repeated_changed_and_forgotten_calls_are_all_counted_once(ledger):
    random, ids, revision = Random(1), [], 0

    async def write(entries):
        await ledger.database.write(partial(record, entries=entries))

    for day in range(1, 5):
        now = START + day * DAY - 5000
        for _ in range(2):
            revision += 1
            ids += (new := [new_audit_id(random.uniform(START, now), random) for _ in range(600)])
            entries = [entry(random, one, revision) for one in new + random.sample(ids, 300)]
            batches = [entries[start::8] for start in range(8)]
            await asyncio.gather(
                *map(write, batches), *(ledger.sums.catch_up(now - 9000 * n) for n in range(2)), *map(write, batches)
            )
        await check(ledger, random)
    await apply_retention(ledger, START + 1.5 * DAY)
    await check(ledger, random)
    await ledger.sums.catch_up(START + 5 * DAY)
    await apply_retention(ledger, START + 1.5 * DAY)
    await check(ledger, random)

    def scalar(query):
        return ledger.database.read(lambda connection: connection.scalar(query))

    assert await scalar(select(func.count()).select_from(corrections)) == 0
    summed = await scalar(select(func.sum(sums.c.calls)).where(sums.c.facet == "route", sums.c.span == DAY))
    assert summed == len(await ledger.all(CallFilter()))


async def test_browsing_without_an_index_reaches_every_match(ledger, monkeypatch):
    monkeypatch.setattr("agent_reach.records.ledger._BROWSED", 40)
    random = Random(2)
    entries = [entry(random, new_audit_id(START + number, random), 1) for number in range(300)]
    await ledger.database.write(partial(record, entries=entries))
    for wanted in (CallFilter("a", "web", error_code="timeout"), CallFilter(target="x"), CallFilter("b")):
        found, before = await ledger.browse(wanted, limit=7, before=None)
        while before is not None:
            more, before = await ledger.browse(wanted, limit=7, before=before)
            found += more
        assert found[::-1] == await ledger.all(wanted) != []
