"""Approvals, replays and kill switches."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from agent_reach import Client
from tests.harness.agents import ManualAgent, agent_of
from tests.harness.programs import until
from tests.harness.server import Server
from tests.harness.upstream import Reply


def decide(tenant, answer, action, body=None, **options):
    return tenant.server.admin("POST", f"/calls/{answer.audit_id}/{action}", body, **options)


def test_a_held_call_outlasts_a_crash_and_runs_once_as_it_was_admitted(stores, upstream):
    with Server(**stores) as server, ThreadPoolExecutor() as threads:
        tenant = server.tenant()
        tenant.tool("pay", upstream.url + "/first", "POST", approval="required")
        held = tenant.execute("pay", {"amount": 10})
        assert (held.http, held.status, held.reason) == (202, "awaiting_approval", "approval_required")
        tenant.tool("pay", upstream.url + "/second", "POST", approval="required")
        server.crash()
        server.start()
        assert upstream.seen == []
        path, key = f"/v1/admin/calls/{held.audit_id}/approve", tenant.admin_key()
        statuses = sorted(threads.map(lambda _: server.request("POST", path, key).status_code, range(5)))
        assert (statuses, tenant.read(held.audit_id, 30).status) == ([200] + [409] * 4, "succeeded")
        assert [(seen.target, seen.json) for seen in upstream.seen] == [("/first", {"amount": 10})]


def test_nobody_approves_their_own_call(either, upstream):
    either.tool("pay", upstream.url, "POST", approval="required")
    name = f"ann-{either.name}"
    ann = either.admin_key(name=name)
    for held in (either.execute("pay", key=ann), either.execute("pay", key=either.session(name)["token"])):
        for key, status in (
            (ann, 403),
            (either.key, 403),
            (either.admin_key("read_only"), 403),
            (either.server.tenant().admin_key(), 404),
        ):
            decide(either, held, "approve", key=key, expect=status)
        assert decide(either, held, "approve", {"wait": 30})["status"] == "succeeded"


def test_a_held_call_can_be_denied_cancelled_or_left_to_expire(either, upstream):
    either.tool("pay", upstream.url, "POST", approval="required")
    either.tool("hurry", upstream.url, "POST", approval="required", approval_timeout=0.2)
    denied, cancelled, ignored = either.execute("pay"), either.execute("pay"), either.execute("hurry")
    either.server.cli("calls", "deny", denied.audit_id, "--note", "too much")
    either.request("POST", f"/v1/calls/{cancelled.audit_id}/cancel")
    finals = [either.read(one.audit_id, 30) for one in (denied, cancelled, ignored)]
    assert [(one.status, one.code) for one in finals] == [
        ("cancelled", "denied"),
        ("cancelled", "cancelled"),
        ("expired", "expired"),
    ]
    assert "too much" in finals[0].message
    decide(either, denied, "approve", expect=409)
    assert (upstream.seen, either.calls(needs="approval")) == ([], [])


def test_held_calls_are_bounded(either, upstream):
    either.server.admin("PUT", f"/tenants/{either.name}", {"max_awaiting_approval": 1})
    either.tool("pay", upstream.url, "POST", approval="required")
    held, refused = either.execute("pay"), either.execute("pay")
    decide(either, held, "approve")
    assert (held.http, refused.code, either.execute("pay").http) == (202, "queue_full", 202)


def test_approval_does_not_outrank_a_grant_withdrawn_meanwhile(either, upstream):
    either.tool("pay", upstream.url, "POST", approval="required")
    held = either.execute("pay")
    either.define("apps", "app")
    assert (decide(either, held, "approve", {"wait": 30})["error"]["code"], upstream.seen) == ("forbidden", [])


def test_an_ability_can_need_approval(either):
    either.define("abilities", "work", approval="required")
    agent = ManualAgent(either)
    held = either.send("exactly this", abilities=["work"])
    assert (held.status, agent.collect(0)) == ("awaiting_approval", [])
    decide(either, held, "approve")
    assert agent.beat() and agent.collect()[0]["payload"] == "exactly this"


def test_a_replay_rechecks_permissions_and_is_linked_to_its_original(either, upstream):
    either.define("users", "ann", roles=["staff"])
    either.tool(
        "order", upstream.answer("/x", Reply(504), "placed"), "POST", allow={"roles": ["staff"]}, business_key=["n"]
    )
    unknown = either.execute("order", {"n": 1}, key=either.session("ann")["token"])
    either.define("users", "ann")
    assert (decide(either, unknown, "replay", expect=403)["status"], len(upstream.seen)) == ("rejected", 1)
    either.define("users", "ann", roles=["staff"])
    replayed = decide(either, unknown, "replay", {"wait": 30})
    assert (replayed["output"], replayed["replay_of"], replayed["user_id"]) == ("placed", unknown.audit_id, "ann")
    assert either.record(unknown.audit_id)["events"][-1]["detail"]["audit_id"] == replayed["audit_id"]
    assert upstream.seen[0].headers["idempotency-key"] == upstream.seen[1].headers["idempotency-key"]
    decide(either, unknown, "replay", expect=409)


def test_calls_are_decided_in_bulk(either, upstream):
    either.tool("order", upstream.answer("/x", *[Reply(504)] * 3, "placed"), "POST")
    unknown = [either.execute("order", {"n": number}) for number in range(3)]
    items = either.server.admin(
        "POST", "/calls/resolve", {"audit_ids": [unknown[0].audit_id, "0" * 32], "outcome": "succeeded"}
    )["items"]
    assert [(item["status"], item["error"] and item["error"]["code"]) for item in items] == [
        ("succeeded", None),
        (None, "not_found"),
    ]
    assert len(either.server.cli("calls", "replay", "--all", "--tenant", either.name).splitlines()) == 2
    either.wait_for_calls(3, status="succeeded")
    assert sorted(seen.json["n"] for seen in upstream.seen[3:]) == [1, 2]


@pytest.mark.parametrize("path", ["/tools/slow", "/apps/app", "/users/ann"])
def test_a_kill_switch_cancels_what_runs_and_refuses_what_comes(either, upstream, path):
    either.tool("slow", upstream.url + "/hold", "POST")
    token = either.session("ann")["token"]
    with ThreadPoolExecutor() as threads:
        running = threads.submit(either.execute, "slow", key=token)
        upstream.wait_for()
        either.admin("POST", f"{path}/disable")
        assert running.result().outcome == (409, "cancelled", "interrupted")
    assert either.execute("slow", {"n": 2}, key=token).outcome == (403, "rejected", "forbidden")
    either.admin("POST", f"{path}/enable")
    token = either.session("ann")["token"]
    assert either.execute("slow", key=token).code == "duplicate_call"  # The first may have taken effect.
    upstream.release()
    assert either.execute("slow", {"n": 2}, key=token).status == "succeeded"


@pytest.mark.parametrize("path", ["/abilities/work/disable", "/apps/app/disable", "/agents/a.b.c.v1/disable", "trace"])
async def test_a_kill_switch_reaches_messages(either, path):
    started, stopped = asyncio.Event(), asyncio.Event()

    async def work(payload):
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    async with agent_of(either, "a.b.c.v1", ["work"], work), Client(either.url, key=either.key) as client:
        running = await client.send(1, abilities="work", wait=0)
        await started.wait()
        await asyncio.to_thread(either.admin, "POST", f"/traces/{running.trace_id}/cancel" if path == "trace" else path)
        await asyncio.wait_for(stopped.wait(), 30)
        await asyncio.to_thread(until, lambda: either.record(running.audit_id)["status"] == "cancelled")
