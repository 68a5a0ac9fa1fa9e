"""What the parts of the core share: the decisions of this step, the replies in hand, and fresh ids."""

import itertools
from dataclasses import replace

from backchat.agent.core.replies.calls import Calls
from backchat.agent.core.replies.reply import ReplyState
from backchat.agent.messages.effects import Effect
from backchat.agent.messages.memory import Entry
from backchat.agent.messages.signals import Signal
from backchat.events import Event

Decision = Effect | Event | Signal


class CoreState:
    def __init__(self) -> None:
        self.t = 0.0
        self.decisions: list[Decision] = []
        self.replies: dict[int, ReplyState] = {}
        """Drafts, and replies under way."""
        self.finished: dict[int, ReplyState] = {}
        """The latest replies, whose place in the history can still be cut."""
        self.calls = Calls()
        self.reply_ids = itertools.count(1)
        self._entry_ids = itertools.count(1)

    def decide(self, *decisions: Decision) -> None:
        self.decisions += decisions

    def identified(self, entry: Entry) -> Entry:
        prefix = "call" if entry.call else "entry"
        return entry if entry.id else replace(entry, id=f"{prefix}_{next(self._entry_ids)}")
