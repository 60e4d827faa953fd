"""tool calls to an HTTP API that returns 200 bytes"""

import time
from contextlib import ExitStack

from benchmarks.gateways import KEY, agent_reach, fastmcp
from benchmarks.rig import GATEWAY_CORE, Nginx, Shot, mcp, rest, rss_mb, side_by_side, table


def run():
    with ExitStack() as stack:
        upstream = stack.enter_context(Nginx())
        floor = stack.enter_context(Nginx(upstream.port, GATEWAY_CORE))
        servers, starts = {"FastMCP": fastmcp(upstream.url), "Agent-Reach": agent_reach(upstream.url)}, {}
        for name, server in servers.items():
            began = time.monotonic()
            stack.enter_context(server)
            starts[name] = time.monotonic() - began
        peer, ours = servers.values()
        city = {"city": "Hangzhou"}
        call = {"name": "weather_0", "arguments": city}
        contenders = {
            "nginx, parsing nothing": (Shot(floor.url, {}), floor),
            "FastMCP": (mcp(f"{peer.url}/mcp", KEY, "tools/call", call), peer),
            "Agent-Reach, MCP 2026-07-28": (mcp(f"{ours.url}/mcp", KEY, "tools/call", call), ours),
            "Agent-Reach, MCP 2025-11-25": (
                mcp(f"{ours.url}/mcp", KEY, "tools/call", call, revision="2025-11-25"),
                ours,
            ),
            "Agent-Reach, REST": (rest(ours.url, KEY, "weather_0", city), ours),
            "Agent-Reach, MCP, not idempotent": (
                mcp(f"{ours.url}/mcp", KEY, "tools/call", call | {"name": "order"}),
                ours,
            ),
        }
        busy, alone = side_by_side(contenders), side_by_side(contenders, connections=1)
        table(
            ["Gateway", "Calls/s", "x FastMCP", "CPU ms", "p99 ms", "p50 ms at 1 connection"],
            [
                [name, one.rate, one.rate / busy["FastMCP"].rate, one.cpu_ms, one.p99_ms, alone[name].p50_ms]
                for name, one in busy.items()
            ],
        )
        rows = [[name, rss_mb(server), starts[name]] for name, server in servers.items()]
        ours.admin("GET", "/tools")
        rows.append(["Agent-Reach, once its admin API has been used", rss_mb(ours), ""])
        table(["Gateway", "RSS MB after the load", "First start s"], rows)
