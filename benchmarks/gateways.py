"""Agent-Reach and FastMCP, set up alike in front of one HTTP API."""

from benchmarks.rig import CITY, GATEWAY_CORE, Peer
from tests.harness.server import Server

KEY = "benchmark-app-key-0123456789abcdefghij"


def weather_tool(upstream, name, method="GET", description="Current weather for a city"):
    auth = {"type": "apiKey", "keyEnv": "UPSTREAM_KEY"}
    executor = {"type": "http", "method": method, "endpoint": f"{upstream}/weather", "auth": auth}
    return {"name": name, "description": description, "parameters": CITY, "executor": executor}


def agent_reach(upstream, count=10, config=None, **environment):
    """Every setting is at its default. `weather_N` are reads; `order` is not idempotent."""
    tools = [
        weather_tool(upstream, f"weather_{n}", description=f"Current weather for a city, from station {n}")
        for n in range(count)
    ]
    document = {
        "apps": [{"name": "bench", "keyEnv": "BENCH_KEY", "can_call": ["*"]}],
        "tools": [*tools, weather_tool(upstream, "order", "POST")],
    }
    return Server(document | (config or {}), prefix=GATEWAY_CORE, BENCH_KEY=KEY, **environment)


def fastmcp(upstream, count=10):
    return Peer("fastmcp_openapi", upstream, KEY, count)
