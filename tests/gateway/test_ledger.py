import asyncio
import json
import time
from contextlib import suppress

import pytest

from agent_reach import CallError, Client
from tests.harness.server import Server


def test_a_record_says_who_for_whom_what_and_when(either, upstream):
    either.tool("tool", upstream.answer("/x", {"temp": 21.5}))
    answer = either.execute("tool", {"city": "杭州\0"}, key=either.session("ann")["token"], turn_id="turn\0one")
    record = either.record(answer.audit_id)
    expected = {
        "tenant": either.name,
        "caller": "app",
        "user_id": "ann",
        "target": "tool",
        "status": "succeeded",
        "parent_id": None,
    }
    expected |= {
        "arguments": {"city": "杭州\0"},
        "output": {"temp": 21.5},
        "trace_id": answer.meta["trace_id"],
        "door": "rest",
    }
    assert record.items() >= expected.items()
    assert (abs(record["started_at"] - time.time()) < 600, record["duration_ms"]) == (True, answer.meta["duration_ms"])
    assert either.record(either.execute("no\0such").audit_id)["target"] == "no\0such"
    assert either.server.admin("GET", f"/traces/{record['trace_id']}")["calls"] == [record]


def test_calls_are_filtered_paged_and_exported(either, upstream):
    either.tool("good", upstream.url)
    either.tool("bad", upstream.url + "/status/400")
    token = either.session("ann")["token"]
    ids = [either.execute("good").audit_id, either.execute("bad", key=token).audit_id]
    between = time.time()
    ids += [either.execute("good", key=token).audit_id, either.execute("missing").audit_id]

    def found(**filters):
        return [ids.index(call["audit_id"]) for call in either.calls(**filters)]

    assert (found(), found(target="good"), found(user_id="ann")) == ([3, 2, 1, 0], [2, 0], [2, 1])
    assert (found(status="failed"), found(error_code="not_found"), found(caller="other")) == ([1], [3], [])
    assert (found(since=between), found(until=between)) == ([3, 2], [1, 0])
    assert found(before=either.admin("GET", "/calls", limit=3)["next"]) == [0]
    exported = either.server.cli("calls", "--export", "--tenant", either.name, "--user", "ann").splitlines()
    assert [json.loads(line) for line in exported] == either.calls(user_id="ann")
    stats = either.admin("GET", "/stats")
    assert (stats["calls"], stats["success_rate"], stats["retry_rate"]) == (4, pytest.approx(2 / 3), 0)


def test_sampling_thins_payloads_but_keeps_records_errors_and_fetchable_results(stores, upstream):
    config = {
        "tenants": [{"name": "kept"}],
        "audit": {"sampling": {"default": 0, "rules": [{"tenant": "kept", "rate": 1}]}},
    }
    with Server(config, **stores) as server:
        tenant = server.tenant()
        tenant.tool("good", upstream.answer("/x", "result"))
        tenant.tool("bad", upstream.url + "/status/400")
        good, bad, later = (
            tenant.execute("good", {"n": 1}),
            tenant.execute("bad", {"n": 2}),
            tenant.execute("good", wait=0),
        )
        assert good.output == tenant.read(later.audit_id, 30).output == "result"
        thinned = tenant.record(good.audit_id)
        assert (thinned["status"], thinned["arguments"], thinned["output"], thinned["payloads_dropped"]) == (
            "succeeded",
            None,
            None,
            True,
        )
        assert (tenant.record(later.audit_id)["output"], tenant.record(bad.audit_id)["arguments"]) == (None, {"n": 2})
        once = [tenant.execute("good", headers={"Idempotency-Key": "k"}).output for _ in range(2)]
        assert once == ["result"] * 2
        tenant.name = "kept"
        tenant.key = tenant.app("app", can_call=["*"])
        tenant.tool("good", upstream.url + "/x")
        assert tenant.record(tenant.execute("good").audit_id)["output"] == "result"


@pytest.fixture(params=["sqlite", "postgresql", "cluster"])
def ledger_stores(request):
    if request.param == "sqlite":
        yield {}
        return
    from tests.harness.programs import Redis

    database = {"AGENT_REACH_DATABASE_URL": request.getfixturevalue("postgres").new_database()}
    with Redis() as redis:
        yield database | ({"AGENT_REACH_REDIS_URL": redis.url} if request.param == "cluster" else {})


async def test_every_answered_call_survives_a_kill(ledger_stores, upstream):
    with Server(**ledger_stores) as server:
        tenant, answered = server.tenant(), {}
        tenant.tool("read", upstream.url)
        tenant.tool("write", upstream.url, "POST")

        async def call_until_cut_off(client, tool):
            with suppress(CallError):
                while True:
                    result = await client.call(tool, {"n": len(answered)})
                    answered[result.audit_id] = result.status
                    if len(answered) == 600:
                        server.process.kill()

        async with Client(server.url, key=tenant.key, websocket=False) as client:
            await asyncio.gather(*(call_until_cut_off(client, tool) for tool in ("read", "write", "missing") * 10))
        server.process.wait()
        server.start()
        recorded = {call["audit_id"]: call["status"] for call in tenant.calls(limit=1000)}
    assert len(answered) >= 600
    assert answered.items() <= recorded.items()


def test_a_trace_is_printed_for_a_person_and_as_text_only(tenant, upstream):
    tenant.tool("tool", upstream.answer("/x", "\x1b[2J[bold]晴"))
    answer = tenant.execute("tool", {"city": "杭州"}, key=tenant.session("ann")["token"])
    printed = tenant.server.cli("trace", answer.audit_id)
    for part in ("for ann", "app → tool v1: succeeded", '{"city": "杭州"}', r"\x1b[2J[bold]晴", answer.audit_id):
        assert part in printed
    assert "There is no trace or call" in tenant.server.cli("trace", "0" * 32, expect=1)
