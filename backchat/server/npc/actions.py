"""Matches the game's results to the actions that they answer."""

from dataclasses import dataclass, replace

from cachetools import FIFOCache

from backchat import events
from backchat.agent import inbox
from backchat.agent.runner import Runner
from backchat.errors import Refusal
from backchat.server import wire
from backchat.server.npc.requests import LONGEST_TEXT, ActionResult

MOST_OPEN_CALLS = 1024


@dataclass
class _Call:
    npc: str
    reply: int
    had_words: bool | None = None
    """Unknown until its reply is over."""


class Results:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._calls: FIFOCache[str, _Call] = FIFOCache(MOST_OPEN_CALLS)
        self._of_reply: dict[int, list[_Call]] = {}
        self._early: dict[int, ActionResult] = {}

    def note(self, event: events.Event) -> None:
        if isinstance(event, events.ReplyAction) and event.npc:
            self._calls[event.call] = _Call(event.npc, event.reply)
            self._of_reply.setdefault(event.reply, []).append(self._calls[event.call])
        elif isinstance(event, events.ReplyDone):
            calls = self._of_reply.pop(event.reply, [])
            for call in calls:
                call.had_words = bool(event.text)
            if (early := self._early.pop(event.reply, None)) and not event.interrupted:
                self._respond(calls[0], early)

    def take(self, request: ActionResult) -> None:
        text = request.result if isinstance(request.result, str) else wire.write(request.result)
        if len(text) > LONGEST_TEXT:
            raise Refusal("limit", f"a result may have {LONGEST_TEXT} characters, and this has {len(text)}")
        if (call := self._calls.pop(request.call, None)) is None:
            raise Refusal("unknown_call", f"no action {request.call!r} is waiting for its result")
        self._runner.post(inbox.ActionAnswered(call.npc, request.call, text))
        if call.had_words is None:
            self._early[call.reply] = request
        elif request.respond or all(other.reply != call.reply for other in self._calls.values()):
            self._respond(call, request)

    def _respond(self, call: _Call, request: ActionResult) -> None:
        character = self._runner.core.characters.get(call.npc)
        if character and (not call.had_words if request.respond is None else request.respond):
            # In words only, or a character and a game could trade actions and results for ever.
            persona = replace(character.persona, options=replace(character.persona.options, allowed=()))
            self._runner.post(inbox.ReplyAsked(call.npc, persona=persona, id=request.id))
