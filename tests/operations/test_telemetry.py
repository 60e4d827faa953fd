import json
import re
import subprocess
from pathlib import Path

import httpx2
import yaml
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from agent_reach import Client
from tests.harness.agents import agent_of
from tests.harness.programs import Postgres, Program, Redis, require, until
from tests.harness.server import ADMIN_KEY, Server
from tests.harness.upstream import Upstream

MONITORING = Path(__file__).parents[2] / "monitoring"
CALLERS = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


class Prometheus(Program):
    def __init__(self, target, key):
        super().__init__()
        job = {
            "job_name": "agent-reach",
            "authorization": {"credentials": key},
            "static_configs": [{"targets": [target]}],
        }
        config = {
            "global": {"scrape_interval": "500ms"},
            "rule_files": [str(MONITORING / "alerts.yaml")],
            "scrape_configs": [job],
        }
        (self.folder / "prometheus.yml").write_text(json.dumps(config))

    def command(self):
        address = f"--web.listen-address=127.0.0.1:{self.port}"
        return [
            require("prometheus", "prometheus"),
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            address,
        ]

    def query(self, expression):
        response = httpx2.get(
            f"http://127.0.0.1:{self.port}/api/v1/query", params={"query": expression}, trust_env=False
        )
        return [one["value"][1] for one in response.json()["data"]["result"]] if response.status_code == 200 else []


def test_prometheus_scrapes_the_server_and_every_dashboard_query_has_data(upstream):
    queries = [
        one["expr"]
        for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]
        for one in panel["targets"]
    ]
    with Server() as server:
        tenant = server.tenant()
        tenant.tool("good", upstream.url)
        tenant.tool("lost", upstream.url + "/status/504", "POST")
        server.admin("PUT", "/admins/prometheus", {"role": "read_only"})
        with Prometheus(
            f"127.0.0.1:{server.port}", server.admin("POST", "/admins/prometheus/keys")["key"]
        ) as prometheus:
            for query in queries:
                expression = query.replace("$__rate_interval", "1m").replace("$tenant", ".*")

                def has_data(expression=expression):
                    tenant.execute("good"), tenant.execute("lost")
                    return set(prometheus.query(expression)) - {"NaN"}

                until(has_data, 60, every=0.2)
            rules = {
                rule["alert"]: rule["expr"]
                for rule in yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
            }
            assert (
                len(prometheus.query(rules["AgentReachUnknownOutcomes"])),
                prometheus.query(rules["AgentReachStoreDown"]),
            ) == (1, [])
        text = server.request("GET", "/metrics", ADMIN_KEY).text
        assert set(re.findall(r"agent_reach_\w+", " ".join(rules.values()))) <= set(
            re.findall(r"^agent_reach_\w+", text, re.M)
        )
        subprocess.run([require("promtool", "prometheus"), "check", "metrics"], input=text, text=True, check=True)


def test_labels_are_bounded_and_a_tenant_sees_only_its_own(upstream):
    with Server() as server:  # On the shared one, other tests may have used up the labels.
        tenant, other = server.tenant(), server.tenant()
        for one in (tenant, other):
            one.tool("tool", upstream.url)
            one.execute("tool")
        for number in range(5):
            tenant.execute(f"invented_{number}")
        text = tenant.request("GET", "/metrics", key=tenant.admin_key("read_only")).text
        assert [line for line in text.splitlines() if line.startswith("agent_reach_calls_total")] == [
            f'agent_reach_calls_total{{status="succeeded",target="tool",tenant="{tenant.name}"}} 1.0',
            f'agent_reach_calls_total{{status="rejected",target="(other)",tenant="{tenant.name}"}} 5.0',
        ]
        assert (other.name in text, tenant.request("GET", "/metrics").status_code) == (False, 403)


def test_any_worker_speaks_for_all(postgres: Postgres):
    with (
        Redis() as redis,
        Server(
            arguments=["--workers", "2"],
            AGENT_REACH_DATABASE_URL=postgres.new_database(),
            AGENT_REACH_REDIS_URL=redis.url,
        ) as server,
    ):
        until(
            lambda: server.request("GET", "/metrics", ADMIN_KEY).text.count("agent_reach_store_up{worker=") == 2,
            60,
            every=0.3,
        )


async def test_spans_join_the_callers_trace_through_agents_and_reach_the_upstream(upstream):
    async def accept(request):
        return web.Response()

    with Upstream() as collector:
        collector.handlers["/v1/traces"] = accept
        with Server(OTEL_EXPORTER_OTLP_ENDPOINT=collector.url) as server:
            tenant = server.tenant()
            tenant.tool("tool", upstream.url)

            async def work(payload, ctx):
                return (await ctx.call("tool", {"private": "argument"})).audit_id

            async with (
                agent_of(tenant, "a.b.c.v1", ["work"], work, can_call=["tool"]),
                Client(server.url, key=tenant.key) as client,
            ):
                body = b'{"payload": 1, "abilities": ["work"]}'
                await client.connection.reply("POST", "/v1/messages", body, headers={"traceparent": CALLERS})
                alone = await client.call("tool")
        batches = [ExportTraceServiceRequest.FromString(seen.body) for seen in collector.seen]
    tool, message, own = [span for batch in batches for span in batch.resource_spans[0].scope_spans[0].spans]
    assert (message.name, tool.name) == ("invoke_agent work", "execute_tool tool")
    assert f"00-{message.trace_id.hex()}-{message.parent_span_id.hex()}-01" == CALLERS
    assert (tool.trace_id, tool.parent_span_id) == (message.trace_id, message.span_id)
    assert [seen.headers["traceparent"] for seen in upstream.seen] == [
        f"00-{one.trace_id.hex()}-{one.span_id.hex()}-01" for one in (tool, own)
    ]
    assert (own.trace_id.hex(), own.parent_span_id, b"private" in b"".join(seen.body for seen in collector.seen)) == (
        alone.trace_id,
        b"",
        False,
    )


def test_a_trace_context_is_passed_on_even_without_an_exporter_but_never_a_malformed_one(tenant, upstream):
    tenant.tool("tool", upstream.url)
    answer = tenant.execute("tool", headers={"traceparent": CALLERS})
    tenant.execute("tool", headers={"traceparent": "00-nonsense"})
    assert [seen.headers.get("traceparent") for seen in upstream.seen] == [
        f"{CALLERS[:36]}{answer.audit_id[16:]}-01",
        None,
    ]


def test_json_logs_carry_audit_ids(upstream):
    with Server(AGENT_REACH_LOG_FORMAT="json") as server:
        tenant = server.tenant()
        tenant.tool("good", upstream.url)
        tenant.tool("bad", upstream.url + "/status/400")
        _, failed = tenant.execute("good"), tenant.execute("bad")
        lines = [json.loads(line) for line in server.log.splitlines()]
    assert [(line["audit_id"], line["tenant"]) for line in lines if "audit_id" in line] == [
        (failed.audit_id, tenant.name)
    ]
