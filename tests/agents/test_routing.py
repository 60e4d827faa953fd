import asyncio
from collections import Counter

import pytest

from agent_reach import Client
from tests.harness.agents import agent_of, online
from tests.harness.programs import until


async def test_a_message_finds_an_agent_by_ability_or_by_id(either):
    agent = agent_of(either, "research.nlp.summary.v2", ["text_summary"])

    @agent.ability("text_summary")
    async def summarize(payload, ctx):
        return {"short": payload["text"][:3], "from": ctx.caller}

    async with agent, Client(either.url, key=either.key) as client:
        by_ability = await client.send({"text": "abcdef"}, abilities=["text_summary"])
        by_id = await client.send({"text": "ghijkl"}, dest_agent="research.nlp.summary.v2")
    assert (by_ability.output, by_id.output) == ({"short": "abc", "from": "app"}, {"short": "ghi", "from": "app"})
    assert by_ability.meta.agent == "research.nlp.summary.v2"
    assert [event["kind"] for event in either.record(by_id.audit_id)["events"]] == [
        "routed",
        "handed_over",
        "succeeded",
    ]


async def test_a_burst_never_exceeds_max_concurrent(either):
    agent, running, most, handled = agent_of(either, "a.b.c.v1", ["work"], max_concurrent=2), 0, 0, Counter()

    @agent.ability("work")
    async def work(number):
        nonlocal running, most
        running += 1
        most = max(most, running)
        handled[number] += 1
        await asyncio.sleep(0.002)
        running -= 1
        return number

    async with agent, Client(either.url, key=either.key) as client:
        results = await asyncio.gather(*(client.send(number, abilities="work") for number in range(200)))
    assert [result.output for result in results] == list(range(200))
    assert (most, set(handled.values())) == (2, {1})
    # The server kept the count: the SDK never had to hand one back.
    assert not any(event["kind"] == "rerouting" for call in either.calls(limit=200) for event in call["events"])


async def test_slow_and_failing_agents_get_less_traffic(either):
    async def slow(payload):
        await asyncio.sleep(0.15)

    async def failing(payload):
        raise ValueError("broken")

    async def healthy(payload):
        return None

    agents = [agent_of(either, f"a.b.{one.__name__}.v1", ["work"], one) for one in (slow, failing, healthy)]
    async with online(*agents), Client(either.url, key=either.key) as client:
        served = Counter([(await client.send(number, abilities="work")).meta.agent for number in range(60)])
    assert served["a.b.healthy.v1"] > 4 * max(served["a.b.slow.v1"], served["a.b.failing.v1"])


async def test_equal_agents_share_the_traffic_but_a_session_stays_with_one(either):
    agents = [agent_of(either, f"a.b.c{number}.v1", ["work"], echo) for number in range(3)]
    session = either.session("ann")["session_id"]
    async with online(*agents), Client(either.url, key=either.key) as client:
        anyone = {(await client.send(number, abilities="work")).meta.agent for number in range(60)}
        one_user = Counter([(await client.send(n, abilities="work", session_id=session)).meta.agent for n in range(20)])
    assert len(anyone) == 3
    assert one_user.most_common(1)[0][1] >= 15


async def test_constraints_filter_by_label_and_the_ledger_says_why(either):
    chinese = agent_of(either, "a.b.zh.v1", ["work"], echo, labels={"language": "zh", "gpu": True})
    english = agent_of(either, "a.b.en.v1", ["work"], echo, labels={"language": "en"})
    async with online(chinese, english), Client(either.url, key=either.key) as client:
        result = await client.send(1, abilities="work", constraints={"language": ["zh", "ja"], "gpu": True})
        nobody = await client.send(2, abilities="work", constraints={"language": "fr"})
    routed = either.record(result.audit_id)["events"][0]["detail"]
    (candidate,) = routed["candidates"]
    assert candidate["instance"].startswith("a.b.zh.v1/")
    assert round(candidate["score"], 6) == 0.9
    assert list(routed["left_out"].values()) == ["its label language is en"]
    assert (nobody.status, nobody.reason) == ("queued", "no_matched_agent")


async def test_versions_and_further_abilities_narrow_the_choice(either):
    old, new = agent_of(either, "a.b.c.v1", ["*"]), agent_of(either, "a.b.c.v2", ["*"])
    old.ability("work@1")(lambda payload: "old")
    new.ability("work", version="2")(lambda payload: "new")
    new.ability("chart")(lambda payload: "chart")
    async with online(old, new), Client(either.url, key=either.key) as client:
        for number in range(5):
            assert (await client.send(number, abilities=["work@1"])).output == "old"
            assert (await client.send(number, abilities=["work", "chart"])).output == "new"
        ambiguous = await client.send(0, dest_agent="a.b.c.v2")
    assert "several handlers. Name one in `abilities`: chart, work" in ambiguous.error.message


async def test_aliases_name_one_ability(either):
    either.define("abilities", "sentiment_analysis", aliases=["sentiment"])
    narrow = either.app("narrow", can_call=["sentiment_analysis"])
    async with agent_of(either, "a.b.c.v1", ["sentiment"], echo), Client(either.url, key=narrow) as client:
        assert [(await client.send(name, abilities=name)).output for name in ("sentiment", "sentiment_analysis")] == [
            "sentiment",
            "sentiment_analysis",
        ]
    clash = either.admin("PUT", "/abilities/mood", {"aliases": ["sentiment"]}, expect=422)
    assert "already stands for 'sentiment_analysis'" in clash["error"]["message"]
    tool = {"executor": {"type": "http", "endpoint": "http://127.0.0.1:1/"}}
    either.admin("PUT", "/tools/sentiment", tool, expect=422)


