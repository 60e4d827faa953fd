import asyncio
import time

from agent_reach import Client
from tests.harness.agents import ManualAgent, agent_of
from tests.harness.programs import until
from tests.harness.server import Server

NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


def kinds(tenant, audit_id):
    return [event["kind"] for event in tenant.record(audit_id)["events"]]


def test_with_no_receiver_a_message_waits_and_its_sender_is_told_at_once(either):
    either.agent_key("a.b.manual.v1", abilities=["work"])
    sent = either.send({"n": 2**70}, dest_agent="a.b.manual.v1", wait=300)
    assert (sent.http, sent.status, sent.reason) == (202, "queued", "target_offline")
    agent = ManualAgent(either)
    (delivery,) = agent.collect()
    assert (delivery["payload"], delivery["ability"], either.record(sent.audit_id)["status"]) == (
        {"n": 2**70},
        "work@1",
        "running",
    )
    agent.ack(delivery, output="done")
    assert (either.read(sent.audit_id, 30).http, either.read(sent.audit_id).output) == (200, "done")


async def test_a_forty_second_handler_runs_once(embedded_server, cluster_server):
    async def on(tenant, timeout):
        starts = []

        async def slow(payload):
            starts.append(payload)
            await asyncio.sleep(40)
            return "done"

        agent = agent_of(tenant, "a.b.c.v1", ["work"], slow, idempotent=True)
        async with agent, Client(tenant.url, key=tenant.key) as client:
            result = await client.send(1, abilities="work", timeout=timeout, wait=120)
        return result.output, result.meta.attempts, starts

    # Together, as each only sleeps.
    runs = [on(server.tenant(), timeout) for server in (embedded_server, cluster_server) for timeout in (None, 5)]
    assert await asyncio.gather(*runs) == [("done", 1, [1])] * 4


def test_silence_ends_a_message_as_unknown_and_a_late_answer_cannot_change_that(either):
    agent = ManualAgent(either)
    sent = either.send(1, abilities=["work"], timeout=1, wait=0)
    (delivery,) = agent.collect()
    final = either.read(sent.audit_id, 30)
    assert (final.status, "Do not repeat" in final.message) == ("unknown", True)
    agent.register(instance=agent.instance)
    assert agent.ack(delivery, output="late")["late"] == [[sent.audit_id, 1]]
    assert (either.read(sent.audit_id).status, kinds(either, sent.audit_id)[-1], agent.collect(0)) == (
        "unknown",
        "late_answer",
        [],
    )
    assert either.send(1, abilities=["work"]).code == "duplicate_call"


def test_an_idempotent_message_is_retried_and_only_the_current_attempt_counts(either):
    agent = ManualAgent(either, idempotent=True)
    sent = either.send(1, abilities=["work"], timeout=1.5, wait=0)
    (first,) = agent.collect()
    (second,) = until(lambda: agent.beat() and agent.collect(0.2))
    agent.ack(first, output="from the replaced attempt")
    assert either.request("GET", "/v1/tools", key=first["token"]).status_code == 401
    agent.ack(second, output="current")
    final = either.read(sent.audit_id, 30)
    assert (final.output, final.meta["attempts"]) == ("current", 2)


def test_an_exhausted_message_is_a_dead_letter_that_can_be_replayed(either):
    agent = ManualAgent(either, idempotent=True)
    sent = either.send({"n": 1}, abilities=["work"], wait=0)
    for _ in range(4):
        (delivery,) = until(lambda: agent.beat() and agent.collect(0.5))
        agent.ack(delivery, error={"code": "busy", "message": "try later", "retryable": True})
    final = either.read(sent.audit_id, 30)
    assert (final.status, final.code, final.meta["attempts"]) == ("failed", "max_retry_exceeded", 4)
    delays = [
        event["detail"]["delay"] for event in either.record(sent.audit_id)["events"] if event["kind"] == "retry_backoff"
    ]
    assert all(0.79 * base <= delay <= 1.21 * base for delay, base in zip(delays, (0.1, 0.2, 0.3), strict=True))
    assert [call["audit_id"] for call in either.calls(needs="resolution")] == [sent.audit_id]
    agent.beat()
    again = either.server.admin("POST", f"/calls/{sent.audit_id}/replay")
    assert (again["replay_of"], agent.collect()[0]["payload"], either.calls(needs="resolution")) == (
        sent.audit_id,
        {"n": 1},
        [],
    )


