"""The hooks through which a recorder follows a session."""

from collections.abc import Callable

from backchat.agent.messages.observations import Observation
from backchat.audio_io.audio import Audio
from backchat.events import Event
from backchat.pipeline.trace import Tracer


class Observer:
    """The default does nothing. Only `end` may wait, and the audio methods may be called on any thread."""

    tracer: Tracer | None = None

    def begin(self, clock: Callable[[], float], notify: Callable[[str], None]) -> None:
        """`notify` emits a notice in the session."""

    async def end(self) -> None:
        """This may be called more than once."""

    def observed(self, t: float, observation: Observation) -> None:
        pass

    def emitted(self, event: Event) -> None:
        pass

    def heard(self, microphone: str, at: float, audio: Audio) -> None:
        """Audio that the agent listens to, which starts at `at` on the session's clock."""

    def captured(self, audio: Audio) -> None:
        """Audio that the microphone has just picked up, before echo cancellation."""

    def played(self, character: str, audio: Audio) -> None:
        """Audio that the character's loudspeaker has just taken."""
