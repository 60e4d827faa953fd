"""`tools/list` of 1,000 tools"""

from benchmarks.gateways import KEY, agent_reach, fastmcp
from benchmarks.rig import Nginx, Shot, mcp, side_by_side, table

LAST = "station 999"


def run():
    with Nginx() as upstream, fastmcp(upstream.url, 1000) as peer, agent_reach(upstream.url, 1000) as ours:
        figures = side_by_side(
            {
                "FastMCP": (mcp(f"{peer.url}/mcp", KEY, "tools/list", {}, expect=LAST), peer),
                "Agent-Reach, MCP": (mcp(f"{ours.url}/mcp", KEY, "tools/list", {}, expect=LAST), ours),
                "Agent-Reach, REST": (
                    Shot(f"{ours.url}/v1/tools", {"Authorization": f"Bearer {KEY}"}, expect=LAST),
                    ours,
                ),
            }
        )
    rows = [[name, one.rate, one.rate / figures["FastMCP"].rate, one.cpu_ms] for name, one in figures.items()]
    table(["Gateway", "Lists/s", "x FastMCP", "CPU ms"], rows)
