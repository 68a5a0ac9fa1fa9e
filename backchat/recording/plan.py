"""Reads a recording as a script for a rerun: what the users did, and when in relation to the replies."""

import bisect
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace

from backchat import events
from backchat.agent.core.state import Decision
from backchat.agent.messages import commands, observations, signals
from backchat.recording.manifest import DECIDING
from backchat.recording.reader import Damaged, Recording
from backchat.recording.replay import fold

PRE_ROLL = 0.2
LONGEST_PAUSE = 1.5
WithPersona = commands.OpenCharacter | commands.UpdateCharacter | commands.RequestReply
_OF_A_MICROPHONE = commands.OpenMicrophone | commands.EndTurn | commands.AbandonTurn


@dataclass
class ReplyTimes:
    id: int
    character: str
    begun: float
    started: float | None = None
    done: float | None = None


@dataclass
class Happenings:
    """What the core made, in order. The recorded run's are matched with the rerun's by their places."""

    replies: dict[int, ReplyTimes] = field(default_factory=dict)
    ids: dict[str, list[str]] = field(default_factory=lambda: {"reply": [], "turn": [], "call": []})

    def note(self, t: float, decision: Decision) -> None:
        match decision:
            case signals.ReplyCommitted():
                self.replies[decision.reply] = ReplyTimes(decision.reply, decision.character, t)
                self.ids["reply"].append(decision.entry)
            case events.ReplyStarted():
                times = ReplyTimes(decision.reply, decision.character, t)
                self.replies.setdefault(decision.reply, times).started = t
            case events.ReplyDone() if decision.reply in self.replies:
                self.replies[decision.reply].done = t
            case signals.TurnClosed(entry=str(entry)):
                self.ids["turn"].append(entry)
            case events.ReplyAction():
                self.ids["call"].append(decision.call)


@dataclass(frozen=True)
class Anchor:
    """The reply that an act came in or after: the character's `ordinal`-th since act number `act` began."""

    act: int
    character: str
    ordinal: int
    during: bool
    offset: float
    """Seconds since the reply started, or since it ended."""


@dataclass
class Act:
    """A stretch of input that keeps its own timing."""

    start: float
    end: float
    anchor: Anchor | None = None


class Plan:
    def __init__(self, recording: Recording, until: float) -> None:
        self.requests: list[tuple[float, commands.Command]] = []
        self.happenings = Happenings()
        self._speech: list[Act] = []
        self._speaking: dict[str, Act] = {}
        self._offsets: dict[str, float] = {}
        self._positions: dict[str, float] = {}
        self.end = 0.0
        settings = recording.manifest.settings_with(DECIDING)
        with suppress(Damaged):
            for t, seen, decisions in fold(recording, settings):
                if t > until:
                    break
                self._read(t, seen, decisions)
        self.acts = self._group(longest_pause=max(LONGEST_PAUSE, settings.turn.max_wait))
        self.end = max([self.end, *self._positions.values(), *(act.end for act in self.acts)])

    def instruct(self, new: str, old: str) -> None:
        """Give new instructions to whoever had the old ones."""
        for at, (t, request) in enumerate(self.requests):
            if isinstance(request, WithPersona) and request.persona and request.persona.instructions == old:
                self.requests[at] = t, replace(request, persona=replace(request.persona, instructions=new))

    def _read(self, t: float, seen: observations.Observation, decisions: list[Decision]) -> None:
        self.end = t
        for decision in decisions:
            self.happenings.note(t, decision)
            if isinstance(decision, signals.TurnClosed):
                self._speaking.pop(decision.microphone, None)
        if isinstance(seen, observations.GapPassed):
            self._offsets[seen.microphone] = seen.offset
        elif isinstance(seen, observations.FrameHeard):
            self._hear(seen, decisions)
        elif isinstance(seen, commands.Command) and _is_repeated(seen):
            # Audio may have come faster than it sounds, and what followed it has to follow it again.
            after = self._positions.get(seen.microphone, 0) if isinstance(seen, _OF_A_MICROPHONE) else 0
            self.requests.append((max(t, after, self.requests[-1][0] if self.requests else 0), seen))

    def _hear(self, frame: observations.FrameHeard, decisions: list[Decision]) -> None:
        offset = self._offsets.get(frame.microphone, 0.0)
        now = self._positions[frame.microphone] = frame.until + offset
        for decision in decisions:
            if isinstance(decision, signals.SpeechStarted):
                self._speaking[frame.microphone] = Act(max(0, decision.start + offset - PRE_ROLL), now)
                self._speech.append(self._speaking[frame.microphone])
        if frame.speech_probability >= 0.5 and (act := self._speaking.get(frame.microphone)):
            act.end = now

    def _group(self, longest_pause: float) -> list[Act]:
        """Speech that goes on after a pause is one act, even if the agent cut in: this time it may not."""
        inputs = [(act, longest_pause) for act in self._speech] + [(Act(t, t), 0.0) for t, _ in self.requests]
        replies = list(self.happenings.replies.values())
        acts: list[Act] = []
        spoken_until = -longest_pause - 1
        for act, pause in sorted(inputs, key=lambda item: item[0].start):
            goes_on = pause and act.start + PRE_ROLL - spoken_until <= pause
            if acts and (goes_on or act.start <= acts[-1].end):
                acts[-1].end = max(acts[-1].end, act.end)
            else:
                acts.append(Act(act.start, act.end, _anchor(act.start, acts, replies)))
            spoken_until = max(spoken_until, act.end) if pause else spoken_until
        return acts


def _is_repeated(request: commands.Command) -> bool:
    """A running count of playback belongs to audio that will be different."""
    is_progress = isinstance(request, commands.ReportPlayback) and not request.final
    return not is_progress and not isinstance(request, commands.EndInput)


def _anchor(start: float, acts: list[Act], replies: list[ReplyTimes]) -> Anchor | None:
    earlier = replies[: bisect.bisect_left(replies, start, key=lambda reply: reply.begun)]
    if not earlier or not acts:
        return None
    reply = earlier[-1]
    act = max(0, bisect.bisect_right(acts, reply.begun, key=lambda act: act.start) - 1)
    siblings = Counter(other.character for other in earlier if other.begun >= acts[act].start)
    ordinal = max(0, siblings[reply.character] - 1)
    if reply.done is not None and reply.done < start:  # at the same instant, the act is what ended it
        return Anchor(act, reply.character, ordinal, during=False, offset=start - reply.done)
    if reply.started is not None and reply.started <= start + PRE_ROLL:
        return Anchor(act, reply.character, ordinal, during=True, offset=start - reply.started)
    return None
