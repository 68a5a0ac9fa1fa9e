"""What a character remembers: what it was told, what it did, and the part of its replies that was heard."""

import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from backchat.pipeline.actions import Call
from backchat.pipeline.interfaces import Message

UNNAMED = "player"
_NO_BRACKETS = str.maketrans("[]［］", "()()")
_NO_QUOTES = str.maketrans('"“”', "'''")


@dataclass(frozen=True)
class Entry:
    """Someone's `line`, a `note` from the program, or the character's own `reply` or `action`."""

    kind: Literal["line", "note", "reply", "action"]
    text: str = ""
    speaker: str = ""
    key: str = ""
    """A note with a key is a state of the world. It stays until another with that key replaces it."""
    call: Call | None = None
    id: str = ""

    @property
    def size(self) -> int:
        """About how many bytes it takes in a save file."""
        call = (self.call.name, self.call.arguments, self.call.result) if self.call else ()
        return 40 + len(json.dumps([self.text, self.speaker, self.key, *call], ensure_ascii=False).encode())


@dataclass(frozen=True)
class Memory:
    summary: str = ""
    leaving: tuple[Entry, ...] = ()
    """Entries that are out of the prompt, and not yet in the summary."""
    entries: tuple[Entry, ...] = ()


@dataclass(frozen=True)
class Prompt:
    """A snapshot of a history."""

    instructions: str
    entries: tuple[Entry, ...]
    summary: str = ""
    in_game: bool = False

    @property
    def messages(self) -> list[Message]:
        earlier = self.summary and f"What you remember from earlier: {self.summary}"
        messages = [Message("system", "\n".join(filter(None, [self.instructions, earlier])))]
        has_names = any(entry.speaker not in ("", UNNAMED) for entry in self.entries)
        for entry in self.entries:
            last = messages[-1]
            if entry.call:
                doer = messages.pop() if last.role == "assistant" else Message("assistant", "")
                messages.append(replace(doer, calls=(*doer.calls, entry.call)))
            elif not entry.text:
                continue
            elif entry.kind == "reply":
                messages.append(Message("assistant", entry.text))
            elif not self.in_game:
                messages.append(Message("user", f"[{entry.text}]" if entry.kind == "note" else entry.text))
            else:
                messages.append(Message("user", f"{as_line(entry, has_names)}\n", words=entry.text))
        return messages

    def answering(self, cue: Entry | None) -> "Prompt":
        """The prompt of a reply. An LLM needs something to answer, if only a silence."""
        prompt = replace(self, entries=(*self.entries, cue)) if cue else self
        last = prompt.messages[-1]
        return prompt if last.role == "user" or last.calls else prompt.answering(Entry("line", "..."))

    def shortenings(self) -> Iterator[tuple["Prompt", tuple[str, ...]]]:
        """This prompt, then ever shorter ones down to the last exchange, each with the ids that it lacks.

        Each step drops the older half at once. Dropping a turn at a time would change the
        prompt's beginning on every turn, and the LLM would have to read all of it again.
        """
        yield self, ()
        entries = self.entries
        openings = [at for at in range(1, len(entries)) if _opens_exchange(entries[at - 1], entries[at])]
        while openings:
            opening, *openings = openings[len(openings) // 2 :]
            state = tuple(entry for entry in entries[:opening] if entry.key)
            dropped = tuple(entry.id for entry in entries[:opening] if not entry.key)
            yield replace(self, entries=state + entries[opening:]), dropped


def as_line(entry: Entry, with_speaker: bool = True) -> str:
    """One line, which nothing that a player says can end, or pass off as the game's."""
    text = " ".join(entry.text.split()).translate(_NO_BRACKETS)
    if entry.kind == "note":
        return f"[{text}]"
    speaker = " ".join(entry.speaker.split()).translate(_NO_BRACKETS)
    if not (with_speaker and speaker):
        return text
    # Given "Ann: Hello", a small model is apt to go on with Ann's part of the script.
    return f'{speaker} says: "{text.translate(_NO_QUOTES)}"'


def _opens_exchange(before: Entry, entry: Entry) -> bool:
    return entry.kind in ("line", "note") or entry.kind == before.kind == "reply"


class History:
    def __init__(self, memory: Memory) -> None:
        self.summary = memory.summary
        self.leaving = list(memory.leaving)
        self.entries = list(memory.entries)
        self.revision = 0
        """Rises with each change that spoils a draft. A note does not, or a busy world would spoil all."""

    @property
    def memory(self) -> Memory:
        return Memory(self.summary, tuple(self.leaving), tuple(self.entries))

    def become(self, memory: Memory) -> None:
        self.summary, self.leaving, self.entries = memory.summary, list(memory.leaving), list(memory.entries)
        self.revision += 1

    def find(self, entry_id: str) -> Entry | None:
        return next((entry for entry in self.entries if entry.id == entry_id), None)

    def add(self, entry: Entry, before: str | None = None) -> None:
        """At the end, unless the entry `before` is here. A keyed note with no text only removes."""
        if entry.key:
            if any((old.key, old.text) == (entry.key, entry.text) for old in self.entries):
                return
            self.entries = [old for old in self.entries if old.key != entry.key]
            if not entry.text:
                return
        self.entries.insert(self._index(before), entry)
        self.revision += entry.kind != "note"

    def add_action(self, entry: Entry, reply: str) -> None:
        """Beside its reply, although notes may have come since that began."""
        later = self.entries[self._index(reply) + 1 :]
        self.add(entry, before=next((other.id for other in later if other.kind != "action"), None))

    def rewrite(self, entry: Entry) -> None:
        self.entries = [entry if old.id == entry.id else old for old in self.entries]
        self.revision += 1

    def remove(self, ids: Collection[str]) -> Sequence[Entry]:
        removed = [entry for entry in self.entries if entry.id in ids]
        self.entries = [entry for entry in self.entries if entry.id not in ids]
        return removed

    def _index(self, entry_id: str | None) -> int:
        return next((at for at, entry in enumerate(self.entries) if entry.id == entry_id), len(self.entries))
