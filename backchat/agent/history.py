"""What a character remembers: what was said to it, and the part of its replies that was heard."""

from collections.abc import Iterator
from dataclasses import dataclass

from backchat.pipeline.interfaces import Message


@dataclass(frozen=True)
class Prompt:
    """A snapshot of a history. `first` counts the messages that have already left it."""

    instructions: str
    turns: tuple[Message, ...]
    first: int = 0

    @property
    def messages(self) -> list[Message]:
        return [Message("system", self.instructions), *self.turns]

    def then(self, message: Message) -> "Prompt":
        return Prompt(self.instructions, (*self.turns, message), self.first)

    def without_last(self) -> "Prompt":
        return Prompt(self.instructions, self.turns[:-1], self.first)

    def starting_at(self, first: int) -> "Prompt":
        first = max(first, self.first)
        return Prompt(self.instructions, self.turns[first - self.first :], first)

    def shortenings(self) -> Iterator["Prompt"]:
        """This prompt, then ever shorter ones, down to the instructions and the last exchange.

        Each step drops the older half at once. Dropping a turn at a time would change the
        prompt's beginning on every turn, and the LLM would have to read all of it again.
        """
        yield self
        openings = [index for index, turn in enumerate(self.turns) if index and turn.role == "user"]
        while openings:
            opening, *openings = openings[len(openings) // 2 :]
            yield self.starting_at(self.first + opening)
