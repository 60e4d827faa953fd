"""a cluster node on workloads A and M, and CPU per call in each part for one, two and three nodes"""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from benchmarks import queues
from benchmarks.gateways import KEY, agent_reach, fastmcp
from benchmarks.peers.echo import agent_key
from benchmarks.rig import ROUNDS, SECONDS, Nginx, cpu_seconds, load, mcp, side_by_side, table
from tests.cluster.nodes import together, variables
from tests.harness.programs import Postgres, Redis
from tests.harness.server import ADMIN_KEY, Server

_CALL = {"name": "weather_0", "arguments": {"city": "Hangzhou"}}
_AGENTS = 6  # It divides evenly among one, two and three nodes.


def run():
    with Postgres() as postgres:
        against_peers(postgres)
        rows = [
            [name, count, *cost(postgres, count, workload)]
            for name, workload in (("A", tool_calls), ("M", messages))
            for count in (1, 2, 3)
        ]
    print("All processes share this machine's cores, so calls/s does not show what more machines would add.\n")
    table(["Workload", "Nodes", "Calls/s", "Node CPU ms", "Redis CPU ms", "PostgreSQL CPU ms"], rows)


def against_peers(postgres):
    with Nginx() as upstream, Redis() as redis, fastmcp(upstream.url) as peer:
        stores = variables(postgres.new_database(), redis.url)
        with agent_reach(upstream.url, **stores) as node:
            servers = {"FastMCP": peer, "A cluster node": node}
            a = side_by_side({name: (_shot(server), server) for name, server in servers.items()})
    with queues.taskiq() as peer, queues.agent_reach(redis=True, database=postgres) as node:
        m = queues.side_by_side({"taskiq": peer, "A cluster node": node}, 64)
    rows = [
        [workload, name, one.rate, one.rate / figures[baseline].rate, one.p99_ms]
        for workload, baseline, figures in (("A", "FastMCP", a), ("M", "taskiq", m))
        for name, one in figures.items()
    ]
    table(["Workload", "System", "Calls/s", "x peer", "p99 ms"], rows)


def cost(postgres, count, workload):
    """The calls are counted in the ledger, so the CPU time includes that of writing them there."""
    with ExitStack() as stack:
        redis = stack.enter_context(Redis())
        nodes, drive = workload(stack, count, variables(postgres.new_database(), redis.url))

        def reading():
            stats = nodes[0].request("GET", "/v1/admin/stats", ADMIN_KEY).json()
            return stats["calls"], cpu_seconds(*nodes), cpu_seconds(redis), cpu_seconds(postgres)

        drive(1)
        before, rate, after = reading(), drive(SECONDS * min(ROUNDS, 2)), reading()
    calls, *spent = (late - early for early, late in zip(before, after, strict=True))
    return rate, *(seconds * 1000 / calls for seconds in spent)


def tool_calls(stack, count, stores):
    upstream = stack.enter_context(Nginx())
    roomy = {"tenants": [{"name": "default", "max_concurrent": 100}]}  # Or the nodes would share ten slots.
    nodes = stack.enter_context(together([agent_reach(upstream.url, 10, roomy, **stores) for _ in range(count)]))

    def drive(seconds):
        with ThreadPoolExecutor(count) as threads:
            return sum(threads.map(lambda node: load(_shot(node), node, 32 // count, seconds).rate, nodes))

    return nodes, drive


def messages(stack, count, stores):
    """Callers and agents are spread evenly, so with several nodes most messages cross from one to another."""
    agents = [{"name": f"bench.echo.n{n}.v1", "keyEnv": f"KEY_{n}", "abilities": ["echo*"]} for n in range(_AGENTS)]
    config = {"apps": [{"name": "bench", "keyEnv": "BENCH_KEY", "can_call": ["*"]}], "agents": agents}
    keys = {f"KEY_{n}": agent_key(n) for n in range(_AGENTS)}
    nodes = stack.enter_context(together([Server(config, BENCH_KEY=KEY, **keys, **stores) for _ in range(count)]))
    for number, node in enumerate(nodes):
        stack.enter_context(queues.End("worker", "reach", node.url, number * _AGENTS // count, _AGENTS // count, 64))
    callers = [stack.enter_context(queues.End("caller", "reach", node.url, 1)).process for node in nodes]

    def drive(seconds):
        for caller in callers:
            print(64 // count, seconds, file=caller.stdin, flush=True)
        return sum(got["count"] / got["seconds"] for got in (json.loads(one.stdout.readline()) for one in callers))

    return nodes, drive


def _shot(server):
    return mcp(f"{server.url}/mcp", KEY, "tools/call", _CALL)
