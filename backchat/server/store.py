"""Characters' memories in SQLite or PostgreSQL. Every released version of the schema must keep opening."""

import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sql
from sqlalchemy.exc import ArgumentError, DBAPIError, IntegrityError, SQLAlchemyError

from backchat.errors import BackchatError, InputError
from backchat.threads import in_thread

T = TypeVar("T")

VERSION = 1
# Without these timeouts, an unreachable database could block a call for hours.
_POSTGRESQL_DEFAULTS = {"connect_timeout": "5", "keepalives_idle": "5", "tcp_user_timeout": "10000"}

_tables = sql.MetaData()
_schema = sql.Table(
    "backchat_schema", _tables, sql.Column("version", sql.Integer, primary_key=True, autoincrement=False)
)
_memories = sql.Table(
    "backchat_memories",
    _tables,
    sql.Column("world", sql.Text, primary_key=True),
    sql.Column("npc", sql.Text, primary_key=True),
    sql.Column("revision", sql.BigInteger, nullable=False),
    sql.Column("memory", sql.Text, nullable=False),
)


@dataclass(frozen=True)
class Row:
    revision: int
    memory: str


class Store:
    """Uses optimistic locking: a write names the revision that it replaces, so no update is lost."""

    def __init__(self, engine: sql.Engine) -> None:
        self._engine = engine

    def __str__(self) -> str:
        url = self._engine.url
        return f"the store {url.database}" + (f" at {url.host}" if url.host else "")

    async def read(self, world: str, npc: str) -> Row | None:
        query = sql.select(_memories.c.revision, _memories.c.memory).filter_by(world=world, npc=npc)
        found = await self._transact(lambda connection: connection.execute(query).first())
        return Row(*found) if found else None

    async def write(self, world: str, npc: str, memory: str, after: int) -> bool:
        """False if the row is no longer at revision `after`. A row that does not exist is at 0."""
        new = {"revision": after + 1, "memory": memory}
        update = sql.update(_memories).filter_by(world=world, npc=npc, revision=after).values(new)
        statement = update if after else sql.insert(_memories).values(world=world, npc=npc, **new)
        counted = statement.execution_options(preserve_rowcount=True)
        try:
            return await self._transact(lambda connection: connection.execute(counted).rowcount == 1)
        except IntegrityError:
            return False

    async def create_schema(self) -> None:
        # Try twice: replicas that start together race to create the tables, and the loser then finds them.
        with suppress(BackchatError, IntegrityError):
            await self._transact(_make_tables)
        if (version := await self._transact(_make_tables)) > VERSION:
            raise InputError(
                f"{self} has version {version}, and this backchat reads up to {VERSION}: upgrade it"
            )

    async def _transact(self, work: Callable[[sql.Connection], T]) -> T:
        def run() -> T:
            with self._engine.begin() as connection:
                return work(connection)

        try:
            return await in_thread(run)
        except IntegrityError:
            raise
        except SQLAlchemyError as error:
            cause = str(error.orig if isinstance(error, DBAPIError) else error).partition("\n")[0]
            raise BackchatError(f"{self} failed: {cause}") from None


@asynccontextmanager
async def open_store(address: str) -> AsyncIterator[Store]:
    """`address` is a SQLite file, or a URL."""
    try:
        url = _url(address)
        # SQLite needs no pool, since a file opens quickly.
        pool = sql.NullPool if url.get_backend_name() == "sqlite" else sql.QueuePool
        engine = sql.create_engine(url, poolclass=pool, pool_pre_ping=True)
    except ModuleNotFoundError:
        raise InputError(
            "PostgreSQL needs the extra `postgres`: in backchat's folder, run pip install '.[postgres]'"
        ) from None
    try:
        store = Store(engine)
        await store.create_schema()
        yield store
    finally:
        await in_thread(engine.dispose)


def _url(address: str) -> sql.URL:
    if "://" not in address:
        return sql.URL.create("sqlite", database=str(Path(os.path.expanduser(address)).absolute()))
    with suppress(ArgumentError, ValueError):
        url = sql.make_url(address)
        if url.get_backend_name() in ("postgres", "postgresql"):
            return url.set(drivername="postgresql+psycopg", query={**_POSTGRESQL_DEFAULTS, **url.query})
        if url.get_backend_name() == "sqlite" and url.database:
            return _url(url.database)
    raise InputError("server.store should be a file's name, or postgresql://USER:PASSWORD@HOST/DATABASE")


def _make_tables(connection: sql.Connection) -> int:
    """Create the tables if they are missing, and return the store's schema version."""
    newest = sql.select(sql.func.max(_schema.c.version))
    if sql.inspect(connection).has_table(_schema.name) and (version := connection.scalar(newest)):
        return int(version)
    for table in _tables.sorted_tables:
        connection.execute(sql.schema.CreateTable(table, if_not_exists=True))
    connection.execute(sql.insert(_schema).values(version=VERSION))
    return VERSION
