"""A character's memory while it is open, with the changes that the core makes to it."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from backchat.agent.messages.memory import Entry, Memory


class History:
    def __init__(self, memory: Memory) -> None:
        self.summary = memory.summary
        self.unsummarised = list(memory.unsummarised)
        self.entries = list(memory.entries)
        self.revision = 0
        """Rises with each change that invalidates drafts. Notes do not, since a game may send many."""

    @property
    def memory(self) -> Memory:
        return Memory(self.summary, tuple(self.unsummarised), tuple(self.entries))

    def replace_all(self, memory: Memory) -> None:
        self.summary, self.unsummarised, self.entries = (
            memory.summary,
            list(memory.unsummarised),
            list(memory.entries),
        )
        self.revision += 1

    def find(self, entry_id: str) -> Entry | None:
        return next((entry for entry in self.entries if entry.id == entry_id), None)

    def add(self, entry: Entry, before: str | None = None) -> None:
        """Insert before the entry `before`, or else at the end. An empty keyed note removes its key."""
        if entry.key:
            if any((old.key, old.text) == (entry.key, entry.text) for old in self.entries):
                return
            self.entries = [old for old in self.entries if old.key != entry.key]
            if not entry.text:
                return
        self.entries.insert(self._index(before), entry)
        self.revision += entry.kind != "note"

    def add_action(self, entry: Entry, reply: str) -> None:
        """Insert an action right after its reply, ahead of any notes that came while that played."""
        later = self.entries[self._index(reply) + 1 :]
        self.add(entry, before=next((other.id for other in later if other.kind != "action"), None))

    def rewrite(self, entry: Entry) -> None:
        self.entries = [entry if old.id == entry.id else old for old in self.entries]
        self.revision += 1

    def set_text(self, entry_id: str, text: str) -> None:
        if (entry := self.find(entry_id)) and entry.text != text:
            self.rewrite(replace(entry, text=text))

    def remove(self, ids: Collection[str]) -> Sequence[Entry]:
        removed = [entry for entry in self.entries if entry.id in ids]
        self.entries = [entry for entry in self.entries if entry.id not in ids]
        return removed

    def _index(self, entry_id: str | None) -> int:
        return next((at for at, entry in enumerate(self.entries) if entry.id == entry_id), len(self.entries))
