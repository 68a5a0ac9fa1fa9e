"""Keeps a session's characters in the store, and holds each `reply.done` back until its turn is there."""

import asyncio
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from backchat import events
from backchat.agent.messages import commands
from backchat.agent.messages.memory import Memory
from backchat.agent.messages.merge import with_known_ids
from backchat.agent.runtime.runner import Runner
from backchat.errors import BackchatError, ProtocolError
from backchat.server import wire
from backchat.server.npc import answers, memory
from backchat.server.npc.characters import CharacterRegistry, Role
from backchat.server.npc.stored_memory import StoredMemory

if TYPE_CHECKING:
    from backchat.server.store import Store

# All of a socket's messages wait behind an acknowledgement, so that cannot wait as long as an opening.
ACKNOWLEDGE_SECONDS = 2.0
OPEN_SECONDS = 10.0

Write = asyncio.Task[str | None]


class MemoryPersistence:
    def __init__(self, store: "Store | None", runner: Runner, cast: CharacterRegistry) -> None:
        self._store = store
        self._runner = runner
        self._characters = cast
        self._shelves: dict[str, StoredMemory] = {}
        self._overdue: set[Write] = set()

    @property
    def has_store(self) -> bool:
        return self._store is not None

    def require_store(self) -> "Store":
        if self._store is None:
            raise ProtocolError("unsupported", "a world needs a store: start the server with --store")
        return self._store

    async def take(self, world: str, npc: str) -> tuple[StoredMemory, memory.Saved | None]:
        """Read a character's row."""
        shelf = StoredMemory(self.require_store(), world, npc)
        await self.settle(npc)
        try:
            async with asyncio.timeout(OPEN_SECONDS):
                return shelf, await shelf.read()
        except TimeoutError:
            raise ProtocolError("store_failed", f"the store gave no answer in {OPEN_SECONDS:g} s") from None
        except BackchatError as error:
            raise ProtocolError("store_failed", str(error)) from None

    async def replace(self, world: str, npc: str, role: Role, known: Memory) -> StoredMemory:
        """Put the game's own memory in a character's row, whatever that holds."""
        shelf = StoredMemory(self.require_store(), world, npc)
        await self.settle(npc)
        if failure := await _outcome([shelf.save(role, known)], OPEN_SECONDS):
            raise ProtocolError("store_failed", failure)
        return shelf

    def keep(self, npc: str, shelf: StoredMemory, stored: Memory) -> None:
        """For a character that has just been opened with the memory `stored`."""

        def on_merge(base: Memory, theirs: Memory) -> None:
            if self._shelves.get(npc) is shelf:
                self._runner.post(commands.MergeMemory(npc, base, theirs))

        self._shelves[npc] = shelf
        shelf.follow(with_known_ids(stored, self._runner.core.memory_of(npc)), on_merge)
        self.save([npc])

    def save(self, npcs: Iterable[str]) -> list[Write]:
        """With those who share a scene with them, and so have heard the same."""
        core = self._runner.core
        present = [core.characters[npc] for npc in npcs if self._shelves and npc in core.characters]
        names = {
            member.name for character in present for member in character.scene_members
        } & self._shelves.keys()
        return [
            self._shelves[name].save(self._characters.roles[name], core.memory_of(name)) for name in names
        ]

    def acknowledge(self, done: events.ReplyDone) -> asyncio.Future[list[wire.Json]] | None:
        """What to send in place of `done`, if anything of its turn is to be stored."""
        writes = self.save([done.npc or ""])
        return asyncio.create_task(self._acknowledge(done, writes)) if writes else None

    async def flush(self) -> None:
        await _outcome(self.save(self._shelves), OPEN_SECONDS)

    def forget(self, npc: str) -> None:
        self._shelves.pop(npc, None)

    async def settle(self, npc: str) -> None:
        """Before a character is closed or replaced, which is refused if that would lose its turns."""
        if npc in self._shelves:
            self._runner.post(commands.Stop(npc))
            if failure := await _outcome(self.save([npc]), OPEN_SECONDS):
                raise ProtocolError(
                    "store_failed", f"{npc} stays open, since its memory is not stored: {failure}"
                )

    async def _acknowledge(self, done: events.ReplyDone, writes: list[Write]) -> list[wire.Json]:
        self._overdue = {write for write in self._overdue if not write.done()}
        failure = await _outcome(writes, 0 if self._overdue else ACKNOWLEDGE_SECONDS)
        self._overdue |= {write for write in writes if not write.done()}
        answer = answers.ReplyDone(**vars(done), stored=not failure).to_dict()
        if not failure:
            return [answer]
        message = f"this turn is not stored yet, and goes with the next: {failure}"
        return [
            events.Error(done.t, "store_failed", message, done.reply, npc=done.npc, id=done.id).to_dict(),
            answer,
        ]


async def _outcome(writes: Collection[Write], seconds: float) -> str | None:
    """Why the writes are not all done, if they are not. Those that are late go on."""
    if writes and (await asyncio.wait(writes, timeout=seconds))[1]:
        return "the store is slow to answer"
    return next(filter(None, (write.result() for write in writes)), None)
