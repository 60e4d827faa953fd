"""Both ends of workload M on each system: `worker|caller SYSTEM URL [NUMBER ...]`.

A worker prints a line once it is ready. A caller reads `IN_FLIGHT SECONDS` lines and answers each with its figures.
"""

import asyncio
import json
import os
import statistics
import sys
import time
from typing import TypedDict

import orjson
import uvloop

PAYLOAD = {"id": 7, "text": "x" * 182}  # 200 bytes.


class Echo(TypedDict):
    id: int
    text: str


def agent_key(number):
    return f"benchmark-agent-key-0123456789abcdef-{number}"


async def reach_worker(url, first, count, capacity):
    from agent_reach import Agent

    async def echo(payload: Echo) -> Echo:
        return payload

    async def start(number):
        agent = Agent(f"bench.echo.n{number}.v1", url=url, key=agent_key(number), max_concurrent=capacity)
        agent.ability("echo", idempotent=True)(echo)
        agent.ability("echo_once")(echo)
        return await agent.__aenter__()

    return [
        agent
        for at in range(first, first + count, 100)
        for agent in await asyncio.gather(*map(start, range(at, min(at + 100, first + count))))
    ]


async def reach_caller(url):
    from agent_reach import Client

    client, abilities = Client(url, key=os.environ["BENCH_KEY"]), [os.environ.get("BENCH_ABILITY", "echo")]

    async def send():
        return (await client.send(PAYLOAD, abilities=abilities)).output

    return send


def _taskiq(url):
    from taskiq.serializers import ORJSONSerializer
    from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

    results = RedisAsyncResultBackend(url, result_ex_time=60, serializer=ORJSONSerializer())
    broker = RedisStreamBroker(url).with_result_backend(results).with_serializer(ORJSONSerializer())

    @broker.task(task_name="echo")
    async def echo(payload):
        return payload

    return broker, echo


async def taskiq_worker(url, *_):
    from taskiq.receiver import Receiver

    broker, _ = _taskiq(url)
    broker.is_worker_process = True
    await broker.startup()
    return asyncio.create_task(
        Receiver(broker, max_async_tasks=100, max_prefetch=100, run_startup=False).listen(asyncio.Event())
    )


async def taskiq_caller(url):
    broker, echo = _taskiq(url)
    await broker.startup()

    async def send():
        return (await (await echo.kiq(PAYLOAD)).wait_result(check_interval=0.005)).return_value

    return send


async def nats_worker(url, *_):
    import nats

    connection = await nats.connect(url)
    stream = connection.jetstream()
    await stream.add_stream(name="work", subjects=["work"], retention="workqueue", storage="file")

    async def echo(message):
        await connection.publish(message.headers["reply"], orjson.dumps(orjson.loads(message.data)))
        await message.ack()

    return await stream.subscribe("work", queue="workers", cb=echo, manual_ack=True)


async def nats_caller(url):
    import nats

    connection, waiting = await nats.connect(url), {}
    inbox, numbers = connection.new_inbox(), iter(range(2**62))

    async def answered(message):
        waiting.pop(message.subject).set_result(orjson.loads(message.data))

    await connection.subscribe(f"{inbox}.*", cb=answered)

    async def send():
        subject = f"{inbox}.{next(numbers)}"
        answer = waiting[subject] = asyncio.get_running_loop().create_future()
        await connection.publish("work", orjson.dumps(PAYLOAD), headers={"reply": subject})
        return await answer

    return send


async def measure(senders, in_flight, seconds):
    latencies, began = [], time.perf_counter()

    async def repeat(send):
        while (sent := time.perf_counter()) < began + seconds:
            assert await send() == PAYLOAD
            latencies.append(time.perf_counter() - sent)

    await asyncio.gather(*(repeat(senders[number % len(senders)]) for number in range(in_flight)))
    cuts = statistics.quantiles(latencies, n=100)
    return {"count": len(latencies), "seconds": time.perf_counter() - began, "p50": cuts[49], "p99": cuts[98]}


async def main(role, system, url, *numbers):
    start, numbers = globals()[f"{system}_{role}"], [int(number) for number in numbers]
    kept = await start(url, *numbers) if role == "worker" else [await start(url) for _ in range(numbers[0])]
    print("ready", flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        print(json.dumps(await measure(kept, *map(int, line.split()))), flush=True)
    os._exit(0)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
