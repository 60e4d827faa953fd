"""importing real OpenAPI documents while calls go on, and an independent check of every operation's requests"""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.gateways import KEY, agent_reach
from benchmarks.rig import ROUNDS, Nginx, table
from tests.harness.programs import shared_data
from tests.harness.server import Server
from tests.harness.upstream import Upstream
from tests.openapi.judging import DOCUMENTS, EXPLAINED, judge


def run():
    with Nginx() as upstream:
        rounds = [_import_under_calls(upstream.url) for _ in range(ROUNDS)]
    table(
        ["Document", "Import s", "Call p50 ms before", "p50 ms meanwhile", "p99 ms meanwhile", "Slowest ms"],
        [["openai.yaml, 3 MB", *map(statistics.median, zip(*rounds, strict=True))]],
    )
    with Server() as server, Upstream() as mock:
        reports = {name: judge(server.tenant(), mock, shared_data("openapi", name), (0, 0.5, 1)) for name in DOCUMENTS}
    table(
        ["Document", "Operations", "Imported", "Accepted", "If oneOf may overlap", "Refused", "Schema B, p50", "Most"],
        [
            [
                *(name, one.operations, one.imported, one.imported - len(one.overlapping | one.refused.keys())),
                *(len(one.overlapping - one.refused.keys()), len(one.refused)),
                *(statistics.median(one.schema_bytes), max(one.schema_bytes)),
            ]
            for name, one in reports.items()
        ],
    )
    refused = {name: complaint for one in reports.values() for name, complaint in one.refused.items()}
    table(["Refused", "Why"], [[name, EXPLAINED.get(name, complaint)] for name, complaint in refused.items()])
    assert refused.keys() <= EXPLAINED.keys()


def _import_under_calls(upstream):
    """A fresh server each time, so that loading the importer counts."""
    source = {"type": "openapi", "spec": str(shared_data("openapi", "openai.yaml")), "base_url": upstream}

    def timed(send, *arguments):
        began = time.perf_counter()
        assert send(*arguments).status_code == 200
        return time.perf_counter() - began

    with agent_reach(upstream) as server, ThreadPoolExecutor(1) as pool:
        call = ("POST", "/v1/agent/execute", KEY, {"tool": "weather_0", "arguments": {"city": "Hangzhou"}})
        server.admin("GET", "/tools")
        before = [timed(server.request, *call) * 1000 for _ in range(200)]
        key = server.environment["AGENT_REACH_ADMIN_KEY"]
        importing, meanwhile = pool.submit(timed, server.request, "PUT", "/v1/admin/sources/big", key, source), []
        while not importing.done():
            meanwhile.append(timed(server.request, *call) * 1000)
            time.sleep(0.02)  # Calls sample the wait. At full speed they would take the core from the import.
        assert len(server.admin("GET", "/sources/big/status")["tools"]) == 288
    p99 = statistics.quantiles(meanwhile, n=100, method="inclusive")[98]
    return importing.result(), statistics.median(before), statistics.median(meanwhile), p99, max(meanwhile)
