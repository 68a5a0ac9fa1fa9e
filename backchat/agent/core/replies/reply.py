"""What the core knows of one reply, from its draft to its end."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TypedDict

from backchat import events
from backchat.agent.core.memory.history import History
from backchat.agent.core.replies.timed_text import TimedText
from backchat.agent.messages import commands, observations
from backchat.agent.messages.persona import Persona
from backchat.pipeline.actions import Call
from backchat.pipeline.chat import Usage
from backchat.pipeline.output.reports import Played

# A listener's last regular report falls a little short of the end of a reply that it plays whole.
REPORT_SLACK = 0.5


class Labels(TypedDict):
    npc: str | None
    id: events.RequestId


@dataclass
class ReplyState:
    id: int
    request: commands.RequestReply
    persona: Persona
    revision: int
    """That of the history when it was drafted."""
    turn_end: float
    begun_at: float
    entry: str = ""
    histories: list[History] = field(default_factory=list)
    """Those that hold `entry`: the speaker's, and any overhearer's."""
    written_at: float | None = None
    voiced_at: float | None = None
    started: events.Delay | None = None
    script: TimedText = field(default_factory=TimedText)
    usage: Usage = field(default_factory=Usage)
    ended: observations.GenerationEnded | None = None
    played: Played | None = None
    reported: float | None = None
    paused: bool = True
    interrupted: bool = False
    lines_announced: int = 0
    has_acted: bool = False
    actions: list[tuple[float, Call]] = field(default_factory=list)
    """Those that playback has yet to reach, and when it will."""

    @property
    def labels(self) -> Labels:
        return {"npc": self.request.character if self.persona.name else None, "id": self.request.id}

    @property
    def spoken(self) -> bool:
        return self.persona.medium == "speech"

    @property
    def ready(self) -> bool:
        return (self.voiced_at if self.spoken else self.written_at) is not None or self.ended is not None

    @property
    def finished(self) -> bool:
        if self.spoken:
            return self.played is not None and self.played.finished
        return self.ended is not None and not self.paused

    @property
    def position(self) -> float:
        return self.played.seconds if self.played else 0.0

    @property
    def has_just_asked(self) -> bool:
        """Whether playback is at, or in the last second of, a question."""
        asked_at = (line.at + line.seconds for line in self.script.lines if line.text.endswith(("?", "？")))
        return any(abs(end - self.position) < 1 for end in asked_at)

    @property
    def text(self) -> str:
        return "".join(self.script.written) if self.persona.medium == "text" else self.script.text

    @property
    def heard(self) -> str:
        if not self.spoken:
            return replace(self, script=TimedText(self.script.written[: self.lines_announced])).text
        if self.interrupted:
            return self.script.heard(self.position if self.reported is None else self.reported)
        return self.script.heard(math.inf)

    def learn(self, t: float, news: observations.GenerationObservation | Played) -> None:
        match news:
            case observations.ClauseWritten():
                self.script.written.append(news.text)
                self.written_at, self.usage = self.written_at or t, news.usage
            case observations.SpeechWritten():
                self.script.add_speech(news.seconds, news.text, news.words)
                self.voiced_at = self.voiced_at or t
            case observations.ActionWritten():
                self.actions.append((self.script.seconds, news.call))
            case observations.GenerationEnded():
                self.ended, self.usage = news, news.usage
                self.script.complete = True
            case Played():
                self.played = news

    def announcements(self, t: float) -> Iterator[events.Event]:
        """Its start and its subtitles, as far as they are due."""
        if self.spoken:
            sounding = self.played and (self.played.seconds or not self.played.finished)
            lines = [(line.text, line.at) for line in self.script.lines[self.lines_announced :]]
        else:
            lines = [(text, 0.0) for text in self.script.written[self.lines_announced :]]
            sounding = bool(lines) and not self.paused
        if not sounding:
            return
        if self.started is None:
            self.started = self._delay(t)
            yield events.ReplyStarted(t, self.id, self.request.character, self.started, **self.labels)
        self.lines_announced += len(lines)
        for text, at in lines:
            yield events.ReplyText(t, self.id, text, at, **self.labels)

    def actions_reached(self) -> Iterator[Call]:
        while self.actions and (self.finished or (not self.paused and self.actions[0][0] <= self.position)):
            self.has_acted = True
            yield self.actions.pop(0)[1]

    def action_event(self, t: float, call_id: str, call: Call) -> events.ReplyAction:
        return events.ReplyAction(t, self.id, call_id, call.name, json.loads(call.arguments), **self.labels)

    def last_events(self, t: float) -> Iterator[events.Event]:
        if self.ended and self.ended.error:
            code = "prompt_too_long" if self.ended.too_long else "reply_failed"
            yield events.Error(t, code, self.ended.error, self.id, **self.labels)
        usage = self.usage
        yield events.ReplyDone(
            t,
            self.id,
            self.text,
            self.heard,
            self.interrupted,
            self.played.underruns if self.played else 0,
            prompt_tokens=usage.prompt_tokens,
            tokens_generated=usage.generated_tokens,
            prefill_time_ms=usage.prefill_seconds * 1000,
            generation_time_ms=usage.generation_seconds * 1000,
            tokens_per_sec=usage.generated_tokens / (usage.generation_seconds or math.inf),
            first_audio_ms=self.started.total * 1000 if self.started and self.spoken else None,
            out_of_tokens=usage.ran_out,
            **self.labels,
        )

    def cut(self, report: commands.ReportPlayback) -> None:
        """Correct the histories, once the reply is over, by what the listener really played."""
        short = report.final or self.interrupted or report.seconds < self.script.seconds - REPORT_SLACK
        if self.spoken:
            self.record_heard(self.script.heard(report.seconds if short else math.inf))

    def retract(self) -> None:
        """Take it out of the histories, with the line that it answered."""
        for history in self.histories:
            history.remove([self.entry, self.request.trigger.id if self.request.trigger else self.entry])
            history.revision += 1

    def record_heard(self, heard: str) -> None:
        for history in self.histories:
            if (entry := history.find(self.entry)) and entry.text != heard:
                history.rewrite(replace(entry, text=heard))

    def _delay(self, t: float) -> events.Delay:
        written_at = self.written_at or self.begun_at
        voiced_at = self.voiced_at or written_at
        return events.Delay(
            total=t - self.turn_end,
            recogniser=self.begun_at - self.turn_end,
            llm=written_at - self.begun_at,
            voice=voiced_at - written_at,
            waiting=t - voiced_at,
        )
