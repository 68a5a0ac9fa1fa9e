"""One open character's row in the store."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from backchat.agent.messages.memory import Memory
from backchat.agent.messages.merge import merged, with_known_ids
from backchat.errors import BackchatError
from backchat.server import wire
from backchat.server.npc import memory
from backchat.server.npc.characters import Role

if TYPE_CHECKING:
    from backchat.server.store import Store

OnMerge = Callable[[Memory, Memory], None]
"""Called with what the row held before, and with what another writer has put there."""


class StoredMemory:
    """It writes one memory at a time, the latest. If another writer came first, their turns are merged in."""

    def __init__(self, store: "Store", world: str, npc: str) -> None:
        self.key = world, npc
        self._store = store
        self._revision = 0
        self._base: Memory | None = None
        """What the row holds at that revision. Without it, the next write replaces whatever is there."""
        self._on_merge: OnMerge = lambda *_: None
        self._latest: tuple[Role, Memory] | None = None
        self._written: tuple[Role, Memory] | None = None
        self._writing: asyncio.Task[str | None] | None = None

    async def read(self) -> memory.Saved | None:
        row = await self._store.read(*self.key)
        saved = memory.restore(wire.read(row.memory)) if row else None
        self._revision = row.revision if row else 0
        return saved

    def follow(self, base: Memory, on_merge: OnMerge) -> None:
        """`base` is what was read, as the character now has it."""
        self._base, self._on_merge = base, on_merge

    def save(self, role: Role, known: Memory) -> "asyncio.Task[str | None]":
        """The task ends once this memory or a later one is stored, or else says why it is not."""
        self._latest = role, known
        if self._writing is None or self._writing.done():
            self._writing = asyncio.create_task(self._write())
        return self._writing

    async def _write(self) -> str | None:
        try:
            while (latest := self._latest) and latest != self._written:
                role, known = latest
                value = memory.save(role.character, role.sheet, known)
                if await self._store.write(*self.key, wire.write(value), after=self._revision):
                    self._revision, self._written = self._revision + 1, latest
                    self._base = with_known_ids(memory.restore(value).memory, known)
                else:
                    await self._resolve_conflict()
        except BackchatError as error:
            return str(error)
        return None

    async def _resolve_conflict(self) -> None:
        if self._base is None:
            row = await self._store.read(*self.key)
            self._revision = row.revision if row else 0
        elif (saved := await self.read()) and self._latest:
            base, (role, ours) = self._base, self._latest
            theirs = self._base = with_known_ids(saved.memory, base)
            self._latest, self._written = (role, merged(base, ours, theirs)), None
            self._on_merge(base, theirs)
