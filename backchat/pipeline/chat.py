"""The plain data that goes to an LLM and comes back from it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from backchat.config.settings import LlmSettings
from backchat.errors import PromptTooLong
from backchat.pipeline.actions import Action, Call


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant"]
    text: str
    calls: tuple[Call, ...] = ()
    """What the assistant did, after saying `text`."""
    words: str = field(default="", compare=False)
    """What the speaker said, if `text` also tells who that was."""


@dataclass(frozen=True)
class GenerationOptions:
    """What one reply may do. All `actions` are described to the model, so that its prompt stays warm."""

    actions: tuple[Action, ...] = ()
    allowed: tuple[str, ...] | None = None
    """The names of the actions that may be called now, if not all."""
    required: bool = False
    """Whether one of them must be."""
    max_tokens: int | None = None
    """A limit below `llm.max_tokens`."""


PLAIN = GenerationOptions()


@dataclass(frozen=True)
class Usage:
    """What a reply has cost so far."""

    prompt_tokens: int = 0
    generated_tokens: int = 0
    prefill_seconds: float = 0.0
    generation_seconds: float = 0.0
    ran_out: bool = False
    """Whether the token limit ended it."""


LlmChunk = str | Call | Usage


@dataclass(frozen=True)
class PunctuationOdds:
    """How likely an LLM finds it that a turn's last word is followed by a closing mark, and by a comma."""

    stop: float
    comma: float


def alternating(messages: Sequence[Message]) -> list[Message]:
    """Without empty messages, and with neighbours of one role joined, as chat templates demand.

    Nothing is joined to the end of a message with calls, since their results come between.
    """
    merged: list[Message] = []
    joint = " "
    for message in messages:
        if not (text := message.text.strip()) and not message.calls:
            continue
        if message.role == "assistant" and all(earlier.role == "system" for earlier in merged):
            merged.append(Message("user", "..."))  # the character spoke first
        if merged and merged[-1].role == message.role and not merged[-1].calls:
            text = f"{merged.pop().text}{joint}{text}".rstrip()
        merged.append(Message(message.role, text, message.calls))
        joint = "\n" if message.text.endswith("\n") else " "
    return merged


def check_room(tokens: int, settings: LlmSettings, *, preparing: bool = False) -> None:
    """While preparing, room is also kept for the user's next turn, so old turns leave between replies."""
    room = settings.context - settings.max_tokens
    if tokens + (min(room // 4, 128) if preparing else 0) > room:
        raise PromptTooLong(
            f"the prompt needs {tokens} tokens, but only {room} fit beside the reply: "
            "shorten it, raise llm.context or lower llm.max_tokens"
        )


TextOrChat = str | Sequence[Message]
"""Raw text to go on from, or a chat."""