def test_a_name_that_nobody_could_serve_is_refused_with_the_nearest_visible_one(tenant):
    tenant.agent_key("a.b.risk.v1", abilities=["risk_check", "risk_secret"])
    key = tenant.app("narrow", can_call=["risk_check", "risk_secrets"])
    answer = tenant.send(1, abilities=["RISK_CHECK"], key=key)
    assert (answer.outcome, "Did you mean 'risk_check'?" in answer.message) == ((404, "rejected", "not_found"), True)
    assert "risk_secret'" not in tenant.send(1, abilities=["risk_secrets"], key=key).message
    assert "Did you mean 'a.b.risk.v1'?" in tenant.send(1, dest_agent="a.b.risk.v2").message
    assert tenant.send(1, abilities=["risk_secret"], key=key).outcome == (403, "rejected", "forbidden")


async def test_waiting_messages_are_delivered_by_priority_then_age(either):
    order = []
    agent = agent_of(either, "a.b.c.v1", ["work"], lambda name: order.append(name), max_concurrent=1)
    answers = [
        either.send(name, abilities=["work"], priority=rank)
        for name, rank in (("a", 0), ("b", 5), ("c", 0), ("d", -1), ("e", 5))
    ]
    assert {(answer.http, answer.status, answer.reason) for answer in answers} == {(202, "queued", "no_matched_agent")}
    async with agent, Client(either.url, key=either.key) as client:
        await asyncio.gather(*(client.wait(answer.audit_id) for answer in answers))
    assert order == ["b", "e", "a", "c", "d"]


async def test_a_backup_stands_in_only_while_its_agent_is_offline(either):
    backup = agent_of(either, "a.b.spare.v1", ["work"], echo)
    main = agent_of(either, "a.b.main.v1", ["work"], echo, definition={"backup": "a.b.spare.v1"})
    async with backup, Client(either.url, key=either.key) as client:
        assert (await client.send(1, dest_agent="a.b.main.v1")).meta.agent == "a.b.spare.v1"
        async with main:
            assert (await client.send(2, dest_agent="a.b.main.v1")).meta.agent == "a.b.main.v1"


async def test_a_message_to_an_agent_that_never_registered_waits_and_is_checked_on_arrival(either):
    either.define("abilities", "work_secret", allow={"roles": ["boss"]})
    open_agent, guarded = agent_of(either, "a.b.open.v1", ["work_*"]), agent_of(either, "a.b.guarded.v1", ["work_*"])
    open_agent.ability("work_open")(echo)
    guarded.ability("work_secret")(echo)
    answers = [either.send(1, dest_agent=name) for name in ("a.b.open.v1", "a.b.guarded.v1")]
    assert [answer.reason for answer in answers] == ["target_offline"] * 2
    async with online(open_agent, guarded), Client(either.url, key=either.key) as client:
        delivered, refused = [await client.wait(answer.audit_id) for answer in answers]
    assert (delivered.output, refused.error.code) == (1, "forbidden")


async def test_the_live_table_shows_who_is_there(either):
    either.agent_key("a.b.absent.v1", abilities=["other"])
    either.send(1, abilities=["other"])
    async with agent_of(either, "a.b.here.v1", ["work"], echo, max_concurrent=3):
        table = await asyncio.to_thread(either.server.cli, "agents", "--tenant", either.name)
    absent, here, waiting = (line.split() for line in table.splitlines()[1:])
    assert (absent[:2], here[:4], here[-1]) == (
        ["a.b.absent.v1", "offline"],
        ["a.b.here.v1", "online", "1", "0/3"],
        "work@1",
    )
    assert waiting == ["1", "waiting", "for", "other"]


async def echo(payload):
    return payload


def test_a_message_to_an_agent_that_never_registered_is_masked(tenant):
    tenant.define("abilities", "pay", mask={"fields": ["card"]})
    tenant.agent_key("a.b.new.v1", abilities=["pay", "refund"])
    answer = tenant.send({"card": "hidden-value"}, dest_agent="a.b.new.v1")
    assert tenant.record(answer.audit_id)["arguments"] == {"card": "***"}


@pytest.mark.parametrize(("declared", "status"), [("summary", "queued"), ("language_en", "rejected")])
def test_a_grant_for_an_ability_lets_a_message_wait_for_an_agent_that_never_registered(tenant, declared, status):
    agent_key = tenant.agent_key("a.b.new.v1", abilities=["summary", "language_*"])
    assert tenant.send({}, dest_agent="a.b.new.v1", key=tenant.app("stranger")).http == 403
    answer = tenant.send({}, dest_agent="a.b.new.v1", key=tenant.app("reader", can_call=["summary"]))
    assert (answer.http, answer.reason) == (202, "target_offline")
    tenant.request("POST", "/v1/agents/register", {"abilities": [{"name": declared}]}, agent_key)
    until(lambda: tenant.record(answer.audit_id)["reason"] != "target_offline")
    assert tenant.record(answer.audit_id)["status"] == status
