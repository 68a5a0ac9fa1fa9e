"""One character's side of the core: its history, and the reply that it is giving."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from backchat import events
from backchat.agent.core.memory.history import History
from backchat.agent.core.replies.reply import ReplyState
from backchat.agent.core.state import CoreState
from backchat.agent.messages import commands, observations
from backchat.agent.messages.effects import Drop, Generate, Pause, Play, Prefill, Summarise
from backchat.agent.messages.memory import Entry, Memory
from backchat.agent.messages.merge import merged
from backchat.agent.messages.persona import Persona
from backchat.agent.messages.prompt import Prompt
from backchat.agent.messages.signals import ReplyCommitted

# A game character's memory has to fit one message, however large the LLM's context.
MAX_HISTORY_BYTES = 12_000
MAX_UNSUMMARISED_BYTES = 24_000
CUTTABLE_REPLIES = 64


@dataclass
class _Improvisation:
    """A reply that the output is making up by itself."""

    id: int
    begun_at: float
    words: list[str] = field(default_factory=list)


class CharacterState:
    """A reply begins as a draft, which nobody hears and which leaves no trace, until it is committed."""

    def __init__(self, opened: commands.OpenCharacter, state: CoreState) -> None:
        self.name = opened.character
        self.persona = opened.persona
        memory = opened.memory
        unsummarised, entries = (
            tuple(map(state.identified, part)) for part in (memory.unsummarised, memory.entries)
        )
        self.history = History(Memory(memory.summary, unsummarised, entries))
        self.scene_members: Sequence[CharacterState] = (self,)
        """Those who share its floor and hear it, itself included."""
        self.current: ReplyState | None = None
        self.held = False
        self.last_reply = 0
        self.quiet_since = -math.inf
        self._rewinds = opened.rewinds
        self._state = state
        self._improvisation: _Improvisation | None = None
        self._summarising: str | None = None
        """The summary that the LLM is now continuing."""
        self._summarise()
        self.prefill()

    @property
    def npc(self) -> str | None:
        return self.name if self.persona.name else None

    def become(self, persona: Persona) -> None:
        self.persona = persona
        self.history.revision += 1
        self.prefill()

    def prefill(self) -> None:
        if self.current is None:
            self._state.decide(Prefill(self.name, self._prompt(self.persona), self.persona.options))

    def remember(self, entry: Entry, before: str | None = None) -> None:
        self.history.add(self._state.identified(entry), before)
        self._keep_small()
        self.prefill()

    def forget(self, entry: str) -> None:
        self.history.remove([entry])
        self.history.revision += 1
        self.prefill()

    def merge(self, base: Memory, theirs: Memory) -> None:
        self.history.become(merged(base, self.history.memory, theirs))
        self._keep_small()
        self._summarise()
        self.prefill()

    def take_result(self, call: str, result: str | None) -> None:
        if (entry := self.history.find(call)) and entry.call:
            self.history.rewrite(replace(entry, call=replace(entry.call, result=result)))
            self._keep_small()

    def evict(self, entries: Collection[str]) -> None:
        """A game character keeps the gist of the entries that leave its prompt."""
        history = self.history
        removed = history.remove(entries)
        if self.persona.name:
            history.unsummarised += [entry for entry in removed if entry.text or entry.call]
            while sum(entry.size for entry in history.unsummarised) > MAX_UNSUMMARISED_BYTES:
                del history.unsummarised[0]
            self._summarise()

    def take_summary(self, news: observations.Summarised) -> None:
        continued, self._summarising = self._summarising, None
        if news.entries:
            if continued == self.history.summary:  # else a merge has brought one that it would drop
                self.history.summary = news.summary
                self.history.unsummarised = [e for e in self.history.unsummarised if e.id not in news.entries]
            self._summarise()
            self.prefill()

    def draft(self, request: commands.RequestReply, turn_end: float) -> ReplyState:
        state = self._state
        persona = request.persona or self.persona
        if request.player is not None:
            persona = replace(persona, background=False)
        reply = ReplyState(next(state.reply_ids), request, persona, self.history.revision, turn_end, state.t)
        state.replies[reply.id] = reply
        source = (
            self._prompt(persona).answering(request.trigger) if request.script is None else request.script
        )
        state.decide(Generate(self.name, reply.id, source, persona))
        return reply

    def discard(self, reply: ReplyState) -> None:
        del self._state.replies[reply.id]
        self._state.decide(Drop(self.name, reply.id))

    def commit(self, draft: ReplyState) -> None:
        self.end_improvisation(interrupted=True)
        self.current, self.last_reply = draft, draft.id
        trigger = draft.request.trigger and self._state.identified(draft.request.trigger)
        draft.request = replace(draft.request, trigger=trigger)
        # Its place is kept from the start, so that whatever happens while it plays comes after it.
        entry = self._state.identified(Entry("reply"))
        for member in self.scene_members:
            if trigger and (member is self or trigger.kind == "line"):
                member.history.add(trigger)
            overheard = replace(entry, kind="line", speaker=self.persona.name)
            member.history.add(entry if member is self else overheard)
        draft.entry, draft.histories = entry.id, [member.history for member in self.scene_members]
        self._state.decide(ReplyCommitted(draft.id, self.name, entry.id, draft.request.id))

    def interrupt(self) -> None:
        if self.current:
            self.current.interrupted = True
            self._conclude(self.current)

    def fail(self, code: str, message: str) -> None:
        reply = self.current.id if self.current else None
        self._state.decide(events.Error(self._state.t, code, message, reply, npc=self.npc))
        self.end_improvisation(interrupted=True)
        self.interrupt()

    def advance_playback(self, spoken_over: bool) -> None:
        """Pause or play the current reply, and tell of whatever its playback has reached."""
        reply, state = self.current, self._state
        if reply is None:
            return
        state.decide(*reply.announcements(state.t))
        if not reply.finished:
            self._keep_quiet(reply, self.held or (spoken_over and reply.spoken))
            state.decide(*reply.announcements(state.t))
        for call in reply.actions_reached():
            entry = state.identified(Entry("action", call=call))
            self.history.add_action(entry, reply.entry)
            state.calls.add(entry.id, reply)
            state.decide(reply.action_event(state.t, entry.id, call))
        if reply.finished:
            self._conclude(reply)

    def improvise(self, word: str) -> None:
        if self.current:
            return
        t, decide, said = self._state.t, self._state.decide, self._improvisation
        if said is None:
            said = self._improvisation = _Improvisation(next(self._state.reply_ids), t)
            decide(events.ReplyStarted(t, said.id, self.name, delay=None, npc=self.npc))
        said.words.append(word)
        decide(events.ReplyText(t, said.id, word, t - said.begun_at, npc=self.npc))

    def end_improvisation(self, interrupted: bool) -> None:
        said, self._improvisation = self._improvisation, None
        if said:
            text = " ".join(said.words)
            self.history.add(self._state.identified(Entry("reply", text)))
            self._keep_small()
            self._state.decide(
                events.ReplyDone(self._state.t, said.id, text, text, interrupted, underruns=0, npc=self.npc)
            )

    def _prompt(self, persona: Persona) -> Prompt:
        history = self.history
        return Prompt(persona.instructions, tuple(history.entries), history.summary, bool(persona.name))

    def _keep_quiet(self, reply: ReplyState, quiet: bool) -> None:
        """Fall silent, or go on from the start of the word that was cut."""
        if reply.paused == quiet:
            return
        t, decide = self._state.t, self._state.decide
        reply.paused = quiet
        at = reply.script.word_start(reply.position) if self._rewinds else reply.position
        if reply.spoken:
            decide(Pause(self.name) if quiet else Play(self.name, reply.id, at))
        if reply.started and quiet:
            decide(events.ReplyPaused(t, reply.id, **reply.labels))
        elif reply.started:
            decide(events.ReplyResumed(t, reply.id, at, **reply.labels))

    def _conclude(self, reply: ReplyState) -> None:
        state = self._state
        reply.record_heard(reply.heard)
        if reply.ended and reply.ended.too_long and reply.request.trigger:
            # Kept, it would push every earlier turn out of the context.
            reply.retract()
        self.current, self.quiet_since = None, state.t
        self.discard(reply)
        state.finished[reply.id] = reply
        if len(state.finished) > CUTTABLE_REPLIES:
            del state.finished[next(iter(state.finished))]
        state.decide(*reply.last_events(state.t))
        for member in self.scene_members:
            member._keep_small()
            if not reply.interrupted:
                member.prefill()

    def _keep_small(self) -> None:
        if self.persona.name and sum(entry.size for entry in self.history.entries) > MAX_HISTORY_BYTES:
            shorter = list(self._prompt(self.persona).shortenings())
            fitting = (ids for kept, ids in shorter if sum(e.size for e in kept.entries) <= MAX_HISTORY_BYTES)
            self.evict(next(fitting, shorter[-1][1]))

    def _summarise(self) -> None:
        if self.history.unsummarised and self._summarising is None:
            self._summarising = self.history.summary
            self._state.decide(
                Summarise(
                    self.name, self.persona.name, self.history.summary, tuple(self.history.unsummarised)
                )
            )
