"""agent messages: one caller, two worker processes, a 200-byte echo, 64 in flight"""

from contextlib import ExitStack

from benchmarks.queues import agent_reach, nats, side_by_side, taskiq
from benchmarks.rig import table
from tests.harness.programs import Postgres


def run():
    with ExitStack() as stack:
        wanted = {
            "NATS JetStream, a bare broker": nats(),
            "taskiq on Redis Streams": taskiq(),
            "taskiq, syncing every write": taskiq("always"),
            "Agent-Reach, embedded": agent_reach(),
            "Agent-Reach, embedded, not idempotent": agent_reach(BENCH_ABILITY="echo_once"),
            "Agent-Reach, embedded, 64 callers and 50 agents": agent_reach(agents=50, callers=64, capacity=8),
            "Agent-Reach, Redis and SQLite": agent_reach(redis=True),
            "Agent-Reach, Redis and PostgreSQL": agent_reach(redis=True, database=stack.enter_context(Postgres())),
        }
        systems = {name: stack.enter_context(one) for name, one in wanted.items()}
        busy, alone = side_by_side(systems, 64), side_by_side(systems, 1)
    peer = busy["taskiq on Redis Streams"].rate
    rows = [[name, one.rate, one.rate / peer, one.cpu_ms, one.p99_ms, alone[name].p50_ms] for name, one in busy.items()]
    table(["System", "Round trips/s", "x taskiq", "CPU ms", "p99 ms", "p50 ms at 1 in flight"], rows)
