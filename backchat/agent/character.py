"""One character's side of the core: its history, and the reply that it is giving."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from backchat import events
from backchat.agent import inbox
from backchat.agent.commands import Drop, Generate, Pause, Play, Prepare, Summarise
from backchat.agent.history import Entry, History, Memory, Prompt
from backchat.agent.ledger import Ledger
from backchat.agent.merge import merged
from backchat.agent.persona import Persona
from backchat.agent.reply_state import ReplyState
from backchat.agent.signals import ReplyBegun

# A game character's memory has to fit one message, however large the LLM's context.
MOST_HISTORY_BYTES = 12_000
MOST_LEAVING_BYTES = 24_000
CUTTABLE_REPLIES = 64


@dataclass
class _Improvisation:
    """A reply that the output is making up by itself."""

    id: int
    begun_at: float
    words: list[str] = field(default_factory=list)


class CharacterState:
    """A reply begins as a draft, which nobody hears and which leaves no trace, until it is committed."""

    def __init__(self, opened: inbox.CharacterOpened, ledger: Ledger) -> None:
        self.name = opened.character
        self.persona = opened.persona
        memory = opened.memory
        leaving, entries = (tuple(map(ledger.identified, part)) for part in (memory.leaving, memory.entries))
        self.history = History(Memory(memory.summary, leaving, entries))
        self.company: Sequence[CharacterState] = (self,)
        """Those who share its floor and hear it, itself included."""
        self.current: ReplyState | None = None
        self.held = False
        self.last_reply = 0
        self.quiet_since = -math.inf
        self._rewinds = opened.rewinds
        self._ledger = ledger
        self._improvisation: _Improvisation | None = None
        self._summarising: str | None = None
        """The summary that the LLM is now continuing."""
        self._summarise()
        self.prepare()

    @property
    def npc(self) -> str | None:
        return self.name if self.persona.name else None

    def become(self, persona: Persona) -> None:
        self.persona = persona
        self.history.revision += 1
        self.prepare()

    def prepare(self) -> None:
        if self.current is None:
            self._ledger.decide(Prepare(self.name, self._prompt(self.persona), self.persona.options))

    def remember(self, entry: Entry, before: str | None = None) -> None:
        self.history.add(self._ledger.identified(entry), before)
        self._keep_small()
        self.prepare()

    def forget(self, entry: str) -> None:
        self.history.remove([entry])
        self.history.revision += 1
        self.prepare()

    def merge(self, base: Memory, theirs: Memory) -> None:
        self.history.become(merged(base, self.history.memory, theirs))
        self._keep_small()
        self._summarise()
        self.prepare()

    def take_result(self, call: str, result: str | None) -> None:
        if (entry := self.history.find(call)) and entry.call:
            self.history.rewrite(replace(entry, call=replace(entry.call, result=result)))
            self._keep_small()

    def let_go(self, entries: Collection[str]) -> None:
        """A game character keeps the gist of the entries that leave its prompt."""
        history = self.history
        removed = history.remove(entries)
        if self.persona.name:
            history.leaving += [entry for entry in removed if entry.text or entry.call]
            while sum(entry.size for entry in history.leaving) > MOST_LEAVING_BYTES:
                del history.leaving[0]
            self._summarise()

    def take_summary(self, news: inbox.Summarised) -> None:
        continued, self._summarising = self._summarising, None
        if news.entries:
            if continued == self.history.summary:  # else a merge has brought one that it would drop
                self.history.summary = news.summary
                self.history.leaving = [e for e in self.history.leaving if e.id not in news.entries]
            self._summarise()
            self.prepare()

    def draft(self, ask: inbox.ReplyAsked, turn_end: float) -> ReplyState:
        ledger = self._ledger
        persona = ask.persona or self.persona
        if ask.player is not None:
            persona = replace(persona, background=False)
        reply = ReplyState(next(ledger.reply_ids), ask, persona, self.history.revision, turn_end, ledger.t)
        ledger.replies[reply.id] = reply
        source = self._prompt(persona).answering(ask.cue) if ask.script is None else ask.script
        ledger.decide(Generate(self.name, reply.id, source, persona))
        return reply

    def discard(self, reply: ReplyState) -> None:
        del self._ledger.replies[reply.id]
        self._ledger.decide(Drop(self.name, reply.id))

    def commit(self, draft: ReplyState) -> None:
        self.end_improvisation(interrupted=True)
        self.current, self.last_reply = draft, draft.id
        cue = draft.ask.cue and self._ledger.identified(draft.ask.cue)
        draft.ask = replace(draft.ask, cue=cue)
        # Its place is kept from the start, so that whatever happens while it plays comes after it.
        entry = self._ledger.identified(Entry("reply"))
        for member in self.company:
            if cue and (member is self or cue.kind == "line"):
                member.history.add(cue)
            overheard = replace(entry, kind="line", speaker=self.persona.name)
            member.history.add(entry if member is self else overheard)
        draft.entry, draft.histories = entry.id, [member.history for member in self.company]
        self._ledger.decide(ReplyBegun(draft.id, self.name, entry.id, draft.ask.id))

    def interrupt(self) -> None:
        if self.current:
            self.current.interrupted = True
            self._conclude(self.current)

    def fail(self, code: str, message: str) -> None:
        reply = self.current.id if self.current else None
        self._ledger.decide(events.Error(self._ledger.t, code, message, reply, npc=self.npc))
        self.end_improvisation(interrupted=True)
        self.interrupt()

    def carry_on(self, spoken_over: bool) -> None:
        """Pause or play the current reply, and tell of whatever its playback has reached."""
        reply, ledger = self.current, self._ledger
        if reply is None:
            return
        ledger.decide(*reply.announcements(ledger.t))
        if not reply.finished:
            self._keep_quiet(reply, self.held or (spoken_over and reply.spoken))
            ledger.decide(*reply.announcements(ledger.t))
        for call in reply.actions_reached():
            entry = ledger.identified(Entry("action", call=call))
            self.history.add_action(entry, reply.entry)
            ledger.calls.add(entry.id, reply)
            ledger.decide(reply.action_event(ledger.t, entry.id, call))
        if reply.finished:
            self._conclude(reply)

    def improvise(self, word: str) -> None:
        if self.current:
            return
        t, decide, said = self._ledger.t, self._ledger.decide, self._improvisation
        if said is None:
            said = self._improvisation = _Improvisation(next(self._ledger.reply_ids), t)
            decide(events.ReplyStarted(t, said.id, self.name, delay=None, npc=self.npc))
        said.words.append(word)
        decide(events.ReplyText(t, said.id, word, t - said.begun_at, npc=self.npc))

    def end_improvisation(self, interrupted: bool) -> None:
        said, self._improvisation = self._improvisation, None
        if said:
            text = " ".join(said.words)
            self.history.add(self._ledger.identified(Entry("reply", text)))
            self._keep_small()
            self._ledger.decide(
                events.ReplyDone(self._ledger.t, said.id, text, text, interrupted, underruns=0, npc=self.npc)
            )

    def _prompt(self, persona: Persona) -> Prompt:
        history = self.history
        return Prompt(persona.instructions, tuple(history.entries), history.summary, bool(persona.name))

    def _keep_quiet(self, reply: ReplyState, quiet: bool) -> None:
        """Fall silent, or go on from the start of the word that was cut."""
        if reply.paused == quiet:
            return
        t, decide = self._ledger.t, self._ledger.decide
        reply.paused = quiet
        at = reply.script.word_start(reply.position) if self._rewinds else reply.position
        if reply.spoken:
            decide(Pause(self.name) if quiet else Play(self.name, reply.id, at))
        if reply.started and quiet:
            decide(events.ReplyPaused(t, reply.id, **reply.labels))
        elif reply.started:
            decide(events.ReplyResumed(t, reply.id, at, **reply.labels))

    def _conclude(self, reply: ReplyState) -> None:
        ledger = self._ledger
        reply.write_down(reply.heard)
        if reply.ended and reply.ended.too_long and reply.ask.cue:
            # Kept, it would push every earlier turn out of the context.
            reply.retract()
        self.current, self.quiet_since = None, ledger.t
        self.discard(reply)
        ledger.finished[reply.id] = reply
        if len(ledger.finished) > CUTTABLE_REPLIES:
            del ledger.finished[next(iter(ledger.finished))]
        ledger.decide(*reply.last_events(ledger.t))
        for member in self.company:
            member._keep_small()
            if not reply.interrupted:
                member.prepare()

    def _keep_small(self) -> None:
        if self.persona.name and sum(entry.size for entry in self.history.entries) > MOST_HISTORY_BYTES:
            shorter = list(self._prompt(self.persona).shortenings())
            fitting = (
                ids for kept, ids in shorter if sum(e.size for e in kept.entries) <= MOST_HISTORY_BYTES
            )
            self.let_go(next(fitting, shorter[-1][1]))

    def _summarise(self) -> None:
        if self.history.leaving and self._summarising is None:
            self._summarising = self.history.summary
            self._ledger.decide(
                Summarise(self.name, self.persona.name, self.history.summary, tuple(self.history.leaving))
            )
