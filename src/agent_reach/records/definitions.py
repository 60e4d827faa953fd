"""The current definitions, and every version that they ever had."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Select, select, update

from agent_reach.model.document import Row
from agent_reach.model.wire import ANY, encode
from agent_reach.records.bulk import Bulk
from agent_reach.records.database import Database
from agent_reach.records.schema import changes, definitions, state

_SAVE = Bulk.upsert(definitions)
_REMEMBER = Bulk.upsert(changes)
_NEVER_IN_HISTORY = ("sealed", "hash")


class DefinitionRecords:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def revision(self) -> int:
        return int(await self.stated("revision") or 0)

    async def stated(self, name: str) -> str | None:
        query = select(state.c.value).where(state.c.name == name)
        value: str | None = await self._database.read(lambda connection: connection.scalar(query))
        return value

    async def since(self, revision: int) -> list[Row]:
        """The rows that changed after a revision, deleted ones too."""
        return await self._rows(select(definitions).where(definitions.c.revision > revision))

    async def append(self, rows: Sequence[Row], *, after: int) -> bool:
        """Store one atomic change, unless another has been stored since the revision `after`."""

        def work(connection: Connection) -> bool:
            at_revision = (state.c.name == "revision") & (state.c.value == str(after))
            if not connection.execute(update(state).where(at_revision).values(value=str(rows[-1].revision))).rowcount:
                return False
            _SAVE.run(connection, [_columns(row, ()) for row in rows])
            _REMEMBER.run(connection, [_columns(row, _NEVER_IN_HISTORY) for row in rows])
            return True

        return await self._database.write(work)

    async def history(self, *, limit: int, before: int | None = None, **equal: str | int | None) -> list[Row]:
        """Versions, the newest first, narrowed by any of tenant, kind, name and version."""
        query = select(changes).filter_by(**{name: value for name, value in equal.items() if value is not None})
        if before is not None:
            query = query.where(changes.c.revision < before)
        return await self._rows(query.order_by(changes.c.revision.desc()).limit(limit))

    async def settle(self, name: str, value: str) -> str:
        """The value that the first server to start gave this name."""

        def work(connection: Connection) -> str:
            Bulk("INSERT INTO state (name, value) VALUES {} ON CONFLICT DO NOTHING", 2).run(connection, [(name, value)])
            return str(connection.scalar(select(state.c.value).where(state.c.name == name)))

        return await self._database.write(work)

    async def _rows(self, query: Select[Any]) -> list[Row]:
        def work(connection: Connection) -> list[Row]:
            found = connection.execute(query).mappings().all()
            return [Row(**{**row, "body": row["body"] and ANY.decode(row["body"])}) for row in found]

        return await self._database.read(work)


def _columns(row: Row, omit: Sequence[str]) -> tuple[Any, ...]:
    body = None if row.body is None else encode({k: v for k, v in row.body.items() if k not in omit}).decode()
    return tuple(body if column.name == "body" else getattr(row, column.name) for column in definitions.columns)
