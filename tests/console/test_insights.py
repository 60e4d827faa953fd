"""The figures and the advice, from real calls."""

import json
import re

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from agent_reach.doors.console.rendering import as_yaml
from agent_reach.model.text import read_document
from tests.console.visitor import Visitor
from tests.harness.server import Server
from tests.harness.upstream import Reply


def test_the_health_figures_equal_a_recount_when_no_payload_is_sampled(stores, upstream):
    with Server({"audit": {"sampling": {"default": 0, "error_always": False}}}, **stores) as server:
        tenant = server.tenant()
        tenant.tool("flaky", upstream.answer("/flaky", Reply(503), {}))
        tenant.tool("broken", upstream.url + "/status/400")
        tenant.tool("pay", upstream.url + "/drop", "POST")
        for tool in ("flaky", "flaky", "flaky", "broken", "missing"):
            tenant.execute(tool)
        tenant.admin("POST", f"/calls/{tenant.execute('pay').audit_id}/resolve", {"outcome": "succeeded"})
        ended = [call for call in tenant.calls() if call["status"] != "rejected"]
        mean = sum(call["duration_ms"] for call in ended) / 5
        stats = tenant.admin("GET", "/stats")
        assert (stats["success_rate"], stats["retry_rate"], stats["mean_latency_ms"]) == (0.8, 0.2, pytest.approx(mean))
        visitor = Visitor(server.url)
        for period, steps in {"24h": 24, "30d": 30}.items():
            series = tenant.admin("GET", "/stats/series", period=period)["items"]
            assert (len(series), sum(one["calls"] for one in series)) == (steps, 6)
            shown = dict(re.findall(r'<dd id="([\w-]+)">([^<]+)', visitor.get("", period=period).text))
            assert (shown["calls"], shown["success-rate"], shown["retry-rate"]) == ("6", "80.0%", "20.0%")
        assert "were not kept" in visitor.get(f"/calls/{ended[-1]['audit_id']}").text


def test_the_parameter_at_fault_comes_with_a_sentence(tenant, upstream):
    async def orders(request):
        return web.json_response({}, status=200 if re.fullmatch(r"\d{4}-\d\d-\d\d", request.query["day"]) else 400)

    upstream.handlers["/orders"] = orders
    text = {"type": "string"}
    tenant.tool("orders", upstream.url + "/orders", parameters={"properties": {"shop": text, "day": text}})
    tenant.tool("down", upstream.answer("/down", *[{}] * 3, Reply(400)), parameters={"properties": {"day": text}})
    line = {"properties": {"unit": {"enum": ["kg", "lb"]}}}
    book = {"on": text | {"format": "date"}, "seats": {"type": "integer", "minimum": 1}, "lines": {"items": line}}
    tenant.tool("book", upstream.url, "POST", parameters={"properties": book, "required": ["seats"]})
    for day in range(1, 5):
        for form in ("2026-03-0{}", "0{}/03/2026"):
            tenant.execute("orders", {"shop": "north", "day": form.format(day)})
            tenant.execute("down", {"day": "2026-03-01"})
        tenant.execute("book", {"on": "next Friday", "lines": [{"unit": "stone"}]})

    report = tenant.admin("GET", "/insights")
    assert {one["tool"]: {fault["sentence"] for fault in one["faults"]} for one in report["failing"]} == {
        "orders": {"Give `day` as a date in the form YYYY-MM-DD."},
        "down": set(),
        "book": {
            "Give `on` as a date in the form YYYY-MM-DD.",
            "`seats` is required: give it as a whole number, without quotes, at least 1.",
            'Give `lines[].unit` as one of "kg", "lb".',
        },
    }
    assert [(one["tool"], one["calls"]) for one in report["busiest"]] == [("down", 8), ("orders", 8), ("book", 4)]
    assert [(one["code"], one["calls"]) for one in report["errors"]] == [
        ("upstream_error", 9),
        ("invalid_arguments", 4),
    ]
    assert "Add to its description: Give `day` as" in tenant.server.cli("insights", "--tenant", tenant.name)
    assert json.loads(tenant.server.cli("insights", "--tenant", tenant.name, "--json"))["failing"] == report["failing"]


def test_vague_and_confusable_descriptions_are_flagged_until_mended(tenant, upstream):
    for name, description in {
        "get_data": "Gets the data",
        "blank": "",
        "weather_now": "Current weather for a city",
        "city_weather": "The current weather in a city",
        "send_invoice": "Email an invoice to a customer",
        "refund": "退还订单的款项",
    }.items():
        tenant.tool(name, upstream.url, description=description, allow={"roles": ["staff"]})
    report = tenant.admin("GET", "/insights", key=tenant.admin_key("read_only"))
    assert {one["tool"] for one in report["vague"]} == {"get_data", "blank"}
    assert [one["tools"] for one in report["confused"]] == [["city_weather", "weather_now"]]
    tenant.admin("DELETE", "/tools/city_weather")
    assert tenant.admin("GET", "/insights")["confused"] == []


@given(st.text() | st.text("0123456789.eE+-_:x") | st.integers() | st.floats(-1e30, 1e30).map(lambda x: round(x, 9)))
def test_saving_a_definition_unedited_changes_no_value(value):
    for one in (value, "1e3", "no", "2026-01-01"):
        again = read_document(as_yaml({"value": one}).encode(), "form")["value"]
        assert (again, type(again)) == (one, type(one))
