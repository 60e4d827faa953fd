"""Random calls, crashes and clock jumps, driven through a real node on a real database, against promises 7 to 11."""

import asyncio
import sqlite3
from collections import Counter
from contextlib import closing, suppress
from random import Random

import pytest
from aiohttp import web
from msgspec import Raw

from agent_reach.app import running
from agent_reach.model.calls import Request, Route
from agent_reach.model.errors import Problem, ReachError
from agent_reach.model.frames import Ack, Heartbeat, Offer, Register
from agent_reach.model.identity import Administrator, Identity
from agent_reach.records.ledger import CallFilter
from agent_reach.settings import Settings

APP, AGENT = Identity("default", "app", "app"), Identity("default", "a.b.c.v1", "agent")
CAPACITY, MAX_WAITING, BACKOFF = 2, 6, [3, 9, 27]


class World:
    def __init__(self, seed, folder, upstream):
        self.random, self.root, self.lives, self.now = Random(seed), folder, 0, 1e9
        self.upstream = upstream
        upstream.handlers["/act"] = self.act
        self.effects, self.unrecorded_effects = Counter(), []
        self.starts, self.holding, self.stale = Counter(), {}, []
        self.told, self.counted = {}, {}

    @property
    def data(self):
        return self.root / str(self.lives)

    async def act(self, request):
        """The upstream of a tool that is not idempotent. Its key is the audit id."""
        audit_id, behaviour = request.headers["Idempotency-Key"], (await request.json())["behaviour"]
        self.effects[audit_id] += 1
        with closing(sqlite3.connect(self.data / "agent-reach.db")) as database:
            query = "SELECT 1 FROM live WHERE key LIKE ?1 UNION SELECT 1 FROM calls WHERE audit_id LIKE ?1"
            if not database.execute(query, [f"%{audit_id}"]).fetchall():
                self.unrecorded_effects.append(audit_id)
        if behaviour == "hang":
            await asyncio.sleep(1)
        if behaviour == "drop":
            request.transport.close()
        return web.json_response({}, status=503 if behaviour == "refuse" else 200)

    async def live(self, steps):
        """One life of the server. It ends in a crash: the next starts from the disk as it was at that instant."""
        settings = Settings.model_construct(data=self.data, admin_key="a" * 32, secret_key="s" * 32)
        before = asyncio.all_tasks()
        async with running(settings, {}, lambda: self.now, Random(self.random.random())) as self.node:
            await self.node.editor.apply(Administrator("test", "operator"), self.configuration())
            await self.register()
            await steps()
            heir = self.root / str(self.lives + 1)
            heir.mkdir()
            with (
                closing(sqlite3.connect(self.data / "agent-reach.db")) as old,
                closing(sqlite3.connect(heir / "agent-reach.db")) as new,
            ):
                old.backup(new)
            self.lives += 1
            for task in asyncio.all_tasks() - before:
                task.cancel()
            self.node.executions.clear()

    def configuration(self):
        executor = {"type": "http", "endpoint": self.upstream.url + "/act"}
        return {
            "tenants": [{"name": "default", "max_concurrent": 3, "max_waiting_messages": MAX_WAITING}],
            "apps": [{"name": "app", "can_call": ["*"]}],
            "agents": [{"name": AGENT.caller, "abilities": ["safe", "unsafe"]}],
            "tools": [{"name": "act", "executor": executor, "timeout": 0.1}],
            "routing": {"backoff": BACKOFF},
            "limits": {"breaker_failures": 1000},
        }

    async def register(self):
        offers = [Offer("safe", idempotent=True), Offer("unsafe")]
        frame = Register(offers, instance="one", max_concurrent=CAPACITY, holding=[*self.holding, *self.stale])
        self.instance, _ = await self.node.exchange.register(AGENT, frame)

    async def wander(self):
        steps = [self.call] * 3 + [self.send] * 3 + [self.collect] * 6 + [self.answer] * 5
        steps += [self.answer_late, self.fall_silent, self.work_on, self.jump, self.cancel]
        for _ in range(self.random.randint(10, 50)):
            await self.random.choice(steps)()
            inbox = await self.node.jobs.live.size("default", f"inbox/{self.instance.key}")
            assert inbox <= CAPACITY, "promise 11"

    async def call(self):
        arguments = {"behaviour": self.random.choice(["ok", "ok", "hang", "drop", "refuse"]), "n": self.random.random()}
        self.tell(await self.node.pipeline.call(APP, Request("test", arguments, "act", wait=0)))

    async def send(self):
        route = Route(abilities=(self.random.choice(["safe", "unsafe"]),), ttl=self.random.choice([50, 5000, 5000]))
        call = await self.node.pipeline.call(APP, Request("test", self.random.random(), None, route, 0))
        assert call.error is None or call.error.code == "queue_full", "promise 11"
        self.tell(call)

    async def collect(self):
        await self.register()
        await self.node.timers.tick()
        await asyncio.sleep(0.02)  # Waiting messages are routed in the background.
        for delivery in await self.node.exchange.poll(self.instance, 0, 10, asyncio.Event().wait()):
            if self.random.random() < 0.85:  # Else the reply was lost on its way.
                self.starts[delivery.audit_id] += 1
                self.holding[delivery.audit_id, delivery.attempt] = delivery

    async def answer(self):
        if self.holding:
            attempt = self.random.choice(list(self.holding))
            del self.holding[attempt]
            await self.acknowledge(attempt, Problem("busy", "", True) if self.random.random() < 0.3 else None)

    async def fall_silent(self):
        """The leases run out while it works on."""
        self.stale, self.holding = [*self.stale, *self.holding], {}
        self.now += 31
        await self.let_timers_run()

    async def answer_late(self):
        if self.stale:
            await self.acknowledge(self.stale.pop(), None)

    async def acknowledge(self, attempt, error):
        ack = Ack(*attempt, Raw(b"%d" % attempt[1]), error)
        counted, _ = await self.node.exchange.acknowledge(self.instance, [ack])
        if counted and error is None:
            self.counted[attempt[0]] = attempt[1]

    async def work_on(self):
        """Slow is not dead: whatever is renewed in time is still running long after its first lease."""
        await self.register()
        unwanted = await self.node.exchange.heartbeat(self.instance, Heartbeat(working=list(self.holding)))
        kept = [
            attempt
            for attempt, one in self.holding.items()
            if attempt not in unwanted and one.deadline > self.now + 100
        ]
        for _ in range(8):
            self.now += 8
            await self.node.exchange.heartbeat(self.instance, Heartbeat(working=kept))
        await self.let_timers_run()
        for audit_id, attempt in kept:
            job = await self.node.jobs.read("default", audit_id)
            assert (job.call.status, job.deliveries) == ("running", attempt), "promise 10"

    async def jump(self):
        self.now += self.random.choice([-5, 1, 10, 100])
        await self.let_timers_run()

    async def cancel(self):
        if self.told:
            with suppress(ReachError):
                call = await self.node.control.own_call(APP, self.random.choice(list(self.told)))
                self.tell(await asyncio.wait_for(self.node.control.cancel(call, "Never mind."), 30))

    async def let_timers_run(self):
        # Right after a jump the server doubts its own clock, so time moves on until that is over.
        for step in (0, *[1.9] * 6):
            self.now += step
            await self.node.timers.tick()

    def tell(self, call):
        earlier = self.told.get(call.audit_id)
        assert earlier is None or not earlier.finished or earlier.status == call.status, "a final state is final"
        self.told[call.audit_id] = call

    async def settle(self):
        for _ in range(200):
            self.now += 500
            await self.let_timers_run()
            await self.node.jobs.live.flush()
            self.ledger = {call.audit_id: call for call in await self.node.jobs.ledger.all(CallFilter())}
            if all(call.finished for call in self.ledger.values()):
                return
            await asyncio.sleep(0.02)


@pytest.mark.parametrize("seed", range(6))
async def test_the_promises_hold_through_crashes_and_clock_jumps(seed, tmp_path, upstream):
    world = World(seed, tmp_path, upstream)
    for _ in range(6):
        await world.live(world.wander)
    await world.live(world.settle)

    ledger = world.ledger
    assert (len(world.effects) > 0, world.unrecorded_effects) == (True, []), "promise 7"
    assert max(world.effects.values()) == 1, "promise 8"
    assert all(count == 1 for audit_id, count in world.starts.items() if ledger[audit_id].target == "unsafe"), (
        "promise 8"
    )
    for audit_id in world.effects:
        call = ledger[audit_id]
        assert call.status in ("succeeded", "unknown", "cancelled") or "HTTP 503" in call.error.message, (
            "unknown is not failed"
        )
    assert world.told.keys() <= ledger.keys() and all(call.finished for call in ledger.values()), "promise 9"
    for call in ledger.values():
        world.tell(call)
        assert call.attempts <= {"unsafe": 1, "safe": len(BACKOFF) + 1}.get(call.target, 3), "promises 8 and 11"
        if call.status == "succeeded" and call.agent:
            assert bytes(call.output) == b"%d" % world.counted[call.audit_id], "promise 10"
