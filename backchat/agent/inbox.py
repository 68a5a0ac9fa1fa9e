"""Everything the core can learn. Each observation is plain data, so a journal of them replays exactly.

Recordings store these by class and field name: add to them, with defaults, and rename nothing.
"""

from dataclasses import dataclass, field

from backchat.agent.history import Entry, Memory
from backchat.agent.persona import Persona
from backchat.events import RequestId
from backchat.pipeline.actions import Call
from backchat.pipeline.interfaces import Ending, Usage
from backchat.pipeline.reports import News
from backchat.pipeline.speech import Word

# What a user or a program asks for.


@dataclass(frozen=True)
class CharacterOpened:
    character: str
    persona: Persona
    memory: Memory = field(default_factory=Memory)
    rewinds: bool = True
    """Whether its output can go back to the start of a word after a pause."""


@dataclass(frozen=True)
class CharacterChanged:
    character: str
    persona: Persona


@dataclass(frozen=True)
class CharacterClosed:
    character: str


@dataclass(frozen=True)
class SceneOpened:
    """The members hear each other from now on, and take `turns` turns unasked."""

    scene: str
    members: tuple[str, ...]
    turns: int = 0
    id: RequestId = None


@dataclass(frozen=True)
class SceneClosed:
    scene: str


@dataclass(frozen=True)
class MicrophoneOpened:
    """Sent again for the same microphone, it changes how that one is heard."""

    microphone: str
    player: str
    character: str
    push_to_talk: bool = False
    answered: bool = True
    """If not, its turns only join the history."""
    turn: dict[str, bool | float] = field(default_factory=dict)
    """The `turn` settings that differ for it."""
    id: RequestId = None


@dataclass(frozen=True)
class MicrophoneClosed:
    microphone: str


@dataclass(frozen=True)
class TurnEnded:
    microphone: str


@dataclass(frozen=True)
class TurnAbandoned:
    microphone: str


@dataclass(frozen=True)
class InputEnded:
    """No more turns will begin, so the conversation is over once all are answered."""


@dataclass(frozen=True)
class NamesExpected:
    names: tuple[str, ...]


@dataclass(frozen=True)
class ReplyAsked:
    """`cue` joins the history when the reply begins. With a `player`, it is a line that they typed."""

    character: str
    cue: Entry | None = None
    player: str | None = None
    script: str | None = None
    """The exact words to say."""
    persona: Persona | None = None
    """For this reply only."""
    id: RequestId = None


@dataclass(frozen=True)
class EntryAdded:
    character: str
    entry: Entry
    before: str | None = None


@dataclass(frozen=True)
class EntryRemoved:
    character: str
    entry: str


@dataclass(frozen=True)
class MemoryMerged:
    """Another conversation with this character has made `theirs` of the memory `base`."""

    character: str
    base: Memory
    theirs: Memory


@dataclass(frozen=True)
class ActionAnswered:
    character: str
    call: str
    result: str | None
    respond: bool | None = False
    """Whether the character then says something. With None, it does if it acted without a word."""
    id: RequestId = None


@dataclass(frozen=True)
class Stopped:
    """End the reply of a character, or of all, and the replies that wait."""

    character: str | None = None


@dataclass(frozen=True)
class Held:
    character: str | None
    held: bool


@dataclass(frozen=True)
class PlaybackReported:
    """The listener's own word on how much it has played. `final` says that it will play no more."""

    reply: int
    seconds: float
    final: bool = False


Request = (
    CharacterOpened
    | CharacterChanged
    | CharacterClosed
    | SceneOpened
    | SceneClosed
    | MicrophoneOpened
    | MicrophoneClosed
    | TurnEnded
    | TurnAbandoned
    | InputEnded
    | NamesExpected
    | ReplyAsked
    | EntryAdded
    | EntryRemoved
    | MemoryMerged
    | ActionAnswered
    | Stopped
    | Held
    | PlaybackReported
)

# What the microphones and the models find.


@dataclass(frozen=True)
class FrameHeard:
    """One frame of a microphone, ending `until` seconds into its audio."""

    microphone: str
    until: float
    speech_probability: float


@dataclass(frozen=True)
class GapPassed:
    """No audio came for a while. From here on, the microphone's time plus `offset` is the conversation's."""

    microphone: str
    offset: float


@dataclass(frozen=True)
class Transcribed:
    """The answer to `Transcribe`. If the recogniser failed, `error` says why."""

    microphone: str
    text: str
    error: str | None = None


@dataclass(frozen=True)
class EndingJudged:
    """The answer to `JudgeEnding`: the probability that the turn is over, if the model could tell."""

    microphone: str
    until: float
    probability: float | None


@dataclass(frozen=True)
class EndingWeighed:
    """The answer to `WeighEnding`."""

    microphone: str
    text: str
    ending: Ending | None


@dataclass(frozen=True)
class ClauseWritten:
    reply: int
    text: str
    usage: Usage = field(default_factory=Usage)


@dataclass(frozen=True)
class SpeechWritten:
    """A `Speech` that has gone to the output, without its samples."""

    reply: int
    seconds: float
    text: str
    words: tuple[Word, ...]


@dataclass(frozen=True)
class ActionWritten:
    """It comes after all the speech that precedes it."""

    reply: int
    call: Call


@dataclass(frozen=True)
class GenerationEnded:
    reply: int
    error: str | None = None
    too_long: bool = False
    usage: Usage = field(default_factory=Usage)


@dataclass(frozen=True)
class ContextFilled:
    """These entries no longer fit the LLM's context."""

    character: str
    entries: tuple[str, ...]


@dataclass(frozen=True)
class Summarised:
    """The answer to `Summarise`. If the LLM failed, it covers no entries."""

    character: str
    summary: str
    entries: tuple[str, ...]


Hearing = FrameHeard | GapPassed | Transcribed | EndingJudged | EndingWeighed
Writing = ClauseWritten | SpeechWritten | ActionWritten | GenerationEnded
Observation = Request | Hearing | Writing | ContextFilled | Summarised | News
