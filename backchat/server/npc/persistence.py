"""Keeps a session's characters in the store, and holds each `reply.done` back until its turn is there."""

import asyncio
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from backchat import events
from backchat.agent.messages import commands
from backchat.agent.messages.memory import Memory
from backchat.agent.messages.merge import with_known_ids
from backchat.agent.runtime.session import Session
from backchat.errors import BackchatError, ProtocolError
from backchat.server import wire
from backchat.server.npc import answers, memory
from backchat.server.npc.characters import CharacterRegistry, Role
from backchat.server.npc.stored_memory import StoredMemory

if TYPE_CHECKING:
    from backchat.server.store import Store

# This is short because all of a socket's later messages wait behind an acknowledgement.
ACKNOWLEDGE_SECONDS = 2.0
OPEN_SECONDS = 10.0

Write = asyncio.Task[str | None]


class MemoryPersistence:
    def __init__(self, store: "Store | None", session: Session, characters: CharacterRegistry) -> None:
        self._store = store
        self._session = session
        self._characters = characters
        self._rows: dict[str, StoredMemory] = {}
        self._overdue: set[Write] = set()

    @property
    def has_store(self) -> bool:
        return self._store is not None

    def require_store(self) -> "Store":
        if self._store is None:
            raise ProtocolError("unsupported", "a world needs a store: start the server with --store")
        return self._store

    async def load(self, world: str, npc: str) -> tuple[StoredMemory, memory.Saved | None]:
        """Read a character's row."""
        row = StoredMemory(self.require_store(), world, npc)
        await self.finish(npc)
        try:
            async with asyncio.timeout(OPEN_SECONDS):
                return row, await row.read()
        except TimeoutError:
            raise ProtocolError("store_failed", f"the store gave no answer in {OPEN_SECONDS:g} s") from None
        except BackchatError as error:
            raise ProtocolError("store_failed", str(error)) from None

    async def overwrite(self, world: str, npc: str, role: Role, known: Memory) -> StoredMemory:
        """Put the game's own memory in a character's row, whatever that holds."""
        row = StoredMemory(self.require_store(), world, npc)
        await self.finish(npc)
        if failure := await _failure_of([row.save(role, known)], OPEN_SECONDS):
            raise ProtocolError("store_failed", failure)
        return row

    def track(self, npc: str, row: StoredMemory, stored: Memory) -> None:
        """Start saving a character that has just been opened with the memory `stored`."""

        def on_merge(base: Memory, theirs: Memory) -> None:
            if self._rows.get(npc) is row:
                self._session.apply(commands.MergeMemory(npc, base, theirs))

        self._rows[npc] = row
        row.follow(with_known_ids(stored, self._session.query.memory(npc)), on_merge)
        self.save([npc])

    def save(self, npcs: Iterable[str]) -> list[Write]:
        """Start writing these characters and their scenes' other members, who have heard the same."""
        query = self._session.query
        names = {member for npc in npcs for member in query.scene_members(npc) if member in self._rows}
        return [self._rows[name].save(self._characters.roles[name], query.memory(name)) for name in names]

    def acknowledge(self, done: events.ReplyDone) -> asyncio.Future[list[wire.Json]] | None:
        """What to send in place of `done`, if anything of its turn is to be stored."""
        writes = self.save([done.npc or ""])
        return asyncio.create_task(self._acknowledge(done, writes)) if writes else None

    async def flush(self) -> None:
        await _failure_of(self.save(self._rows), OPEN_SECONDS)

    def untrack(self, npc: str) -> None:
        self._rows.pop(npc, None)

    async def finish(self, npc: str) -> None:
        """Stop and save a character before it is closed or replaced. That is refused if the save fails."""
        if npc in self._rows:
            self._session.apply(commands.Stop(npc))
            if failure := await _failure_of(self.save([npc]), OPEN_SECONDS):
                raise ProtocolError(
                    "store_failed", f"{npc} stays open, since its memory is not stored: {failure}"
                )

    async def _acknowledge(self, done: events.ReplyDone, writes: list[Write]) -> list[wire.Json]:
        self._overdue = {write for write in self._overdue if not write.done()}
        failure = await _failure_of(writes, 0 if self._overdue else ACKNOWLEDGE_SECONDS)
        self._overdue |= {write for write in writes if not write.done()}
        answer = answers.ReplyDone(**vars(done), stored=not failure).to_dict()
        if not failure:
            return [answer]
        message = f"this turn is not stored yet, and goes with the next: {failure}"
        return [
            events.Error(done.t, "store_failed", message, done.reply, npc=done.npc, id=done.id).to_dict(),
            answer,
        ]


async def _failure_of(writes: Collection[Write], seconds: float) -> str | None:
    """Why the writes are not all done within `seconds`, or None. Late ones are not cancelled."""
    if writes and (await asyncio.wait(writes, timeout=seconds))[1]:
        return "the store is slow to answer"
    return next(filter(None, (write.result() for write in writes)), None)