def test_a_handlers_own_error_is_failed_and_not_retried(either):
    agent = ManualAgent(either)
    sent = either.send(1, abilities=["work"], wait=0)
    agent.ack(agent.collect()[0], error={"code": "busy", "message": "no such document", "retryable": True})
    final = either.read(sent.audit_id, 30)
    assert (final.status, final.code, "no such document" in final.message) == ("failed", "agent_error", True)


def test_a_message_that_nobody_takes_expires_as_a_dead_letter(either):
    either.agent_key("a.b.c.v1", abilities=["work"])
    final = either.read(either.send(1, abilities=["work"], ttl=0.2).audit_id, 30)
    assert (final.status, either.record(final.audit_id)["needs"]) == ("expired", "resolution")


def test_what_never_started_is_rerouted_even_if_not_idempotent(either):
    first = ManualAgent(either, "a.b.first.v1")
    handed_back, never_arrived = (
        either.send(name, abilities=["work"], wait=0) for name in ("handed back", "never arrived")
    )
    first.ack(first.collect()[0], unstarted=True)
    first.register(instance=first.instance, holding=[])
    uncollected = either.send("left in the inbox", abilities=["work"], wait=0)
    second, seen = ManualAgent(either, "a.b.second.v1"), []

    def collect():  # Meanwhile the first falls silent.
        for delivery in second.beat() and second.collect(0.2):
            seen.append(delivery["payload"])
            second.ack(delivery)
        return len(seen) == 3

    until(collect, 30)
    finals = [either.read(one.audit_id, 30) for one in (handed_back, never_arrived, uncollected)]
    assert {(final.status, final.meta["agent"], final.meta["attempts"]) for final in finals} == {
        ("succeeded", "a.b.second.v1", 1)
    }


def test_a_silent_instance_goes_offline(either):
    agent = ManualAgent(either)
    until(lambda: either.admin("GET", "/registry")["items"][0]["status"] == "offline", 30)
    assert either.request("POST", f"/v1/agents/{agent.instance}/heartbeat", key=agent.key).status_code == 404
    assert either.send(1, abilities=["work"]).reason == "no_matched_agent"


async def test_a_repeated_msg_id_gets_the_first_result(either):
    runs = []
    agent = agent_of(either, "a.b.c.v1", ["work"], lambda payload: runs.append(payload) or len(runs))
    async with agent, Client(either.url, key=either.key) as client:
        results = await asyncio.gather(*(client.send("x", abilities="work", msg_id="m1") for _ in range(30)))
        results.append(await client.send("x", abilities="work", msg_id="m1"))
        other = await client.send("y", abilities="work", msg_id="m1")
    assert ({(result.audit_id, result.output) for result in results}, runs) == ({(results[0].audit_id, 1)}, ["x"])
    assert other.error.code == "idempotency_mismatch"


def test_a_repeat_is_known_although_its_agent_has_registered_meanwhile(tenant):
    key = tenant.agent_key("a.b.c.v1", abilities=["*"])
    first = tenant.send(1, dest_agent="a.b.c.v1", msg_id="m1")
    tenant.request("POST", "/v1/agents/register", {"abilities": [{"name": "work"}]}, key)
    assert tenant.send(1, dest_agent="a.b.c.v1", msg_id="m1", wait=0).audit_id == first.audit_id


def test_payloads_and_replies_are_validated(either):
    agent = ManualAgent(either, input_schema=NUMBER, output_schema=NUMBER)
    refused = either.send({"n": "one"}, abilities=["work"])
    assert (refused.outcome, 'n: the value is not of type "integer"' in refused.message) == (
        (422, "rejected", "invalid_arguments"),
        True,
    )
    sent = either.send({"n": 1}, abilities=["work"], wait=0)
    agent.ack(agent.collect()[0], output={"m": 1})
    assert either.read(sent.audit_id, 30).code == "invalid_output"
    agent.unregister()
    assert either.send({}, abilities=["work"]).code == "invalid_arguments"


