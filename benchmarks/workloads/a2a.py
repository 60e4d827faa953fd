"""A2A: a 200-byte echo, 32 in flight, to our agents and through the gateway to an outside one"""

import asyncio
import statistics
import time
import uuid
from contextlib import ExitStack

import aiohttp
import uvloop

from benchmarks.gateways import KEY
from benchmarks.peers.a2a_echo import NAME
from benchmarks.rig import GATEWAY_CORE, OTHER_CORE, ROUNDS, SECONDS, Figures, Peer, cpu_seconds, median, table
from tests.harness.server import Server

AGENT_KEY = "benchmark-agent-key-0123456789abcdefgh"
TEXT = "x" * 200


def over_a2a():
    message = {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": [{"text": TEXT}]}
    params = {"message": message, "configuration": {"historyLength": 0}}
    return {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": params}


def over_rest(ability):
    return lambda: {"payload": TEXT, "abilities": [ability], "msg_id": uuid.uuid4().hex}


async def load(url, body, server, in_flight):
    """Not wrk: each message needs an id of its own, or the gateway would only repeat its first answer."""
    latencies, headers = [], {"Authorization": f"Bearer {KEY}", "A2A-Version": "1.0"}

    async def repeat(session):
        while (sent := time.perf_counter()) < began + SECONDS:
            async with session.post(url, json=body()) as response:
                answer = await response.text()
            assert response.status == 200 and TEXT in answer, answer
            latencies.append(time.perf_counter() - sent)

    async with aiohttp.ClientSession(headers=headers) as session:
        cpu, began = cpu_seconds(server), time.perf_counter()
        await asyncio.gather(*(repeat(session) for _ in range(in_flight)))
        seconds, cpu = time.perf_counter() - began, cpu_seconds(server) - cpu
    cuts = statistics.quantiles(latencies, n=100, method="inclusive")
    return Figures(len(latencies) / seconds, cpu * 1000 / len(latencies), cuts[49] * 1000, cuts[98] * 1000)


def run():
    with ExitStack() as stack:
        sdk, outside = (stack.enter_context(Peer("a2a_echo", prefix=core)) for core in (GATEWAY_CORE, OTHER_CORE))
        config = {
            "apps": [{"name": "bench", "keyEnv": "BENCH_KEY", "can_call": ["*"]}],
            "agents": [{"name": NAME, "keyEnv": "AGENT_KEY", "abilities": ["echo"]}],
            "sources": [{"name": "far", "type": "a2a", "url": outside.url}],
        }
        ours = stack.enter_context(Server(config, prefix=GATEWAY_CORE, BENCH_KEY=KEY, AGENT_KEY=AGENT_KEY))
        stack.enter_context(Peer("a2a_echo", ours.url, AGENT_KEY, prefix=OTHER_CORE))
        contenders = {
            "a2a-sdk's server, tasks in memory": (sdk.url, over_a2a, sdk),
            "Agent-Reach, A2A to an agent": (f"{ours.url}/a2a/{NAME}", over_a2a, ours),
            "Agent-Reach, REST to the same agent": (f"{ours.url}/v1/messages", over_rest("echo"), ours),
            "Agent-Reach, REST to an a2a-sdk server": (f"{ours.url}/v1/messages", over_rest("far.echo"), ours),
        }
        rounds = [
            {(name, n): uvloop.run(load(*one, n)) for name, one in contenders.items() for n in (32, 1)}
            for _ in range(ROUNDS)
        ]
    rows = []
    for name in contenders:
        busy, alone = (median([one[name, n] for one in rounds]) for n in (32, 1))
        rows.append([name, busy.rate, busy.cpu_ms, busy.p99_ms, alone.p50_ms])
    table(["Server", "Tasks/s", "CPU ms of the server", "p99 ms", "p50 ms at 1 in flight"], rows)
