"""Any node serves any request, and limits hold across them."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest
from redis import Redis as RedisClient

from agent_reach import Agent, Client
from tests.cluster.nodes import frozen, nodes, through, variables
from tests.cluster.relay import Relay
from tests.harness.agents import ManualAgent
from tests.harness.programs import Redis, until


@pytest.fixture(scope="module")
def three(postgres):
    """They start, migrate an empty database and load the same file, all at the same moment."""
    config = {"users": [{"name": "from_the_file"}]}
    with Redis() as redis, nodes(3, config, **variables(postgres.new_database(), redis.url)) as servers:
        yield servers


@pytest.fixture
def views(three):
    return [through(server, tenant) for tenant in [three[0].tenant()] for server in three]


def settle(views):
    """Wait until every node has the definitions made so far."""
    key = views[0].app(f"marker{time.monotonic_ns()}")
    until(lambda: all(view.request("GET", "/v1/tools", key=key).status_code == 200 for view in views))


def at_once(views, count, work):
    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(lambda number: work(views[number % len(views)], number), range(count)))


def test_nodes_that_start_together_load_their_file_once(three):
    for server in three:
        assert len(server.admin("GET", "/users/from_the_file/versions")["items"]) == 1


def test_a_session_an_approval_and_a_wait_each_use_another_node(views, upstream):
    a, b, c = views
    a.tool("refund", upstream.url + "/refund", "POST", approval="required")
    settle(views)
    token = a.session("ann")["token"]
    held = b.execute("refund", key=token)
    assert held.status == "awaiting_approval"
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(a.read, held.audit_id, 20, token)
        c.admin("POST", f"/calls/{held.audit_id}/approve", {})
        assert waiting.result().status == "succeeded"
    assert len(upstream.seen) == 1
    assert b.record(held.audit_id)["user_id"] == "ann"


def test_one_idempotency_key_on_every_node_runs_once(views, upstream):
    views[0].tool("order", upstream.url + "/slow/0.1", "POST")
    settle(views)
    answers = at_once(views, 12, lambda view, _: view.execute("order", headers={"Idempotency-Key": "k"}))
    assert {(one.status, one.audit_id) for one in answers} == {("succeeded", answers[0].audit_id)}
    assert len(upstream.seen) == 1


def test_rates_quotas_and_slots_hold_across_nodes(views, upstream):
    a = views[0]
    a.server.admin("PUT", f"/tenants/{a.name}", {"max_concurrent": 5})
    a.tool("rated", upstream.url + "/slow/0.05", rate_limit={"per_minute": 7})
    a.tool("rationed", upstream.url + "/slow/0.05", rate_limit={"per_day": 13})
    settle(views)
    for tool, allowed in (("rated", 7), ("rationed", 13)):
        answers = at_once(views, 24, lambda view, _, tool=tool: view.execute(tool))
        assert sorted(one.http for one in answers) == [200] * allowed + [429] * (24 - allowed)
    assert upstream.most_at_once <= 4


def test_a_turn_has_one_budget_on_all_nodes(views, upstream):
    views[0].tool("read", upstream.url + "/slow/0.05")
    settle(views)
    left = [view.execute("read", turn_id="t").meta["budget_remaining_ms"] for view in views]
    assert left[0] - 50 > left[1] > left[2] + 50


def test_max_concurrent_holds_and_each_message_is_handed_over_once(views):
    agent = ManualAgent(views[0], max_concurrent=3)
    settle(views)
    sent = at_once(views, 30, lambda view, number: view.send(number, abilities=["work"], wait=0))
    seen = []
    while len(seen) < len(sent):
        agent.tenant = views[len(seen) % 3]
        held = agent.collect() + agent.collect(wait=0)
        assert len(held) <= 3
        agent.beat(*held)
        for delivery in held:
            agent.tenant = views[delivery["payload"] % 3]
            seen.append(delivery["payload"])
            assert agent.ack(delivery, output=1)["confirmed"]
    assert sorted(seen) == list(range(30))
    assert {views[1].read(one.audit_id).meta["attempts"] for one in sent} == {1}


def test_finished_work_leaves_nothing_in_redis(views, upstream):
    a = views[0]
    a.tool("order", upstream.url, "POST")
    agent = ManualAgent(a)
    settle(views)
    for view in views:
        assert view.execute("order").status == "succeeded"
        view.send(1, abilities=["work"], wait=0)
        agent.ack(*agent.collect(), output=2)
    agent.unregister()
    assert [call["status"] for call in a.calls()] == ["succeeded"] * 6
    with RedisClient.from_url(a.server.environment["AGENT_REACH_REDIS_URL"]) as redis:
        outbox = f"reach:{{{a.name}}}:outbox"
        until(lambda: redis.keys(f"*{a.name}*") == [outbox.encode()])
        assert redis.xlen(outbox) == 0


def test_a_cancel_reaches_the_node_that_runs_the_call(views, upstream):
    views[0].tool("hold", upstream.url + "/hold")
    running = views[0].execute("hold", wait=0)
    upstream.wait_for()
    settle(views)
    views[1].request("POST", f"/v1/calls/{running.audit_id}/cancel")
    assert views[2].read(running.audit_id, wait=10).status == "cancelled"


def test_a_revocation_holds_on_every_node_within_a_second_even_one_that_missed_it(views, upstream):
    a, _, c = views
    a.tool("read", upstream.url)
    key, token = a.app("doomed", can_call=["*"]), a.session("ann")["token"]
    a.define("users", "ann")
    settle(views)
    assert {view.execute("read", key=one).http for view in views for one in (key, token)} == {200}
    with frozen(c.server):
        a.admin("DELETE", f"/apps/doomed/keys/{a.admin('GET', '/apps/doomed/keys')['items'][0]['id']}")
        a.admin("POST", "/users/ann/disable")
        time.sleep(1)
    for view in reversed(views):
        assert view.execute("read", key=key).http == 401
        assert view.execute("read", key=token).http == 403


async def test_a_registration_that_a_node_reads_late_does_not_repeat_newer_work(views):
    a, b, _ = views
    key = a.agent_key("a.b.c.v1", abilities=["work"])
    settle(views)
    register = [{"op": "register", "instance": "i", "abilities": [{"name": "work"}], "holding": []}]
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}"}) as http:
        abandoned = await http.ws_connect(a.url + "/v1/agents/socket")
        current = await http.ws_connect(b.url + "/v1/agents/socket")
        await current.send_json(register)
        await current.receive()
        sent = b.send(1, abilities=["work"], wait=0)
        assert b"deliver" in (await current.receive()).data
        await abandoned.send_json(register)
        await abandoned.receive()
        assert "rerouting" not in [event["kind"] for event in b.record(sent.audit_id)["events"]]


async def test_traffic_is_normal_within_15_seconds_of_a_kill(three, views, upstream):
    """The dead node held the agent's connection, every slot of an upstream, and calls in flight."""
    a, b, _ = views
    a.tool("read", upstream.url + "/hold")
    a.tool("order", upstream.url + "/hold", "POST")
    with Relay(*(server.port for server in three)) as front:
        agent = Agent("a.b.c.v1", url=front.url, key=a.agent_key("a.b.c.v1", abilities=["work"]))
        agent.ability("work")(lambda payload: payload)
        settle(views)
        async with agent, Client(b.url, key=a.key) as client:
            order, *reads = [a.execute(tool, wait=0) for tool in ("order", *["read"] * 7)]
            upstream.wait_for(8)
            a.server.crash()
            upstream.release()
            try:
                async with asyncio.timeout(15):
                    assert (await client.send(1, abilities=["work"])).output == 1
                    assert (await client.call("read")).status == "succeeded"
                    assert {(await client.wait(one.audit_id)).status for one in reads} == {"succeeded"}
                    assert (await client.wait(order.audit_id)).status == "unknown"
            finally:
                a.server.start()
    assert [seen.method for seen in upstream.seen].count("POST") == 1
