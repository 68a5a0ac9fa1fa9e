"""Folds a recording's inbox through the real core, and checks what that decides."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

from backchat.agent.core.core import REVISION, Core
from backchat.agent.core.state import Decision
from backchat.agent.messages.observations import Observation
from backchat.agent.messages.signals import Signal
from backchat.config.loading import value_in
from backchat.config.settings import Settings
from backchat.errors import Notify
from backchat.events import Event
from backchat.recording.manifest import DECIDING, EVENTS
from backchat.recording.reader import Damaged, Recording
from backchat.recording.tags import TAGS

LONGEST_SHOWN = 300


@dataclass(frozen=True)
class Difference:
    t: float
    recorded: Sequence[Decision]
    replayed: Sequence[Decision]

    def __str__(self) -> str:
        lines = [f"The first decision that differs is at {self.t:.3f} s:"]
        for side, made in (("recorded", self.recorded), ("replayed", self.replayed)):
            lines += [f"  {side}: {text}" for text in [*map(_shown, made)] or ["nothing, at that moment"]]
        return "\n".join(lines)


def fold(recording: Recording, settings: Settings) -> Iterator[tuple[float, Observation, list[Decision]]]:
    core = Core(settings, recording.manifest.has_turn_model)
    for t, seen in recording.inbox():
        try:
            yield t, seen, core.step(t, seen)
        except (LookupError, ValueError, TypeError, ArithmeticError, AttributeError):
            raise Damaged(f"its {TAGS[type(seen)]} makes no sense after what came before") from None


class Replay:
    """Iterate over it for the events. That stops early at a `difference`, or at damage, which is told."""

    def __init__(self, recording: Recording, notify: Notify, own: Settings | None = None) -> None:
        self.difference: Difference | None = None
        self.t = 0.0
        self._recording = recording
        self._notify = notify
        self._is_checking = True
        self._end_of_log = f"{EVENTS} has no more lines"
        self._as_recorded = recording.manifest.settings_with(DECIDING)
        self._as_asked = recording.manifest.settings_with(DECIDING, own)

    def __iter__(self) -> Iterator[Event]:
        try:
            yield from self._checked()
        except Damaged as damage:
            self._notify(f"the recording ends early, at {self.t:.1f} s: {damage}")

    def _checked(self) -> Iterator[Event]:
        recording = self._recording
        logged = self._logged()
        changed = any(value_in(self._as_asked, key) != value_in(self._as_recorded, key) for key in DECIDING)
        other = Core(self._as_asked, recording.manifest.has_turn_model) if changed else None
        for t, seen, decisions in fold(recording, self._as_recorded):
            self.t = t
            if other and (instead := other.step(self.t, seen)) != decisions:
                self.difference = Difference(self.t, _only(decisions, instead), _only(instead, decisions))
                return
            for event in decisions:
                if not isinstance(event, Event):
                    continue
                expected = next(logged, None)
                if expected is not None and expected.to_dict() != event.to_dict():
                    yield from self._disagree(Difference(self.t, [expected], [event]), logged)
                    return
                if expected is None and self._is_checking:
                    self._is_checking = False
                    self._notify(f"events from {t:.1f} s on cannot be checked: {self._end_of_log}")
                yield event
        if extra := next(logged, None):
            yield from self._disagree(Difference(extra.t, [extra], []), logged)

    def _logged(self) -> Iterator[Event]:
        try:
            yield from self._recording.events()
        except Damaged as damage:
            self._end_of_log = str(damage)

    def _disagree(self, difference: Difference, rest: Iterator[Event]) -> Iterator[Event]:
        manifest = self._recording.manifest
        if manifest.core == REVISION:
            self.difference = difference
            return
        self._notify(
            f"backchat {manifest.backchat[:20]!r} made this by other rules, which part from today's at "
            f"{difference.t:.1f} s. From there on, its events are shown as they were recorded."
        )
        for event in chain(difference.recorded, rest):
            if isinstance(event, Event):
                self.t = event.t
                yield event


def _only(decisions: list[Decision], others: list[Decision]) -> list[Decision]:
    return [made for made in decisions if made not in others and not isinstance(made, Signal)]


def _shown(decision: Decision) -> str:
    return (json.dumps(decision.to_dict()) if isinstance(decision, Event) else repr(decision))[:LONGEST_SHOWN]