def test_a_payload_sent_before_any_schema_was_known_is_validated_on_delivery(either):
    either.agent_key("a.b.manual.v1", abilities=["work"])
    sent = either.send("not a number", abilities=["work"])
    agent = ManualAgent(either, input_schema=NUMBER)
    assert (either.read(sent.audit_id, 30).code, agent.collect(0)) == ("invalid_arguments", [])


def test_queues_are_bounded(either):
    either.server.admin("PUT", f"/tenants/{either.name}", {"max_waiting_messages": 2})
    either.agent_key("a.b.c.v1", abilities=["work"])
    answers = [either.send(number, abilities=["work"], constraints={"n": number}) for number in range(3)]
    assert [answer.http for answer in answers] == [202, 202, 429]
    assert (answers[2].code, answers[2].response.headers["retry-after"]) == ("queue_full", "5")
    either.request("POST", f"/v1/calls/{answers[0].audit_id}/cancel")
    assert either.send(3, abilities=["work"]).http == 202


def test_a_revocation_reaches_waiting_messages(either):
    either.agent_key("a.b.manual.v1", abilities=["work"])
    key = either.app("sender", can_call=["work"])
    waiting = either.send(1, abilities=["work"], key=key)
    either.define("apps", "sender")
    agent = ManualAgent(either)
    assert (either.read(waiting.audit_id, 30, key).code, agent.collect(0)) == ("forbidden", [])
    in_inbox = either.send(2, abilities=["work"], wait=0)
    either.admin("POST", "/apps/app/keys/rotate")
    assert (agent.collect(0), either.record(in_inbox.audit_id)["status"]) == ([], "rejected")


def test_an_agent_declares_only_what_it_may_and_answers_only_its_own(tenant):
    agent, other = ManualAgent(tenant), ManualAgent(tenant, "a.b.other.v1", "other")
    for key, declaration, status in (
        (agent.key, {"abilities": [{"name": "other"}]}, 403),
        (agent.key, {"abilities": [{"name": "work"}], "agent": "a.b.other.v1"}, 403),
        (agent.key, {"abilities": [{"name": "work", "input_schema": {"type": 5}}]}, 422),
        (agent.key, {"abilities": [{"name": "work"}, {"name": "work"}]}, 409),
        (tenant.key, {"abilities": [{"name": "work"}]}, 403),
    ):
        assert tenant.request("POST", "/v1/agents/register", declaration, key).status_code == status
    sent = tenant.send(1, abilities=["work"], wait=0)
    (delivery,) = agent.collect()
    assert tenant.request("POST", f"/v1/agents/{agent.instance}/inbox", key=other.key, wait=0).status_code == 404
    other.ack(delivery, output="forged")
    assert tenant.read(sent.audit_id).status == "running"


async def test_work_in_hand_and_waiting_messages_outlast_a_crash(stores):
    with Server(**stores) as server:
        tenant, starts, proceed = server.tenant(), [], asyncio.Event()

        async def work(payload):
            starts.append(payload)
            await proceed.wait()
            return payload

        async with (
            agent_of(tenant, "a.b.c.v1", ["work"], work, max_concurrent=2),
            Client(server.url, key=tenant.key) as client,
        ):
            sent = [await client.send(number, abilities="work", wait=0, timeout=2) for number in range(5)]
            await asyncio.to_thread(until, lambda: len(starts) == 2)
            server.crash()
            await asyncio.to_thread(time.sleep, 2.1)  # The leases run out while nobody can renew them.
            await asyncio.to_thread(server.start)
            assert [tenant.record(one.audit_id)["status"] for one in sent] == ["running"] * 2 + ["queued"] * 3
            proceed.set()
            assert [(await client.wait(one.audit_id)).output for one in sent] == list(range(5))
        assert sorted(starts) == list(range(5))
