"""the cost of a message with 10 and 2,000 agents, and with 100,000 messages waiting"""

import asyncio
import resource

from agent_reach import Client
from benchmarks.gateways import KEY
from benchmarks.queues import agent_reach
from benchmarks.rig import ROUNDS, SECONDS, cpu_seconds, median, table

WAITING = 100_000
IN_FLIGHT = 8  # Few enough that ten agents have no larger batches than two thousand, so that routing is what differs.


async def leave_waiting(url):
    async with Client(url, key=KEY) as client:
        for start in range(0, WAITING, 1000):
            results = await asyncio.gather(
                *(client.send(start + number, abilities="unserved") for number in range(1000))
            )
            assert {result.reason for result in results} == {"no_matched_agent"}


def measure(system):
    system.measure(IN_FLIGHT, 1)
    before = cpu_seconds(*system.servers)
    runs = [system.measure(IN_FLIGHT, SECONDS) for _ in range(ROUNDS)]
    spent = cpu_seconds(*system.servers) - before
    return [median(runs).rate, spent * 1000 / sum(run.rate * SECONDS for run in runs)]


def run():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    rows = []
    for store in ("embedded", "Redis"):
        with agent_reach(agents=10, redis=store == "Redis") as system:
            rows.append([store, 10, 0, *measure(system)])
            asyncio.run(leave_waiting(system.servers[0].url))
            rows.append([store, 10, WAITING, *measure(system)])
        with agent_reach(agents=2000, redis=store == "Redis") as system:
            rows.append([store, 2000, 0, *measure(system)])
    table(["Store", "Agents", "Waiting", "Round trips/s", "Server and store CPU ms"], rows)
