"""a reserved tenant's latency, quiet and while another tenant floods a slow tool"""

import statistics
import subprocess

from benchmarks.gateways import KEY, agent_reach, weather_tool
from benchmarks.rig import OTHER_CORE, ROUNDS, SECONDS, Nginx, load, rest, table
from tests.harness.programs import require
from tests.harness.upstream import Upstream

FLOODERS = 500


def run():
    with (
        Nginx() as quick,
        Upstream() as slow,
        agent_reach(quick.url, config={"limits": {"max_concurrent": 12}}) as server,
    ):
        server.admin("PUT", "/tenants/default", {"reserved": 4})
        flooder = server.tenant()
        flooder.admin("PUT", "/tools/slow", weather_tool(f"{slow.url}/slow/0.2?to=", "slow"))
        script = server.folder / "flood.lua"
        script.write_text('wrk.method = "POST"; wrk.body = [[{"tool": "slow", "arguments": {"city": "Hangzhou"}}]]')
        flood = [
            *OTHER_CORE,
            require("wrk", "wrk"),
            "-t1",
            f"-c{FLOODERS}",
            f"-d{(SECONDS + 2) * ROUNDS + 30}s",
            "--timeout",
            "60s",
        ]
        flood += ["-s", script, "-H", f"Authorization: Bearer {flooder.key}", f"{server.url}/v1/agent/execute"]
        shot = rest(server.url, KEY, "weather_0", {"city": "Hangzhou"})

        def p99():
            load(shot, server, 4, 1)
            return statistics.median(load(shot, server, 4).p99_ms for _ in range(ROUNDS))

        quiet = p99()
        with subprocess.Popen(flood, stdout=subprocess.DEVNULL) as flooding:
            slow.wait_for(16)
            flooded = p99()
            flooding.terminate()
        server.crash()  # Draining would wait for the whole flood.
    table(
        ["Flooding connections", "Quiet p99 ms", "Flooded p99 ms", "Ratio"],
        [[FLOODERS, quiet, flooded, flooded / quiet]],
    )
