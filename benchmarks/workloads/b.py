"""tool calls to an MCP server, over HTTP and over stdio, with 10 and 1,000 tools"""

import json
import sys

import httpx2

from benchmarks.gateways import KEY, agent_reach
from benchmarks.rig import GATEWAY_CORE, OTHER_CORE, ROOT, WEATHER, Peer, mcp, side_by_side, table
from tests.harness.programs import Program
from tests.mcp.fetched import program

ANSWER = json.dumps(WEATHER, separators=(",", ":"))
CALL = {"name": "weather_0", "arguments": {"city": "Hangzhou"}}


class McpProxy(Program):
    """It gets uvloop and httptools, as every other gateway here does."""

    def __init__(self, upstream):
        super().__init__()
        self.url = f"http://127.0.0.1:{self.port}"
        proxy = program("mcp-proxy", "0.13.0", "uvloop", "httptools")
        self._command = [
            *GATEWAY_CORE,
            proxy,
            "--port",
            str(self.port),
            "--stateless",
            "--log-level",
            "ERROR",
            "--",
            *upstream,
        ]

    def command(self):
        return self._command


def compare(upstream, count, name, peer, source, revision):
    """`revision` is the newest that the peer speaks."""
    with peer, agent_reach("http://127.0.0.1:1", 0, {"sources": [{"name": "far", "type": "mcp", **source}]}) as ours:
        contenders = {
            name: (mcp(f"{peer.url}/mcp", KEY, "tools/call", CALL, revision=revision), peer),
            "Agent-Reach": (mcp(f"{ours.url}/mcp/far", KEY, "tools/call", CALL, revision=revision), ours),
        }
        for shot, _ in contenders.values():  # A peer lists the tools for every call that comes before its first answer.
            httpx2.post(shot.url, headers=shot.headers, json=shot.body, timeout=60, trust_env=False).raise_for_status()
        theirs, own = side_by_side(contenders).values()
    return [upstream, count, name, theirs.rate, own.rate, own.rate / theirs.rate, theirs.cpu_ms, own.cpu_ms]


def run():
    rows = []
    for count in (10, 1000):
        with Peer("mcp_upstream", count, ANSWER, prefix=OTHER_CORE) as far:
            url = f"{far.url}/mcp"
            rows.append(compare("HTTP", count, "FastMCP", Peer("fastmcp_proxy", url, KEY), {"url": url}, "2026-07-28"))
        command = [sys.executable, str(ROOT / "benchmarks" / "peers" / "mcp_upstream.py"), "stdio", str(count), ANSWER]
        rows.append(compare("stdio", count, "mcp-proxy", McpProxy(command), {"command": command}, "2025-11-25"))
    table(["Upstream", "Tools", "Peer", "Its calls/s", "Our calls/s", "Ratio", "Its CPU ms", "Our CPU ms"], rows)
