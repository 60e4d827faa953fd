"""The deliveries that an instance holds: each runs once, and its answer is kept until the server confirms it."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cachetools import LRUCache
from msgspec import Raw
from msgspec.structs import replace

from agent_reach.client.caller import Client
from agent_reach.client.handlers import BlockingContext, Context, Handler
from agent_reach.client.results import CallError
from agent_reach.client.sockets import to_json
from agent_reach.model.errors import Problem
from agent_reach.model.frames import Ack, Attempt, Confirmed, Delivery
from agent_reach.model.wire import MAX_FRAME_BYTES

log = logging.getLogger("agent_reach.agent")


class _Run:
    __slots__ = ("context", "delivery", "task")

    def __init__(self, delivery: Delivery, context: Context) -> None:
        self.delivery = delivery
        self.context = context
        self.task: asyncio.Task[None]


class Work:
    def __init__(
        self, handlers: Mapping[str, Handler], client: Client, capacity: int, answer: Callable[[Ack], None]
    ) -> None:
        self._handlers = handlers
        self._client = client
        self._capacity = capacity
        self._answer = answer
        self._threads = ThreadPoolExecutor(capacity, "agent-reach-handler")
        self.running: dict[str, _Run] = {}
        self.unconfirmed: dict[Attempt, Ack] = {}
        # Answers that came too late to count. If their messages come again, the work need not be done again.
        self._late: LRUCache[str, Ack] = LRUCache(2 * MAX_FRAME_BYTES, lambda ack: 1024 + len(ack.output))
        self.accepting = True
        self.busy_seconds = 0.0
        self.shortest_lease = float("inf")
        self.on_short_lease: Callable[[], None] = lambda: None

    def holding(self) -> list[Attempt]:
        return [*((audit_id, run.delivery.attempt) for audit_id, run in self.running.items()), *self.unconfirmed]

    def deliver(self, delivery: Delivery) -> None:
        audit_id = delivery.audit_id
        if delivery.timeout < self.shortest_lease:
            self.shortest_lease = delivery.timeout
            self.on_short_lease()
        run = self.running.get(audit_id)
        if run is not None and not run.context.cancelled:
            run.delivery = run.context._delivery = delivery  # Still at it: the answer will serve this attempt.
        elif self._late.currsize and (earlier := self._late.pop(audit_id, None)) is not None:
            self._finish(replace(earlier, attempt=delivery.attempt))
        elif run is not None or not self.accepting or len(self.running) >= self._capacity:
            self._finish(Ack(audit_id, delivery.attempt, unstarted=True))
        else:
            run = self.running[audit_id] = _Run(delivery, Context(self._client, delivery))
            run.task = asyncio.create_task(self._run(run))

    def confirm(self, frame: Confirmed) -> None:
        for attempt in frame.acks:
            self.unconfirmed.pop(attempt, None)
        for attempt in frame.late:
            ack = self.unconfirmed.pop(attempt, None)
            if ack is not None and ack.error is None and not ack.unstarted:
                self._late[ack.audit_id] = ack

    def cancel(self, audit_id: str, attempt: int) -> None:
        run = self.running.get(audit_id)
        if run is not None and run.delivery.attempt == attempt and not run.context.cancelled:
            run.context.cancelled = True
            # Soon, not now: a task that is cancelled before its first step never runs, and so would never answer.
            asyncio.get_running_loop().call_soon(run.task.cancel)

    def close(self) -> None:
        self._threads.shutdown(wait=False)

    async def _run(self, run: _Run) -> None:
        began, output, problem = time.monotonic(), b"null", None
        try:
            output = to_json(await self._handle(run))
            if len(output) > MAX_FRAME_BYTES:
                output, problem = (
                    b"null",
                    Problem("output_too_large", f"The output is larger than {MAX_FRAME_BYTES:,} bytes."),
                )
        except asyncio.CancelledError:
            problem = Problem("interrupted", "The handler was stopped before it had finished.", True)
        except CallError as error:
            # What a call further down says about repeating that call says nothing about repeating this one.
            problem = Problem(error.code, str(error), error.retryable and error.result is None)
        except Exception as error:
            log.exception("The handler of %s failed on %s", run.delivery.ability, run.delivery.audit_id)
            problem = Problem(
                "agent_error", f"{type(error).__name__}: {error}"[:10_000].encode(errors="replace").decode()
            )
        del self.running[run.delivery.audit_id]
        self.busy_seconds += time.monotonic() - began
        self._finish(Ack(run.delivery.audit_id, run.delivery.attempt, Raw(output), problem))

    async def _handle(self, run: _Run) -> Any:
        handler = self._handlers[run.delivery.ability]
        payload = handler.read(run.delivery.payload)
        if handler.is_async:
            return await (
                handler.function(payload, run.context) if handler.takes_context else handler.function(payload)
            )
        arguments = (payload, BlockingContext(run.context)) if handler.takes_context else (payload,)
        thread = asyncio.get_running_loop().run_in_executor(self._threads, handler.function, *arguments)
        try:
            return await asyncio.shield(thread)
        except asyncio.CancelledError:
            return await thread  # A thread cannot be stopped, and it holds its place until it ends.

    def _finish(self, ack: Ack) -> None:
        self.unconfirmed[ack.audit_id, ack.attempt] = ack
        self._answer(ack)
