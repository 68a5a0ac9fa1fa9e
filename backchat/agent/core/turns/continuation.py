"""Joins a turn to the one before it, when the reply between them had only cut into a pause."""

from backchat.agent.core.character import CharacterState
from backchat.agent.core.replies.reply import ReplyState
from backchat.pipeline.voice.speech import join_clauses

# Speech that starts before this much of a reply has played continues the last turn, and is no barge-in.
CONTINUATION_SECONDS = 0.6


class Continuation:
    def __init__(self) -> None:
        self.earlier_text = ""
        """The text of the turn that the open one continues."""
        self._previous: tuple[ReplyState, float] | None = None
        """The reply to the last turn and that turn's start, while the two turns may still become one."""

    def with_earlier_text(self, text: str) -> str:
        return join_clauses([self.earlier_text, text])

    def allow(self, reply: ReplyState, turn_start: float) -> None:
        self._previous = reply, turn_start

    def rule_out(self) -> None:
        self._previous = None

    def start_turn(self, over: ReplyState | None) -> None:
        if not (self._previous and self._previous[0] is over and over.position < CONTINUATION_SECONDS):
            self.rule_out()

    def join(self, character: CharacterState) -> float | None:
        """If the speaker had only paused, retract the reply and return when their last turn began."""
        last, self._previous = self._previous, None
        if last is None:
            return None
        reply, began = last
        is_latest = character.name == reply.request.character and character.last_reply == reply.id
        if not (reply.interrupted and is_latest and reply.request.trigger and not reply.has_acted):
            return None
        reply.retract()
        self.earlier_text = reply.request.trigger.text
        return began
