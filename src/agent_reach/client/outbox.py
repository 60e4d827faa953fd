"""A local file in which critical messages wait until the server has accepted them."""

import asyncio
import logging
import random
import secrets
import sqlite3
import time
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any

from agent_reach.client.connection import Connection
from agent_reach.client.results import CallError
from agent_reach.client.sockets import to_json
from agent_reach.model.calls import Meta, Reply
from agent_reach.model.wire import ANY

log = logging.getLogger(__name__)

# The server forgets a `msg_id` after a day. Past that, resending could deliver a message twice.
_SAFE_TO_RESEND = 23 * 3600


class Outbox:
    def __init__(self, path: str | PathLike[str], connection: Connection) -> None:
        self._path = Path(path)
        self._connection = connection
        self._resender: asyncio.Task[None] | None = None
        self._again = False
        self._path.touch(mode=0o600)
        self._sql(
            "CREATE TABLE IF NOT EXISTS outbox (msg_id TEXT PRIMARY KEY, stored_at REAL NOT NULL, body BLOB NOT NULL)"
        )

    async def send(self, body: dict[str, Any]) -> Reply:
        msg_id = body.setdefault("msg_id", secrets.token_hex(16))
        await asyncio.to_thread(
            self._sql, "INSERT OR IGNORE INTO outbox VALUES (?, ?, ?)", msg_id, time.time(), to_json(body)
        )
        reply = await self._offer(body)
        if reply is None:
            self.resend_soon()
        return reply or Reply("queued", None, None, "in_outbox", Meta())

    def resend_soon(self) -> None:
        self._again = True
        if self._resender is None or self._resender.done():
            self._resender = asyncio.create_task(self._resend())

    async def close(self) -> None:
        if self._resender is not None:
            self._resender.cancel()
            await asyncio.wait([self._resender])

    async def _offer(self, body: dict[str, Any]) -> Reply | None:
        """The server's verdict, or None if it should be asked again."""
        try:
            reply = await self._connection.ask("messages", body)
        except CallError:
            return None
        if (
            reply.status == "rejected"
            and reply.error
            and (reply.error.retryable or reply.error.code in ("unavailable", "internal"))
        ):
            return None
        await asyncio.to_thread(self._sql, "DELETE FROM outbox WHERE msg_id = ?", body["msg_id"])
        return reply

    async def _resend(self) -> None:
        pause = 0.2
        while self._again:
            self._again = False
            query = "SELECT msg_id, stored_at, body FROM outbox WHERE stored_at > ? ORDER BY rowid"
            for msg_id, _, body in await asyncio.to_thread(self._sql, query, time.time() - _SAFE_TO_RESEND):
                reply = await self._offer({**ANY.decode(body), "wait": 0})
                if reply is None:
                    self._again = True
                    await asyncio.sleep((pause := min(pause * 2, 5)) * random.uniform(0.5, 1))
                    break
                if reply.status == "rejected" and reply.error:
                    log.error("The server refused the message %s from the outbox: %s", msg_id, reply.error.message)
        for (msg_id,) in await asyncio.to_thread(
            self._sql, "SELECT msg_id FROM outbox WHERE stored_at <= ?", time.time() - _SAFE_TO_RESEND
        ):
            log.error(
                "The message %s is too old to resend safely. It stays in %s for a person to judge.", msg_id, self._path
            )
        if self._again:
            await self._resend()

    def _sql(self, statement: str, *values: Any) -> list[Any]:
        with closing(sqlite3.connect(self._path)) as database, database:
            return database.execute(statement, values).fetchall()
