"""One character's side of the core: its history, the reply it is giving, and the replies it has in hand."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from backchat import events
from backchat.agent.commands import Command, Drop, Generate, Pause, Play, Prepare
from backchat.agent.history import Prompt
from backchat.agent.inbox import ClauseWritten, GenerationEnded, SpeechWritten
from backchat.agent.script import Script
from backchat.pipeline.interfaces import Message
from backchat.pipeline.reports import Played

Decision = Command | events.Event
ReplyNews = ClauseWritten | SpeechWritten | GenerationEnded | Played


@dataclass
class ReplyState:
    id: int
    said: str
    """The turn that it answers."""
    follows: int
    """How many messages the history had ever held when it began."""
    turn_end: float
    begun_at: float
    written_at: float | None = None
    voiced_at: float | None = None
    script: Script = field(default_factory=Script)
    ended: GenerationEnded | None = None
    played: Played | None = None
    paused: bool = False
    lines_announced: int = 0

    @property
    def ready(self) -> bool:
        return self.voiced_at is not None or self.ended is not None

    @property
    def has_just_asked(self) -> bool:
        """Whether playback is at, or in the last second of, a question."""
        played = self.played.seconds if self.played else 0.0
        asked_at = (line.at + line.seconds for line in self.script.lines if line.text.endswith(("?", "？")))
        return any(abs(end - played) < 1 for end in asked_at)

    def delay(self, t: float) -> events.Delay:
        written_at = self.written_at or self.begun_at
        voiced_at = self.voiced_at or written_at
        return events.Delay(
            total=t - self.turn_end,
            recogniser=self.begun_at - self.turn_end,
            llm=written_at - self.begun_at,
            voice=voiced_at - written_at,
            waiting=t - voiced_at,
        )


@dataclass
class _Improvisation:
    """A reply that the output is making up by itself."""

    id: int
    begun_at: float
    words: list[str] = field(default_factory=list)


class CharacterState:
    """A reply begins as a draft, which nobody hears and which leaves no trace, until it is committed."""

    def __init__(self, name: str, instructions: str, decide: Callable[[Decision], None]) -> None:
        self.name = name
        self.history = Prompt(instructions, ())
        self.current: ReplyState | None = None
        self.replies: dict[int, ReplyState] = {}
        self._improvisation: _Improvisation | None = None
        self._decide = decide
        decide(Prepare(name, self.history))

    def draft(self, t: float, reply_id: int, said: str, turn_end: float) -> ReplyState:
        reply = self.replies[reply_id] = ReplyState(reply_id, said, self._message_count, turn_end, t)
        self._decide(Generate(self.name, reply_id, self.history.then(Message("user", said))))
        return reply

    def still_answers(self, draft: ReplyState, said: str) -> bool:
        return draft.said == said and draft.follows == self._message_count

    def discard(self, reply: ReplyState) -> None:
        del self.replies[reply.id]
        self._decide(Drop(self.name, reply.id))

    def commit(self, t: float, draft: ReplyState) -> None:
        self.end_improvisation(t, interrupted=True)
        self.history = self.history.then(Message("user", draft.said))
        self.current = draft
        self._decide(Play(self.name, draft.id, 0.0))

    def interrupt(self, t: float) -> None:
        if self.current:
            self._conclude(t, self.current, interrupted=True)

    def keep_quiet(self, t: float, quiet: bool) -> None:
        """Pause for someone who may be speaking, or go on from the start of the word that was cut."""
        reply = self.current
        if reply is None or reply.paused == quiet:
            return
        reply.paused = quiet
        at = reply.script.word_start(reply.played.seconds) if reply.played else 0.0
        self._decide(Pause(self.name) if quiet else Play(self.name, reply.id, at))
        if reply.played:
            self._decide(events.ReplyPaused(t, reply.id) if quiet else events.ReplyResumed(t, reply.id, at))

    def learn(self, t: float, news: ReplyNews) -> None:
        reply = self.replies[news.reply]
        match news:
            case ClauseWritten():
                reply.script.written.append(news.text)
                reply.written_at = reply.written_at or t
            case SpeechWritten():
                reply.script.add_speech(news.seconds, news.text, news.words)
                reply.voiced_at = reply.voiced_at or t
            case GenerationEnded():
                reply.ended = news
                reply.script.complete = True
            case Played():
                if reply.played is None and news.seconds:
                    self._decide(events.ReplyStarted(t, reply.id, self.name, reply.delay(t)))
                reply.played = news
        if reply.played:
            for line in reply.script.lines[reply.lines_announced :]:
                self._decide(events.ReplyText(t, reply.id, line.text, line.at))
            reply.lines_announced = len(reply.script.lines)
            if reply.played.finished:
                self._conclude(t, reply, interrupted=False)

    def improvise(self, t: float, word: str, reply_ids: Iterator[int]) -> None:
        if self.current:
            return
        if self._improvisation is None:
            self._improvisation = _Improvisation(next(reply_ids), t)
            self._decide(events.ReplyStarted(t, self._improvisation.id, self.name, delay=None))
        self._improvisation.words.append(word)
        self._decide(events.ReplyText(t, self._improvisation.id, word, t - self._improvisation.begun_at))

    def end_improvisation(self, t: float, interrupted: bool) -> None:
        said, self._improvisation = self._improvisation, None
        if said:
            text = " ".join(said.words)
            self.history = self.history.then(Message("assistant", text))
            self._decide(events.ReplyDone(t, said.id, text, text, interrupted, underruns=0))

    @property
    def _message_count(self) -> int:
        return self.history.first + len(self.history.turns)

    def _conclude(self, t: float, reply: ReplyState, interrupted: bool) -> None:
        played = reply.played or Played(reply.id, 0.0)
        heard = reply.script.heard(played.seconds if interrupted else float("inf"))
        if reply.ended and reply.ended.error:
            code = "prompt_too_long" if reply.ended.too_long else "reply_failed"
            self._decide(events.Error(t, code, reply.ended.error))
        if reply.ended and reply.ended.too_long:
            # Kept, it would push every earlier turn out of the context.
            self.history = self.history.without_last()
        elif heard:
            self.history = self.history.then(Message("assistant", heard))
        self.current = None
        self.discard(reply)
        self._decide(events.ReplyDone(t, reply.id, reply.script.text, heard, interrupted, played.underruns))
        if not interrupted:
            self._decide(Prepare(self.name, self.history))
