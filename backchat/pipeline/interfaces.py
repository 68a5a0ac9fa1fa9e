"""What the agent asks of its models. Engines implement these, and neither side imports the other.

Cancelling a call withdraws its work from the engine.
"""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from backchat.audio_io.audio import Samples
from backchat.config.settings import LlmSettings
from backchat.errors import PromptTooLong
from backchat.pipeline.gate import Deadline
from backchat.pipeline.graph import Flow
from backchat.pipeline.speech import Speech

VAD_FRAME = 512
"""Samples in each frame that a voice detector is given: 32 ms."""


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant"]
    text: str


def alternating(messages: Sequence[Message]) -> list[Message]:
    """Without empty messages, and with neighbours of one role joined, as chat templates demand."""
    merged: list[Message] = []
    for message in messages:
        if not (text := message.text.strip()):
            continue
        if merged and merged[-1].role == message.role:
            text = f"{merged.pop().text} {text}"
        merged.append(Message(message.role, text))
    return merged


def check_room(tokens: int, settings: LlmSettings, *, preparing: bool = False) -> None:
    """While preparing, room is also kept for the user's next turn, so old turns leave between replies."""
    room = settings.context - settings.max_tokens
    if tokens + (min(room // 4, 128) if preparing else 0) > room:
        raise PromptTooLong(
            f"the prompt needs {tokens} tokens, but only {room} fit beside the reply: "
            "shorten it, raise llm.context or lower llm.max_tokens"
        )


class LanguageModel(Protocol):
    """Both calls raise `PromptTooLong` if the messages leave no room for a reply."""

    async def generate(self, messages: Sequence[Message], deadline: Deadline) -> AsyncIterator[str]:
        """The reply's text, which is written only as fast as it is read."""

    async def prepare(self, messages: Sequence[Message]) -> None:
        """Get ready, when there is nothing more urgent, for a user's turn after these messages."""


class Voice(Protocol):
    def speak(self, clauses: Flow[str], deadline: Deadline) -> Flow[Speech]:
        """Attach this voice's stages to the graph."""


class Recogniser(Protocol):
    async def transcribe(self, samples: Samples, hints: Sequence[str], deadline: Deadline) -> str:
        """The words in `samples`, or nothing if they hold no speech."""


class TurnModel(Protocol):
    async def finished(self, samples: Samples, deadline: Deadline) -> float:
        """The probability that the speaker has had their say."""


class VoiceStream(Protocol):
    async def probability(self, frame: Samples) -> float:
        """The probability that the next frame of this microphone holds speech."""


class VoiceDetector(Protocol):
    def stream(self) -> VoiceStream: ...
