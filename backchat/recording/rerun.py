"""Plays a recording's input to live models. Each act keeps its relation to the reply before it."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, closing
from dataclasses import replace
from functools import partial

from backchat.agent.core.state import Decision
from backchat.agent.messages import commands, observations
from backchat.agent.messages.persona import Persona
from backchat.agent.runtime.engines import Engines
from backchat.agent.runtime.generation import ReplyEngines
from backchat.agent.runtime.listener import Mark
from backchat.agent.runtime.observer import Observer
from backchat.agent.runtime.runner import Runner
from backchat.audio_io.audio import LISTENING_RATE, Audio, silence
from backchat.audio_io.devices import BLOCK_SECONDS, BLOCKS_PER_SECOND, Pacer
from backchat.audio_io.files import VirtualLoudspeaker
from backchat.errors import InputError
from backchat.events import Event
from backchat.pipeline.actions import check_actions
from backchat.pipeline.output.duplex import DuplexOutput
from backchat.pipeline.output.playout import Playout
from backchat.pipeline.output.reports import NoticeRaised
from backchat.recording.plan import Act, Anchor, Happenings, Plan, ReplyTimes, WithPersona
from backchat.recording.reader import Recording, Track

BLOCK = LISTENING_RATE // BLOCKS_PER_SECOND
# An interruption begins at least this long before the end of a reply that has become shorter.
LAST_CHANCE = 1.0
# After an act, the microphone needs this long to be sure that nothing in it was speech.
SETTLE_SECONDS = 0.5
LONGEST_WAIT = 120


class _Microphone:
    def __init__(self, track: Track) -> None:
        self.track = track
        self.queue: asyncio.Queue[Audio | Mark] = asyncio.Queue()

    async def listen(self) -> AsyncGenerator[Audio | Mark, None]:
        while True:
            yield await self.queue.get()
            self.queue.task_done()


async def rerun(
    recording: Recording, plan: Plan, engines: Engines, emit: Callable[[Event], None], observer: Observer
) -> None:
    async with AsyncExitStack() as scope:
        _, tracks = scope.enter_context(recording.tracks())
        performance = _Performance(plan, tracks, engines, emit, observer, scope)
        runner = performance.runner
        try:
            runner.spawn(performance.run())
            await asyncio.wait([runner.over])
        finally:
            await runner.close()
        runner.raise_failure()


class _Performance:
    def __init__(
        self,
        plan: Plan,
        tracks: dict[int, Track],
        engines: Engines,
        emit: Callable[[Event], None],
        observer: Observer,
        scope: AsyncExitStack,
    ) -> None:
        def tell(event: Event) -> None:
            self._note(event)
            emit(event)

        settings = engines.settings
        mouth = ReplyEngines.of(settings, engines.llm, engines.voices)
        self.runner = Runner(settings, engines.input_engines, mouth, tell, self._note, observer)
        self._plan = plan
        self._tracks = tracks
        self._engines = engines
        self._scope = scope
        self._live = Happenings()
        self._microphones: dict[str, _Microphone] = {}
        self._microphones_opened = 0
        self._duplex: DuplexOutput | None = None
        self._pacer = Pacer()
        self._cursor = 0.0
        """Where the recording's timeline has got to."""
        self._requests = list(reversed(plan.requests))
        self._act_began: list[float] = []
        self._act_ended = 0.0

    async def run(self) -> None:
        for act in self._plan.acts:
            await self._wait_for(act)
            self._cursor = max(self._cursor, act.start)
            self._act_began.append(self.runner.clock() - 0.001)
            while True:
                while self._requests and self._requests[-1][0] <= min(self._cursor, act.end):
                    await self._repeat(self._requests.pop()[1])
                if self._cursor >= act.end:
                    break
                await self._let_block_pass(recorded=True)
            self._act_ended = self.runner.clock()
        while self.runner.clock() < self._act_ended + LONGEST_WAIT:
            is_left_to_hear = self._duplex is not None and self._cursor < self._plan.end
            if self._is_quiet() and not is_left_to_hear:
                break
            await self._let_block_pass(recorded=True)
        self.runner.post(commands.Stop())
        for name in list(self._microphones):
            self.runner.remove_microphone(name)
        self.runner.post(commands.EndInput())

    async def _wait_for(self, act: Act) -> None:
        """Meanwhile the recording plays on up to the act, in case it holds speech that was missed before."""
        give_up = self.runner.clock() + LONGEST_WAIT + act.start - self._cursor
        while not self._is_due(act) and self.runner.clock() < give_up:
            await self._let_block_pass(recorded=self._cursor < act.start)

    def _is_due(self, act: Act) -> bool:
        anchor, now = act.anchor, self.runner.clock()
        if anchor is None:
            return self._cursor >= act.start
        reply = self._counterpart(anchor)
        if reply is None:
            return self._is_quiet() and self._cursor >= act.start
        if reply.done is not None:
            return anchor.during or now >= reply.done + anchor.offset
        if not anchor.during or reply.started is None:
            return False
        state = self.runner.core.state.replies.get(reply.id)
        is_ending = state and state.ended and state.position >= state.script.seconds - LAST_CHANCE
        return bool(is_ending) or now >= reply.started + anchor.offset

    def _counterpart(self, anchor: Anchor) -> ReplyTimes | None:
        since = self._act_began[anchor.act]
        replies = [
            r for r in self._live.replies.values() if r.character == anchor.character and r.begun >= since
        ]
        if len(replies) > anchor.ordinal:
            return replies[anchor.ordinal]
        # There are fewer this time. The last will do, once it is clear that no other is coming.
        is_last = self._is_quiet() or (anchor.during and self._has_settled())
        return replies[-1] if replies and is_last else None

    def _has_settled(self) -> bool:
        speaking = any(player.tracker.turn for player in self.runner.core.players.values())
        return not speaking and self.runner.clock() >= self._act_ended + SETTLE_SECONDS

    def _is_quiet(self) -> bool:
        return self._has_settled() and self.runner.core.floor.is_quiet

    async def _let_block_pass(self, recorded: bool) -> None:
        await self._pacer.let_pass(BLOCK_SECONDS)
        mixed = silence(BLOCK)
        for microphone in self._microphones.values():
            samples = microphone.track.read(round(self._cursor * LISTENING_RATE) if recorded else -1, BLOCK)
            microphone.queue.put_nowait(Audio(samples, LISTENING_RATE))
            mixed += samples
        self._cursor += BLOCK_SECONDS * recorded
        if self._duplex:
            await self._duplex.hear(Audio(mixed, LISTENING_RATE))

    async def _repeat(self, request: commands.Command) -> None:
        runner = self.runner
        if isinstance(request, WithPersona) and request.persona:
            request = replace(request, persona=self._checked(request.persona))
        match request:
            case commands.OpenCharacter():
                runner.add_character(request, self._output(request.character))
            case commands.CloseCharacter():
                runner.remove_character(request.character)
            case commands.OpenMicrophone() if request.microphone not in self._microphones:
                self._microphones_opened += 1
                microphone = _Microphone(
                    self._tracks.get(self._microphones_opened, Track(None, LISTENING_RATE))
                )
                microphone.queue.put_nowait(observations.GapPassed(request.microphone, runner.clock()))
                self._microphones[request.microphone] = microphone
                runner.add_microphone(request, microphone)
            case commands.OpenMicrophone() | commands.EndTurn() | commands.AbandonTurn():
                self._microphones[request.microphone].queue.put_nowait(request)
                await self._microphones[request.microphone].queue.join()
            case commands.CloseMicrophone():
                runner.remove_microphone(request.microphone)
                del self._microphones[request.microphone]
            case commands.RequestReply() if self._engines.llm is None:
                raise InputError("the recording has typed turns, which Moshi alone cannot read")
            case commands.AnswerAction():
                runner.post(replace(request, call=self._new_id(request.call)))
            case commands.RemoveEntry():
                runner.post(replace(request, entry=self._new_id(request.entry)))
            case commands.AddEntry(before=str(before)):
                runner.post(replace(request, before=self._new_id(before)))
            case commands.ReportPlayback():
                twins = dict(zip(self._plan.happenings.replies, self._live.replies, strict=False))
                runner.post(replace(request, reply=twins.get(request.reply, 0)))
            case _:
                runner.post(request)

    def _new_id(self, old: str) -> str:
        for kind, ids in self._plan.happenings.ids.items():
            if old in ids:
                return dict(zip(ids, self._live.ids[kind], strict=False)).get(old, "")
        return old

    def _checked(self, persona: Persona) -> Persona:
        check_actions(persona.options.actions)
        persona = replace(persona, awaits_results=False)  # only the recorded results will come
        voices = self._engines.voices
        if persona.voice is None or (voices and persona.voice in voices.names):
            return persona
        self.runner.post(
            NoticeRaised(f"the voice {persona.voice[:80]!r} is not loaded, so the default one speaks")
        )
        return replace(persona, voice=None)

    def _output(self, character: str) -> Playout:
        settings, loudspeaker = self._engines.settings, VirtualLoudspeaker()
        loudspeaker.tap = partial(self.runner.observer.played, character)
        if self._engines.duplex and self._duplex is None:
            stream = self._scope.enter_context(closing(self._engines.duplex.stream()))
            self._duplex = DuplexOutput(character, stream, loudspeaker, settings, live_input=True)
            return self._duplex
        return Playout(loudspeaker, settings.audio.buffer)

    def _note(self, decision: Decision) -> None:
        self._live.note(self.runner.clock(), decision)
