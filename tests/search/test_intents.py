import asyncio

import pytest

from tests.harness.agents import agent_of, online

ABILITIES = {
    "text_summary": "Summarize a document",
    "chart_render": "Draw a chart from rows of data",
    "translate_legal": "Translate contracts",
    "translate_medical": "Translate prescriptions",
    "delete_user": "Delete a user account",
    "fp": "识别并核验发票",
}


def staffed(tenant):
    for name, description in ABILITIES.items():
        tenant.define("agents", f"a.b.{name}.v1", abilities=[name])
        tenant.define("abilities", name, description=description)
    return tenant


@pytest.fixture(scope="module")
def office(embedded_server):
    return staffed(embedded_server.tenant())


async def test_a_message_goes_to_the_agent_that_fits_and_the_ledger_shows_the_match(either):
    def summarize(payload):
        """Shorten a text to its main points."""
        return "short"

    writer = agent_of(either, "research.nlp.summary.v2", ["text_summary"], summarize)
    painter = agent_of(either, "research.viz.chart.v1", ["chart_render"], lambda payload: "chart")
    async with online(writer, painter):
        answer = await asyncio.to_thread(either.send, {"id": 1}, intent="summarise this report")
    assert (answer.output, answer.meta["agent"]) == ("short", "research.nlp.summary.v2")
    record = either.record(answer.audit_id)
    (match,) = (event["detail"] for event in record["events"] if event["kind"] == "intent_matched")
    assert (record["target"], match["intent"], match["ability"]) == (
        "text_summary",
        "summarise this report",
        "text_summary",
    )
    assert match["scores"]["text_summary"] > 0


@pytest.mark.parametrize(
    ("intent", "ability"),
    [
        ("Please give me a summary of the attached quarterly sales report", "text_summary"),
        ("make a chart", "chart_render"),
        ("plot these rows as a chart", "chart_render"),
        ("translate this contract", "translate_legal"),
        ("remove the account of this user", "delete_user"),
        ("请帮我核验一下这张发票", "fp"),
    ],
)
def test_a_clear_intent_is_routed(office, intent, ability):
    answer = office.send({}, intent=intent, wait=0)
    assert (answer.http, office.record(answer.audit_id)["target"]) == (202, ability)


@pytest.mark.parametrize(
    ("intent", "candidate"),
    [
        ("book a flight to Paris", "chart_render"),
        ("print and bind the document", "text_summary"),
        ("delete this chart", "chart_render"),
        ("create a user account", "delete_user"),
        ("delete the logs", "delete_user"),
        ("发一条消息", "fp"),
        ("the", "chart_render"),
    ],
)
def test_a_weak_match_is_refused_with_the_candidates(office, intent, candidate):
    answer = office.send({}, intent=intent, wait=0)
    assert answer.outcome == (404, "rejected", "not_found")
    assert candidate in answer.message


def test_an_ambiguous_match_is_refused_unless_the_agent_is_named(office):
    answer = office.send({}, intent="translate this", wait=0)
    assert answer.outcome == (409, "rejected", "ambiguous_intent")
    assert "translate_legal" in answer.message and "translate_medical" in answer.message
    named = office.send({}, intent="translate this", dest_agent="a.b.translate_medical.v1", wait=0)
    assert office.record(named.audit_id)["target"] == "translate_medical"
    assert office.send({}, intent="translate this", abilities=["fp"]).code == "invalid_request"


@pytest.mark.parametrize("grant", ["translate_legal", "a.b.translate_legal.v1"])
def test_an_intent_chooses_only_among_what_the_sender_may_call(office, grant):
    key = office.app(f"app-{grant}", can_call=[grant])
    assert (
        office.record(office.send({}, intent="translate this", key=key, wait=0).audit_id)["target"] == "translate_legal"
    )
    refusal = office.send({}, intent="summarise this report", key=key)
    assert refusal.http == 404 and "text_summary" not in refusal.message
