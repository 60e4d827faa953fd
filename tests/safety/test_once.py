"""Side effects happen once."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent_reach import CallError, Client
from tests.harness.agents import agent_of
from tests.harness.programs import until
from tests.harness.server import Server
from tests.harness.upstream import Reply


def keyed(key):
    return {"Idempotency-Key": key}


async def test_fifty_requests_with_one_key_make_one_effect(either, upstream):
    either.tool("order", upstream.url + "/slow/0.2", "POST")
    async with Client(either.url, key=either.key, websocket=False) as client:
        results = await asyncio.gather(*(client.call("order", {"n": 1}, idempotency_key="k") for _ in range(50)))
    assert {(result.status, result.audit_id) for result in results} == {("succeeded", results[0].audit_id)}
    assert len(upstream.seen) == 1


def test_a_repeat_gets_the_stored_outcome_errors_included_but_not_a_refusal(either, upstream):
    either.tool(
        "order", upstream.answer("/x", Reply(400, text="no stock"), "fine"), "POST", parameters={"required": ["n"]}
    )
    assert either.execute("order", {}, headers=keyed("k")).http == 422
    first, repeat = (either.execute("order", {"n": 1, "m": 2.0}, headers=keyed(key)) for key in ("k", '"k"'))
    reordered = either.execute("order", {"m": 2, "n": 1}, headers=keyed("k"))
    assert (first.http, first.body, first.body) == (502, repeat.body, reordered.body)
    assert either.execute("order", {"n": 2}, headers=keyed("k")).outcome == (422, "rejected", "idempotency_mismatch")
    assert len(upstream.seen) == 1


def test_keys_of_different_callers_users_and_tools_never_collide(either, upstream):
    other_tenant = either.server.tenant()
    for tenant in (either, other_tenant):
        tenant.tool("order", upstream.url, "POST")
    keys = [
        either.key,
        either.app("other", can_call=["*"]),
        either.session("ann")["token"],
        either.session("bob")["token"],
        other_tenant.key,
    ]
    assert len({either.execute("order", key=key, headers=keyed("same")).audit_id for key in keys}) == 5
    sent = {seen.headers["idempotency-key"] for seen in upstream.seen}
    assert (len(sent), "same" in sent) == (5, False)


def test_after_an_unknown_the_same_arguments_are_refused_until_a_person_resolves_it(either, upstream):
    either.tool("email", upstream.url + "/hold", "POST", timeout=0.5)
    first = either.execute("email", {"to": "a", "body": {"x": 1, "y": 2}})
    repeat = either.execute("email", {"body": {"y": 2, "x": 1}, "to": "a"}, headers=keyed("a new key"))
    assert (first.status, repeat.outcome, first.audit_id in repeat.message) == (
        "unknown",
        (409, "rejected", "duplicate_call"),
        True,
    )
    assert len(upstream.seen) == 1
    upstream.release()
    either.tool("email", upstream.url, "POST")
    assert either.execute("email", {"to": "b"}).status == "succeeded"
    assert (
        either.execute("email", {"to": "a", "body": {"x": 1, "y": 2}}, key=either.session("ann")["token"]).status
        == "succeeded"
    )
    either.server.cli("calls", "resolve", first.audit_id, "--outcome", "failed", "--note", "not in the sent folder")
    assert either.record(first.audit_id)["events"][-1]["detail"]["by"] == "operator"
    assert [either.execute("email", {"to": "a", "body": {"x": 1, "y": 2}}).status for _ in range(2)] == [
        "succeeded"
    ] * 2


def test_the_guard_lapses_after_its_window(either, upstream):
    either.tool("email", upstream.answer("/x", Reply(504), "sent"), "POST", duplicate_window=0.5)
    assert either.execute("email").status == "unknown"
    until(lambda: either.execute("email").status == "succeeded")
    assert len(upstream.seen) == 2


def test_a_business_key_catches_a_reworded_repeat(either, upstream):
    either.tool("refund", upstream.url + "/hold", "POST", business_key=["order.id"])
    first = either.execute("refund", {"order": {"id": 7}, "why": "broken"}, wait=0)
    while_running = either.execute("refund", {"order": {"id": 7}, "why": "it was broken"})
    upstream.release()
    assert either.read(first.audit_id, 30).status == "succeeded"
    afterwards = either.execute("refund", {"order": {"id": 7}, "why": "damaged"})
    assert {(one.code, first.audit_id in one.message) for one in (while_running, afterwards)} == {
        ("duplicate_call", True)
    }
    assert (either.execute("refund", {"order": {"id": 8}}).status, len(upstream.seen)) == ("succeeded", 2)


def test_an_action_that_failed_may_be_tried_again(either, upstream):
    either.tool("refund", upstream.answer("/x", Reply(400), "done"), "POST", business_key=["id"])
    assert [either.execute("refund", {"id": 7}).status for _ in range(3)] == ["failed", "succeeded", "rejected"]


async def test_a_business_key_holds_for_abilities_too(either):
    either.define("abilities", "ship", business_key=["order"])
    shipped = []
    async with (
        agent_of(either, "a.b.c.v1", ["ship"], lambda payload: shipped.append(payload)),
        Client(either.url, key=either.key) as client,
    ):
        sends = [client.send({"order": 1, "note": number}, abilities="ship") for number in range(5)]
        results = await asyncio.gather(*sends, client.call("ship", {"order": 1}))
    assert (sorted(result.status for result in results), len(shipped)) == (["rejected"] * 5 + ["succeeded"], 1)


def test_reads_are_retried_with_the_same_key_and_honour_retry_after(either, upstream):
    either.tool("read", upstream.answer("/x", Reply(503), Reply(429, headers={"Retry-After": "1"}), "ok"))
    answer = either.execute("read", headers=keyed("k"))
    delays = [
        event["detail"]["delay"]
        for event in either.record(answer.audit_id)["events"]
        if event["kind"] == "retry_backoff"
    ]
    assert (answer.output, answer.meta["attempts"], delays[1]) == ("ok", 3, 1)
    assert len({seen.headers["idempotency-key"] for seen in upstream.seen}) == 1
    either.tool("later", upstream.answer("/y", Reply(429, headers={"Retry-After": "120"})))
    gave_up = either.execute("later")
    assert (gave_up.meta["attempts"], gave_up.response.headers["retry-after"]) == (1, "120")


def test_an_upstreams_tools_share_a_retry_budget(stores, upstream):
    with Server({"limits": {"retries_per_minute": 3}}, **stores) as server:
        tenant = server.tenant()
        for name in "ab":
            tenant.tool(name, upstream.url + "/status/503", retry={"backoff": 0.001})
        assert [tenant.execute(name).meta["attempts"] for name in "aba"] == [3, 2, 1]


def test_a_crash_mid_call_leaves_unknown_one_effect_and_no_leaked_slot(stores, upstream):
    with Server(**stores) as server, ThreadPoolExecutor() as threads:
        tenant = server.tenant(max_concurrent=2)
        tenant.tool("order", upstream.url + "/hold", "POST")
        tenant.tool("report", upstream.url + "/report")
        cut_off = threads.submit(tenant.execute, "order", {"n": 1}, headers=keyed("k"))
        upstream.wait_for()
        queued = tenant.execute("report", wait=0)
        server.crash()
        assert cut_off.exception() is not None
        server.start()
        repeat = tenant.execute("order", {"n": 1}, headers=keyed("k"))
        assert (repeat.outcome, "Do not repeat" in repeat.message) == ((504, "unknown", "server_stopped"), True)
        assert tenant.execute("order", {"n": 1}).code == "duplicate_call"
        assert tenant.read(queued.audit_id, 30).status == tenant.execute("report").status == "succeeded"
        assert [seen.method for seen in upstream.seen].count("POST") == 1


def test_with_the_ledger_unwritable_no_write_goes_out_and_all_recovers(upstream):
    with Server() as server, ThreadPoolExecutor() as threads:
        tenant = server.tenant()
        tenant.tool("order", upstream.url + "/hold", "POST")
        under_way = threads.submit(tenant.execute, "order", {"n": 0})
        upstream.wait_for()
        blocker = sqlite3.connect(server.data / "agent-reach.db")
        blocker.execute("BEGIN EXCLUSIVE")
        upstream.release()
        refused = tenant.execute("order", {"n": 1})
        assert (refused.outcome, "The ledger is unavailable" in refused.message) == (
            (503, "rejected", "unavailable"),
            True,
        )
        assert (len(upstream.seen), server.http.get("/readyz").status_code) == (1, 503)
        assert under_way.result().status == "unknown"
        blocker.close()
        assert tenant.execute("order", {"n": 1}).status == "succeeded"
        assert tenant.read(under_way.result().audit_id, 30).status == "succeeded"


@pytest.mark.parametrize("websocket", [True, False])
async def test_the_client_never_resends_by_itself(upstream, websocket):
    with Server() as server:
        tenant = server.tenant()
        tenant.tool("order", upstream.url + "/hold", "POST")
        async with Client(server.url, key=tenant.key, websocket=websocket) as client:
            call = asyncio.create_task(client.call("order"))
            await asyncio.to_thread(upstream.wait_for)
            server.crash()
            with pytest.raises(CallError, match="may have run"):
                await call


def test_a_cache_miss_behind_an_identical_one_keeps_its_own_wait(tenant, upstream):
    tenant.tool("report", f"{upstream.url}/hold", cache={"ttl": 60})
    with ThreadPoolExecutor() as pool:
        first = pool.submit(tenant.execute, "report")
        upstream.wait_for()
        second = tenant.execute("report", wait=0)
        upstream.release()
    assert (first.result().http, second.http) == (200, 202)
    assert tenant.read(second.audit_id, wait=30).status == "succeeded"


def test_a_cache_miss_does_not_share_a_timeout_from_another_callers_budget(upstream):
    with Server({"turn_budget": 2}) as server, ThreadPoolExecutor() as pool:
        tenant = server.tenant()
        tenant.tool("report", f"{upstream.url}/hold", cache={"ttl": 60})
        hurried = pool.submit(tenant.execute, "report", turn_id="turn")
        upstream.wait_for()
        patient = pool.submit(tenant.execute, "report")
        assert hurried.result().code == "timeout"
        upstream.release()
        assert patient.result().status == "succeeded"
