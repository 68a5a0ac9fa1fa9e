"""What a front end can ask of a session."""

from dataclasses import dataclass, field

from backchat.agent.messages.memory import Entry, Memory
from backchat.agent.messages.persona import Persona
from backchat.events import RequestId

# What a user or a program asks for.


@dataclass(frozen=True)
class OpenCharacter:
    character: str
    persona: Persona
    memory: Memory = field(default_factory=Memory)
    rewinds: bool = True
    """Whether its output can go back to the start of a word after a pause."""


@dataclass(frozen=True)
class UpdateCharacter:
    character: str
    persona: Persona


@dataclass(frozen=True)
class CloseCharacter:
    character: str


@dataclass(frozen=True)
class OpenScene:
    """The members hear each other from now on, and take `turns` turns unasked."""

    scene: str
    members: tuple[str, ...]
    turns: int = 0
    id: RequestId = None


@dataclass(frozen=True)
class CloseScene:
    scene: str


@dataclass(frozen=True)
class OpenMicrophone:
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
class CloseMicrophone:
    microphone: str


@dataclass(frozen=True)
class EndTurn:
    microphone: str


@dataclass(frozen=True)
class AbandonTurn:
    microphone: str


@dataclass(frozen=True)
class EndInput:
    """No more turns will begin, so the conversation is over once all are answered."""


@dataclass(frozen=True)
class ExpectNames:
    names: tuple[str, ...]


@dataclass(frozen=True)
class RequestReply:
    """`trigger` joins the history when the reply begins. With a `player`, it is a line that they typed."""

    character: str
    trigger: Entry | None = field(default=None, metadata={"alias": "cue"})
    player: str | None = None
    script: str | None = None
    """The exact words to say."""
    persona: Persona | None = None
    """For this reply only."""
    id: RequestId = None


@dataclass(frozen=True)
class AddEntry:
    character: str
    entry: Entry
    before: str | None = None


@dataclass(frozen=True)
class RemoveEntry:
    character: str
    entry: str


@dataclass(frozen=True)
class MergeMemory:
    """Another conversation with this character has made `theirs` of the memory `base`."""

    character: str
    base: Memory
    theirs: Memory


@dataclass(frozen=True)
class AnswerAction:
    character: str
    call: str
    result: str | None
    respond: bool | None = False
    """Whether the character then says something. With None, it does if it acted without a word."""
    id: RequestId = None


@dataclass(frozen=True)
class Stop:
    """End the reply of a character, or of all, and the replies that wait."""

    character: str | None = None


@dataclass(frozen=True)
class Hold:
    character: str | None
    held: bool


@dataclass(frozen=True)
class ReportPlayback:
    """The listener's own word on how much it has played. `final` says that it will play no more."""

    reply: int
    seconds: float
    final: bool = False


Command = (
    OpenCharacter
    | UpdateCharacter
    | CloseCharacter
    | OpenScene
    | CloseScene
    | OpenMicrophone
    | CloseMicrophone
    | EndTurn
    | AbandonTurn
    | EndInput
    | ExpectNames
    | RequestReply
    | AddEntry
    | RemoveEntry
    | MergeMemory
    | AnswerAction
    | Stop
    | Hold
    | ReportPlayback
)
