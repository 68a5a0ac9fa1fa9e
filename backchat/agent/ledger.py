"""What the parts of the core share: the decisions of this step, the replies in hand, and fresh ids."""

import itertools
from dataclasses import replace

from backchat.agent.calls import Calls
from backchat.agent.commands import Command
from backchat.agent.history import Entry
from backchat.agent.reply_state import ReplyState
from backchat.agent.signals import Signal
from backchat.events import Event

Decision = Command | Event | Signal


class Ledger:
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
