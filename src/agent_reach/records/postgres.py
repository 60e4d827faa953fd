"""PostgreSQL, through asyncpg."""

import asyncio
from typing import Any

import asyncpg
from sqlalchemy import Connection
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.ext.asyncio import create_async_engine

from agent_reach.model.errors import Effect, ReachError
from agent_reach.records.database import Database, T, Work, migrate, unavailable

_MIGRATION_LOCK = 0x52454143_48000001
_SERVER_LOCK = 0x52454143_48000002
_FAULTS = (SQLAlchemyError, OSError, asyncpg.PostgresError, asyncpg.InterfaceError)


class Postgres(Database):
    def __init__(self, url: str) -> None:
        self._url = url
        self._engine = create_async_engine(
            "postgresql+asyncpg://", async_creator=self._connect, pool_size=4, max_overflow=6, pool_timeout=3
        )
        self._presence: Any = None

    async def open(self, *, alone: bool) -> None:
        def prepare(connection: Connection) -> None:
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
            migrate(connection)

        try:
            self._presence = await self._connect()
            lock = "pg_try_advisory_lock" if alone else "pg_try_advisory_lock_shared"
            for _ in range(20):  # A server that was just killed takes a moment to let go.
                if await self._presence.fetchval(f"SELECT {lock}({_SERVER_LOCK})"):
                    break
                await asyncio.sleep(0.1)
            else:
                raise ReachError(
                    "misconfigured",
                    "Another server is using this database. To run several, give each the same AGENT_REACH_REDIS_URL.",
                )
        except (*_FAULTS, ValueError) as error:
            raise unavailable("PostgreSQL", error) from None
        await self.write(prepare)

    async def read(self, work: Work[T]) -> T:
        return await self.write(work)

    async def write(self, work: Work[T]) -> T:
        effect = Effect.NONE
        try:
            async with self._engine.connect() as connection:
                result = await connection.run_sync(work)
                effect = Effect.UNKNOWN  # A commit whose answer is lost may still have happened.
                await connection.commit()
                return result
        except _FAULTS as error:
            raise unavailable("PostgreSQL", error, effect) from None

    async def close(self) -> None:
        await self._engine.dispose()
        if self._presence is not None:
            self._presence.terminate()

    async def _connect(self) -> Any:
        return await asyncpg.connect(
            self._url, timeout=2, command_timeout=60, server_settings={"application_name": "agent-reach"}
        )
