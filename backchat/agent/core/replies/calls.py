"""Tracks the actions that await results, and requests the replies that follow those results."""

from collections.abc import Iterator
from dataclasses import replace

from backchat.agent.core.replies.reply import ReplyState
from backchat.agent.messages import commands

MAX_OPEN = 1024


class Calls:
    def __init__(self) -> None:
        self.open: dict[str, ReplyState] = {}
        self._awaiting_follow_up: dict[int, tuple[ReplyState, commands.AnswerAction]] = {}

    @property
    def awaited(self) -> bool:
        return bool(self._awaiting_follow_up) or any(
            reply.persona.awaits_results for reply in self.open.values()
        )

    def add(self, call: str, reply: ReplyState) -> None:
        self.open[call] = reply
        if len(self.open) > MAX_OPEN:
            del self.open[next(iter(self.open))]  # a game is not obliged to send results

    def answer(self, answer: commands.AnswerAction) -> None:
        if (reply := self.open.pop(answer.call, None)) is None:
            return
        if answer.respond or (answer.respond is None and reply.id not in self._awaiting_follow_up):
            self._awaiting_follow_up[reply.id] = reply, answer
        has_more = any(other is reply for other in self.open.values())
        if has_more and not reply.persona.awaits_results and not answer.respond:
            self._awaiting_follow_up.pop(reply.id, None)

    def forget(self, character: str) -> None:
        self.open = {call: reply for call, reply in self.open.items() if reply.request.character != character}

    def follow_ups(self) -> Iterator[commands.RequestReply]:
        """A request for a follow-up to each reply that is over and whose results are in."""
        for reply, answer in list(self._awaiting_follow_up.values()):
            is_waiting = reply.persona.awaits_results and any(other is reply for other in self.open.values())
            if is_waiting or not (reply.finished or reply.interrupted):
                continue
            del self._awaiting_follow_up[reply.id]
            if not reply.interrupted and (answer.respond or not reply.text):
                # A follow-up may call nothing, so that calls and results cannot alternate for ever.
                options = replace(reply.persona.options, allowed=(), required=False)
                yield commands.RequestReply(
                    answer.character, persona=replace(reply.persona, options=options), id=answer.id
                )
