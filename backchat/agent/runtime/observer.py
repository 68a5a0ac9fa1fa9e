"""What a conversation shows to a recorder."""

from collections.abc import Callable

from backchat.agent.messages.observations import Observation
from backchat.audio_io.audio import Audio
from backchat.events import Event
from backchat.pipeline.trace import Tracer


class Observer:
    """This one looks away. Only `end` may wait, and the methods for audio may be called on any thread."""

    tracer: Tracer | None = None

    def begin(self, clock: Callable[[], float], complain: Callable[[str], None]) -> None:
        pass

    async def end(self) -> None:
        pass

    def observed(self, t: float, observation: Observation) -> None:
        pass

    def emitted(self, event: Event) -> None:
        pass

    def heard(self, microphone: str, at: float, audio: Audio) -> None:
        """What the agent listens to, from `at` on the timeline."""

    def captured(self, audio: Audio) -> None:
        """What the microphone has just picked up, echo and all."""

    def played(self, character: str, audio: Audio) -> None:
        """What the character's loudspeaker has just taken."""
