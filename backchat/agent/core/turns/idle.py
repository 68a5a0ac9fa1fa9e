"""Measures how long a player has been silent since the last reply, in the microphone's own audio."""

import math

from backchat.agent.core.character import CharacterState


class IdleTimer:
    def __init__(self) -> None:
        self.since: float | None = None
        """When the silence began. None during a reply, and after a turn until its reply has ended."""
        self._reply_end = -math.inf

    def update(self, character: CharacterState, t: float, now: float) -> None:
        """`t` is the session's time, and `now` the microphone's."""
        if character.is_replying:
            self.since = None
        elif character.sounds_until != self._reply_end:
            self._reply_end = character.sounds_until
            self.since = now + max(0.0, character.sounds_until - t)

    def stop(self, character: CharacterState) -> None:
        self.since, self._reply_end = None, character.sounds_until
