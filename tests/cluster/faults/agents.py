"""A process of agents for the fault run: `URL JOURNAL FIRST COUNT [careless]`.

Each handler notes its start in the journal before it does anything. Careless agents call every ability idempotent.
"""

import asyncio
import json
import logging
import os
import sys

from agent_reach import Agent

CAPACITY = 4


def name_of(number):
    return f"faults.run.n{number}.v1"


def key_of(number):
    return f"fault-run-agent-key-0123456789abcdef-{number}"


def build(url, journal, number, careless):
    agent, running = Agent(name_of(number), url=url, key=key_of(number), max_concurrent=CAPACITY), set()

    def serve(ability, work, idempotent=False):
        @agent.ability(ability, idempotent=idempotent or careless)
        async def handler(payload, ctx):
            running.add(ctx.audit_id)
            os.write(journal, json.dumps([ability, payload["token"], len(running)]).encode() + b"\n")
            try:
                await work(payload, ctx)
            finally:
                running.discard(ctx.audit_id)
            return payload

    async def pause(payload, ctx):
        await asyncio.sleep(payload.get("takes", 0))

    async def relay(payload, ctx):
        _ = (await ctx.call("order", {"token": payload["token"] + "/order"})).output
        # It does not wait, so that relays which fill every instance cannot be waiting for each other.
        sent = await ctx.send({"token": payload["token"] + "/charge"}, abilities=["charge"], timeout=3, wait=0)
        if sent.finished:
            _ = sent.output

    serve("echo", pause, idempotent=True)
    serve("charge", pause)
    serve("relay", relay)
    return agent


async def main(url, path, first, count, careless=False):
    journal = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    agents = [build(url, journal, number, bool(careless)) for number in range(int(first), int(first) + int(count))]
    await asyncio.gather(*(agent.__aenter__() for agent in agents))
    await asyncio.to_thread(sys.stdin.read)  # Until the run that started it has ended.
    os._exit(0)


if __name__ == "__main__":
    logging.basicConfig(level=logging.ERROR)
    asyncio.run(main(*sys.argv[1:]))
