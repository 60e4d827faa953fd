"""Forgetting what is older than the retention period: finished calls, and definitions that were replaced."""

import asyncio

from sqlalchemy import Connection, delete, exists, select

from agent_reach.records.ledger import Ledger
from agent_reach.records.schema import changes

_BITE = 500


async def apply_retention(ledger: Ledger, before: float) -> None:
    # In small bites, so that calls get their turn at the database in between.
    while await ledger.forget(before, _BITE) + await ledger.database.write(lambda db: _forget_versions(db, before)):
        await asyncio.sleep(0.02)


def _forget_versions(connection: Connection, before: float) -> int:
    """A version stays for as long as a call that ran under it does: until its successor is past the period too."""
    old, new = changes.alias("earlier"), changes.alias("later")
    replaced = exists().where(
        *(new.c[name] == old.c[name] for name in ("tenant", "kind", "name")),
        new.c.version == old.c.version + 1,
        new.c.changed_at < before,
    )
    stale = select(old.c.revision).where(replaced).order_by(old.c.revision).limit(_BITE)
    return connection.execute(delete(changes).where(changes.c.revision.in_(stale))).rowcount
