"""Groups a conversation's events into exchanges: a user's turn and the reply to it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from backchat import events


@dataclass
class Exchange:
    """A turn and its reply. Either may be missing."""

    turn: events.UserTurn | None = None
    started: events.ReplyStarted | None = None
    done: events.ReplyDone | None = None
    clauses: list[str] = field(default_factory=list)
    actions: list[events.ReplyAction] = field(default_factory=list)
    pauses: int = 0
    error: str | None = None

    @property
    def t(self) -> float:
        return self.turn.start if self.turn else next((e.t for e in (self.started, self.done) if e), 0.0)

    @property
    def transcript(self) -> str:
        return self.turn.text if self.turn else ""

    @property
    def reply(self) -> str:
        return self.done.text if self.done else " ".join(self.clauses)

    @property
    def heard(self) -> str:
        return self.done.heard if self.done else self.reply

    @property
    def speaker(self) -> str:
        return next((event.npc for event in (self.started, self.done) if event and event.npc), "agent")

    @property
    def delay(self) -> events.Delay | None:
        return self.started.delay if self.started else None

    @property
    def interrupted(self) -> bool:
        return self.done is not None and self.done.interrupted


def exchanges_in(history: Iterable[events.Event]) -> list[Exchange]:
    exchanges: list[Exchange] = []
    unanswered: list[Exchange] = []
    by_reply: dict[int, Exchange] = {}
    for event in history:
        if isinstance(event, events.UserTurn):
            exchanges.append(Exchange(event))
            unanswered.append(exchanges[-1])
        if (reply := getattr(event, "reply", None)) is None:
            continue
        if reply not in by_reply:
            # A new reply belongs to the character's oldest unanswered turn, since turns are answered in order
            # and before anything else.
            waiting = (
                at for at, other in enumerate(unanswered) if other.turn and other.turn.npc == event.npc
            )
            if (at := next(waiting, None)) is None:
                exchanges.append(Exchange())
            by_reply[reply] = exchanges[-1] if at is None else unanswered.pop(at)
        exchange = by_reply[reply]
        match event:
            case events.ReplyStarted():
                exchange.started = event
            case events.ReplyText():
                exchange.clauses.append(event.text)
            case events.ReplyPaused():
                exchange.pauses += 1
            case events.ReplyAction():
                exchange.actions.append(event)
            case events.Error():
                exchange.error = event.message
            case events.ReplyDone():
                exchange.done = event
    return exchanges
