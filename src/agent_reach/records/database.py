"""What the rest of the server knows of a database: run this function in a transaction, off the event loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from sqlalchemy import Connection, inspect, text

from agent_reach.model.errors import Effect, ReachError
from agent_reach.records.schema import HEAD

INCOMPLETE = "incomplete_copy"  # In the `state` table, while data is being moved in.
T = TypeVar("T")
Work = Callable[[Connection], T]


class Database(ABC):
    """Both methods raise `unavailable` when the database cannot do the work."""

    @abstractmethod
    async def open(self, *, alone: bool) -> None:
        """Connect and migrate. `alone` refuses a database that another server is using."""

    def check(self) -> None:  # noqa: B027
        """Raise `unavailable` if it is known to be away."""

    @abstractmethod
    async def read(self, work: Work[T]) -> T: ...

    @abstractmethod
    async def write(self, work: Work[T]) -> T:
        """Returns once the transaction is on disk."""

    @abstractmethod
    async def close(self) -> None: ...


def migrate(connection: Connection) -> None:
    """Bring the schema up to date. The caller holds a lock and a transaction."""
    current = None
    if inspect(connection).has_table("alembic_version"):
        current = connection.scalar(text("SELECT version_num FROM alembic_version"))
    if current == HEAD:
        return
    if current is not None and current > HEAD:
        raise ReachError(
            "misconfigured", f"The database has format {current}, but this release knows only up to {HEAD}. Upgrade it."
        )
    # Alembic takes a while to import, and most starts have nothing to migrate.
    from alembic.command import upgrade
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    upgrade(config, HEAD)


def unavailable(store: str, error: BaseException, effect: Effect = Effect.NONE) -> ReachError:
    # The driver's own error is used because SQLAlchemy's quotes the statement.
    cause = str(getattr(error, "orig", None) or error).partition("\n")[0] or "it does not answer"
    return ReachError("unavailable", f"{store} is unavailable: {cause.rstrip('.')}.", retry_after=1, effect=effect)
