"""The actions that await their results, and the replies that those results call for."""

from collections.abc import Iterator
from dataclasses import replace

from backchat.agent.core.replies.reply import ReplyState
from backchat.agent.messages import commands

MAX_OPEN = 1024


class Calls:
    def __init__(self) -> None:
        self.open: dict[str, ReplyState] = {}
        self._to_follow: dict[int, tuple[ReplyState, commands.AnswerAction]] = {}

    @property
    def awaited(self) -> bool:
        return bool(self._to_follow) or any(reply.persona.awaits_results for reply in self.open.values())

    def add(self, call: str, reply: ReplyState) -> None:
        self.open[call] = reply
        if len(self.open) > MAX_OPEN:
            del self.open[next(iter(self.open))]  # a game need not answer

    def answer(self, answer: commands.AnswerAction) -> None:
        if (reply := self.open.pop(answer.call, None)) is None:
            return
        if answer.respond or (answer.respond is None and reply.id not in self._to_follow):
            self._to_follow[reply.id] = reply, answer
        has_more = any(other is reply for other in self.open.values())
        if has_more and not reply.persona.awaits_results and not answer.respond:
            self._to_follow.pop(reply.id, None)

    def forget(self, character: str) -> None:
        self.open = {call: reply for call, reply in self.open.items() if reply.request.character != character}

    def follow_ups(self) -> Iterator[commands.RequestReply]:
        """One for each reply that is over, and whose results are in."""
        for reply, answer in list(self._to_follow.values()):
            is_waiting = reply.persona.awaits_results and any(other is reply for other in self.open.values())
            if is_waiting or not (reply.finished or reply.interrupted):
                continue
            del self._to_follow[reply.id]
            if not reply.interrupted and (answer.respond or not reply.text):
                # In words only, or a character and a program could trade actions and results for ever.
                options = replace(reply.persona.options, allowed=(), required=False)
                yield commands.RequestReply(
                    answer.character, persona=replace(reply.persona, options=options), id=answer.id
                )
