"""Everything the core can learn. Each observation is plain data, so a journal of them replays exactly."""

from dataclasses import dataclass

from backchat.pipeline.reports import News
from backchat.pipeline.speech import Word


@dataclass(frozen=True)
class CharacterOpened:
    character: str
    instructions: str


@dataclass(frozen=True)
class MicrophoneOpened:
    player: str
    character: str


@dataclass(frozen=True)
class InputEnded:
    """No more turns will begin, so the conversation is over once all are answered."""


@dataclass(frozen=True)
class NamesExpected:
    names: tuple[str, ...]


@dataclass(frozen=True)
class FrameHeard:
    """One frame of a microphone, ending at `until` on the input's timeline."""

    player: str
    until: float
    speech_probability: float


@dataclass(frozen=True)
class Transcribed:
    """The answer to `Transcribe`. If the recogniser failed, `error` says why."""

    player: str
    text: str
    error: str | None = None


@dataclass(frozen=True)
class EndingJudged:
    """The answer to `JudgeEnding`: the probability that the turn is over, if the model could tell."""

    player: str
    until: float
    probability: float | None


@dataclass(frozen=True)
class LineTyped:
    player: str
    character: str
    text: str


@dataclass(frozen=True)
class ClauseWritten:
    reply: int
    text: str


@dataclass(frozen=True)
class SpeechWritten:
    """A `Speech` that has gone to the output, without its samples."""

    reply: int
    seconds: float
    text: str
    words: tuple[Word, ...]


@dataclass(frozen=True)
class GenerationEnded:
    reply: int
    error: str | None = None
    too_long: bool = False


@dataclass(frozen=True)
class ContextFilled:
    """Messages before number `keep_from` no longer fit the LLM's context."""

    character: str
    keep_from: int


Observation = (
    CharacterOpened
    | MicrophoneOpened
    | InputEnded
    | NamesExpected
    | FrameHeard
    | Transcribed
    | EndingJudged
    | LineTyped
    | ClauseWritten
    | SpeechWritten
    | GenerationEnded
    | ContextFilled
    | News
)
