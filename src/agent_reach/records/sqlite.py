"""The embedded database: one file, one writing thread, and a few reading ones."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sqlalchemy import Connection, create_engine
from sqlalchemy.exc import DBAPIError

from agent_reach.records.database import Database, T, Work, migrate, unavailable

_READERS = 4
_PRAGMAS = (
    "synchronous = FULL",
    "secure_delete = FAST",
    "temp_store = MEMORY",
    "journal_size_limit = 67108864",
    "wal_autocheckpoint = 4000",
)


class Sqlite(Database):
    """The lock on the data folder keeps other servers out, so `alone` always holds."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._engine = create_engine("sqlite:///file", creator=self._connect, pool_size=_READERS + 1)
        self._writer = ThreadPoolExecutor(1, "sqlite-writer")
        self._readers = ThreadPoolExecutor(_READERS, "sqlite-reader")
        self._connection: Connection | None = None

    async def open(self, *, alone: bool) -> None:
        def prepare(connection: Connection) -> None:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            connection.exec_driver_sql("BEGIN IMMEDIATE")  # The driver begins none for DDL.
            migrate(connection)

        self.path.touch(mode=0o600)
        await self.write(prepare)

    async def read(self, work: Work[T]) -> T:
        return await self._run(self._readers, self._read, work)

    async def write(self, work: Work[T]) -> T:
        return await self._run(self._writer, self._write, work)

    async def close(self) -> None:
        self._writer.shutdown()
        self._readers.shutdown()
        if self._connection is not None:
            self._connection.close()
        self._engine.dispose()

    async def _run(self, threads: ThreadPoolExecutor, how: Callable[[Work[T]], T], work: Work[T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, how, work)
        except (DBAPIError, sqlite3.Error) as error:
            raise unavailable("The ledger", error) from None

    def _read(self, work: Work[T]) -> T:
        with self._engine.connect() as connection:
            return work(connection)

    def _write(self, work: Work[T]) -> T:
        if self._connection is None:
            self._connection = self._engine.connect()
        with self._connection.begin():
            return work(self._connection)

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(
            self.path, timeout=2, isolation_level="IMMEDIATE", check_same_thread=False, cached_statements=256
        )
        for pragma in _PRAGMAS:
            connection.execute(f"PRAGMA {pragma}")
        return connection
