"""What the agent asks of its models. Engines implement these, and neither side imports the other.

Cancelling a call withdraws its work from the engine.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from backchat.audio_io.audio import Samples
from backchat.config.settings import LlmSettings
from backchat.errors import PromptTooLong
from backchat.pipeline.actions import Action, Call
from backchat.pipeline.gate import Deadline
from backchat.pipeline.graph import Flow
from backchat.pipeline.speech import Speech

VAD_FRAME = 512
"""Samples in each frame that a voice detector is given: 32 ms."""
DUPLEX_RATE = 24_000
DUPLEX_FRAME = 1920
"""Samples in each step of a duplex model: 80 ms."""


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant"]
    text: str
    calls: tuple[Call, ...] = ()
    """What the assistant did, after saying `text`."""
    words: str = field(default="", compare=False)
    """What the speaker said, if `text` also tells who that was."""


@dataclass(frozen=True)
class Options:
    """What one reply may do. All `actions` are described to the model, so that its prompt stays warm."""

    actions: tuple[Action, ...] = ()
    allowed: tuple[str, ...] | None = None
    """The names of the actions that may be called now, if not all."""
    required: bool = False
    """Whether one of them must be."""
    max_tokens: int | None = None
    """A limit below `llm.max_tokens`."""


PLAIN = Options()


@dataclass(frozen=True)
class Usage:
    """What a reply has cost so far."""

    prompt_tokens: int = 0
    generated_tokens: int = 0
    prefill_seconds: float = 0.0
    generation_seconds: float = 0.0
    ran_out: bool = False
    """Whether the token limit ended it."""


Written = str | Call | Usage


@dataclass(frozen=True)
class Ending:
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


class LanguageModel(Protocol):
    """Both calls raise `PromptTooLong` if the messages leave no room for a reply."""

    async def generate(
        self, messages: Sequence[Message], deadline: Deadline, options: Options = PLAIN
    ) -> AsyncIterator[Written]:
        """The reply's text and valid calls, written only as fast as they are read.

        Each is preceded by the usage so far, and the whole usage comes last.
        """

    async def prepare(self, messages: Sequence[Message], options: Options = PLAIN) -> None:
        """Get ready, when there is nothing more urgent, for a user's turn after these messages."""

    async def weigh_ending(self, text: str, deadline: Deadline) -> Ending | None:
        """None if this model cannot tell."""


Prompt = str | Sequence[Message]
"""Raw text to go on from, or a chat."""


class TextModel(Protocol):
    """The LLM outside a conversation."""

    async def write(self, prompt: Prompt, settings: LlmSettings) -> AsyncGenerator[Written, None]:
        """Like `LanguageModel.generate`, with the sampling and token limit of `settings`."""

    async def logits(self, prompt: Prompt) -> NDArray[np.float32]:
        """The scores of the token that comes next."""


class Voice(Protocol):
    def speak(self, clauses: Flow[str], deadline: Deadline, speed: float = 1.0) -> Flow[Speech]:
        """Attach this voice's stages to the graph. `speed` is relative to `tts.speed`."""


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


@dataclass(frozen=True)
class Forced:
    """A frame that a duplex model must say, with the words that begin in it."""

    samples: Samples
    words: tuple[str, ...] = ()
    word_follows: bool = False


@dataclass(frozen=True)
class DuplexFrame:
    """`text` is the word piece, if any, that the model chose for itself. A space before it begins a word."""

    samples: Samples
    text: str = ""


class DuplexStream(Protocol):
    async def step(self, heard: Samples, forced: Forced | None) -> DuplexFrame:
        """One frame in and one out. The frame that comes out is the one begun a step earlier."""

    def reset(self) -> None: ...

    def close(self) -> None: ...


class DuplexModel(Protocol):
    def stream(self) -> DuplexStream: ...
