"""One game's conversation: its messages become observations, and the agent's events its messages."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import assert_never

from backchat import events
from backchat.agent.core.replies.reply import Labels
from backchat.agent.messages import commands
from backchat.agent.messages.memory import Entry, Memory
from backchat.agent.messages.persona import Persona
from backchat.agent.messages.signals import Signal
from backchat.errors import ProtocolError, suggest
from backchat.pipeline.voice.speech import Viseme, Word
from backchat.server import wire
from backchat.server.client import Client, Services
from backchat.server.microphone import Format
from backchat.server.npc import answers, memory, requests
from backchat.server.npc.characters import CharacterRegistry
from backchat.server.npc.persistence import MemoryPersistence
from backchat.server.npc.sheets import CharacterFile, Sheet
from backchat.server.npc.streams import HEADER, Streams

LARGEST_MESSAGE = 2**20
LEAD_SECONDS = 0.5
LEAD_BYTES = 48 * 1024
MAX_STATE_BYTES = 4000
MAX_WARNINGS = 32


class NpcClient(Client):
    def __init__(self, services: Services, file: CharacterFile) -> None:
        super().__init__("npc", services)
        self.secret: str | None = None
        self.channel.lead_bytes = LEAD_BYTES
        self._lead = LEAD_SECONDS
        self._characters = CharacterRegistry(file, self.engines, self._warn_once)
        self._streams = Streams(self)
        self._persistence = MemoryPersistence(services.store, self.runner, self._characters)
        self._world: str | None = None
        self._post = self.runner.post
        self._sounding: dict[int, Labels] = {}
        self._warned: set[str] = set()
        self._last_audio_fault = ""

    async def handle(self, message: str | bytes) -> None:
        fields: wire.Json = {}
        try:
            if len(message) > LARGEST_MESSAGE:
                raise ProtocolError(
                    "limit", f"a message may take {LARGEST_MESSAGE} bytes, and this has {len(message)}"
                )
            if isinstance(message, bytes):
                self._streams.feed(message)
                self._last_audio_fault = ""
                return
            self._last_audio_fault = ""
            fields = wire.read(message)
            request = requests.parse(fields)
            known = ["type", *type(request).model_fields]
            for name in list(fields.keys() - known)[:4]:
                self._warn_once(f"{request.type} has no field {name[:60]!r}.{suggest(name[:60], known)}")
            await self._obey(request)
        except ProtocolError as refusal:
            # Audio comes fifty times a second, and its fault is worth telling once.
            if str(refusal) != self._last_audio_fault:
                self.metrics.errors.labels(refusal.code).inc()
                self.outbox.add(error_message(refusal, fields, self.runner.clock()))
            if isinstance(message, bytes):
                self._last_audio_fault = str(refusal)

    def suspend(self) -> None:
        """The socket is gone, so nothing more is heard either way."""
        self._streams.abandon_turns()
        self._post(commands.Stop())
        self._persistence.save(self.characters)

    def resume(self, request: requests.SessionResume) -> None:
        self.outbox.restart(request.received)
        self._describe(request.id)

    async def close(self) -> None:
        await self._persistence.flush()
        await super().close()

    def lead(self) -> float:
        return self._lead

    def translate(self, event: events.Event) -> None:
        if isinstance(event, events.ReplyStarted):
            labels = self._sounding[event.reply] = Labels(npc=event.npc, id=event.id)
            form = self.format_of(event.reply)
            event = answers.ReplyStarted(
                event.t, event.reply, event.character, event.delay, form.rate, form.encoding, **labels
            )
        elif isinstance(event, events.ReplyDone):
            self._sounding.pop(event.reply, None)
            if acknowledgement := self._persistence.acknowledge(event):
                self.outbox.add_awaited(acknowledgement)
                return
        self.outbox.add(event.to_dict())

    def translate_signal(self, signal: Signal) -> None:
        """The events say all that a game needs."""

    def send_audio(self, reply: int, data: bytes) -> None:
        self.outbox.add(HEADER.pack(reply) + data)

    def send_visemes(self, reply: int, visemes: Sequence[Viseme], words: Sequence[Word]) -> None:
        t, labels = self.runner.clock(), self._sounding[reply]
        if words:
            timed = tuple(answers.TimedWord(word.text.strip(), word.start, word.end) for word in words)
            self.outbox.add(answers.ReplyWords(t, reply, timed, **labels).to_dict())
        if visemes:
            cues = tuple(answers.Cue(cue.at, cue.name) for cue in visemes)
            self.outbox.add(answers.ReplyVisemes(t, reply, cues, **labels).to_dict())

    async def _obey(self, request: requests.Request) -> None:
        npc = getattr(request, "npc", None)
        if npc is not None and not isinstance(request, requests.NpcOpen):
            self._require_open(npc)
        match request:
            case requests.SessionOpen():
                self._configure(request)
            case requests.SessionResume():
                raise ProtocolError("resume_failed", "session.resume has to be a socket's first message")
            case requests.NpcOpen():
                await self._open(request)
            case requests.NpcUpdate():
                self._check_sheet(request)
                self._characters.roles[request.npc] = self._characters.changed(
                    self._characters.roles[request.npc], request
                )
                self._refresh(request.npc)
                self._persistence.save([request.npc])
                self._confirm(request)
            case requests.NpcClose():
                await self._persistence.settle(request.npc)
                self._persistence.forget(request.npc)
                self.close_character(request.npc)
                del self._characters.roles[request.npc]
            case requests.PlayerSay() | requests.NpcPrompt() | requests.NpcSpeak():
                self._ask(request)
            case requests.PlayerListen():
                self._streams.listen(request)
            case requests.PlayerDone():
                self._streams.done(request.stream)
            case requests.PlayerLeave():
                self._streams.leave(request.stream)
            case requests.NpcContext():
                self._tell(request)
            case requests.NpcStop():
                self._post(commands.Stop(request.npc))
            case requests.NpcPause() | requests.NpcResume():
                self._post(commands.Hold(request.npc, isinstance(request, requests.NpcPause)))
            case requests.SceneOpen():
                self._open_scene(request)
            case requests.SceneClose():
                self._post(commands.CloseScene(request.scene))
            case requests.ReplyPlayed():
                if track := self.channel.tracks.get(request.reply):
                    track.correct(request.seconds)
                self._post(commands.ReportPlayback(request.reply, request.seconds))
                if cut := self.runner.core.state.finished.get(request.reply):
                    self._persistence.save([cut.request.character])
            case requests.ActionResult():
                self._take_result(request)
            case requests.MemoryGet():
                role = self._characters.roles[request.npc]
                value = memory.save(role.character, role.sheet, self.runner.core.memory_of(request.npc))
                answer = answers.MemoryValue(self.runner.clock(), value, npc=request.npc, id=request.id)
                self.outbox.add(answer.to_dict())
            case _:
                assert_never(request)

    def _configure(self, request: requests.SessionOpen) -> None:
        if request.world:
            self._persistence.require_store()
            self._world = request.world
        form = self.channel.format
        self.channel.format = Format(request.sample_rate or form.rate, request.encoding or form.encoding)
        self._lead = request.lead or self._lead
        if request.resumable is not None:
            self.secret = (self.secret or secrets.token_urlsafe(24)) if request.resumable else None
        if request.lexicon is not None:
            self._characters.lexicon = request.lexicon
            for npc in self._characters.roles:
                self._refresh(npc)
        self._describe(request.id)

    def _describe(self, request_id: events.RequestId) -> None:
        voices, offered = self.engines.voices, self._characters.file.characters.items()
        ready = answers.SessionReady(
            self.runner.clock(),
            self.channel.format.rate,
            self.channel.format.encoding,
            self.secret,
            self.settings.server.grace,
            has_llm=self.engines.llm is not None,
            has_store=self._persistence.has_store,
            voices=voices.names if voices else (),
            characters=tuple(answers.Offered(key, sheet.name or key) for key, sheet in offered),
            npcs=tuple(self._characters.roles),
            id=request_id,
        )
        self.outbox.add(ready.to_dict())

    async def _open(self, request: requests.NpcOpen) -> None:
        most, cast = self.settings.server.max_characters, self._characters
        if request.npc not in cast.roles and len(cast.roles) >= most:
            raise ProtocolError(
                "limit", f"a socket has {most} characters at most (server.max_characters): close one"
            )
        self._check_sheet(request)
        npc, world, shelf = request.npc, request.world or self._world, None
        given = saved = None if request.memory is None else memory.restore(request.memory)
        role = cast.role(request, given)
        if world and given:
            shelf = await self._persistence.replace(world, npc, role, given.memory)
        elif world:
            shelf, saved = await self._persistence.take(world, npc)
            role = cast.role(request, saved)
        else:
            await self._persistence.settle(npc)
        self._persistence.forget(npc)
        known = saved.memory if saved else Memory()
        self.open_character(commands.OpenCharacter(npc, cast.persona(npc, role), known))
        cast.roles[npc] = role
        if shelf:
            self._persistence.keep(npc, shelf, known)
        self._confirm(request, restored=saved is not given)

    def _check_sheet(self, sheet: Sheet) -> None:
        if sheet.instructions or sheet.actions or sheet.text_only:
            self.require_llm("instructions or actions")

    def _refresh(self, npc: str) -> None:
        self._post(commands.UpdateCharacter(npc, self._characters.persona(npc, self._characters.roles[npc])))

    def _confirm(self, request: requests.NpcOpen | requests.NpcUpdate, restored: bool = False) -> None:
        name = self.characters[request.npc].persona.name
        ready = answers.NpcReady(self.runner.clock(), name, restored, npc=request.npc, id=request.id)
        self.outbox.add(ready.to_dict())

    def _ask(self, request: requests.PlayerSay | requests.NpcPrompt | requests.NpcSpeak) -> None:
        self.require_llm("typed text")
        ask = commands.RequestReply(request.npc, persona=self._persona_for(request), id=request.id)
        match request:
            case requests.PlayerSay():
                self._post(
                    replace(ask, trigger=Entry("line", request.text, request.player), player=request.player)
                )
            case requests.NpcPrompt():
                self._post(replace(ask, trigger=Entry("note", request.text)))
            case requests.NpcSpeak():
                self._post(replace(ask, script=request.text))

    def _persona_for(
        self, request: requests.PlayerSay | requests.NpcPrompt | requests.NpcSpeak
    ) -> Persona | None:
        persona = usual = self.characters[request.npc].persona
        if request.text_only is not None:
            persona = replace(persona, medium="captions" if request.text_only else "speech")
        if not isinstance(request, requests.PlayerSay) and request.priority:
            persona = replace(persona, background=request.priority == "background")
        if not isinstance(request, requests.NpcSpeak) and request.action:
            if request.action not in (action.name for action in persona.options.actions):
                raise ProtocolError("bad_actions", f"{request.npc} has no action {request.action!r}")
            persona = replace(
                persona, options=replace(persona.options, allowed=(request.action,), required=True)
            )
        return None if persona == usual else persona

    def _tell(self, request: requests.NpcContext) -> None:
        self.require_llm("context")
        note = Entry("note", request.text, key=request.key or "")
        if not note.key and not note.text:
            raise ProtocolError("bad_message", "npc.context: text: it is empty")
        others = [e for e in self.characters[request.npc].history.entries if e.key and e.key != note.key]
        if note.key and note.text and note.size + sum(entry.size for entry in others) > MAX_STATE_BYTES:
            raise ProtocolError(
                "limit", f"a character's keyed context may take {MAX_STATE_BYTES} bytes: remove some"
            )
        self._post(commands.AddEntry(request.npc, note))
        self._persistence.save([request.npc])

    def _take_result(self, request: requests.ActionResult) -> None:
        self.require_llm("a result")
        text = request.result if isinstance(request.result, str) else wire.write(request.result)
        if len(text) > requests.LONGEST_TEXT:
            raise ProtocolError(
                "limit", f"a result may have {requests.LONGEST_TEXT} characters, not {len(text)}"
            )
        if (reply := self.runner.core.state.calls.open.get(request.call)) is None:
            raise ProtocolError("unknown_call", f"no action {request.call!r} is waiting for its result")
        self._post(
            commands.AnswerAction(reply.request.character, request.call, text, request.respond, request.id)
        )
        self._persistence.save([reply.request.character])

    def _open_scene(self, request: requests.SceneOpen) -> None:
        self.require_llm("a scene")
        if len(set(request.npcs)) < len(request.npcs):
            raise ProtocolError("bad_message", "scene.open: npcs: a character is named twice")
        for npc in request.npcs:
            self._require_open(npc)
        for npc in request.npcs:
            if request.text:
                self._post(commands.AddEntry(npc, Entry("note", request.text)))
        self._post(commands.OpenScene(request.scene, tuple(request.npcs), request.turns, request.id))

    def _require_open(self, npc: str) -> None:
        if npc not in self._characters.roles:
            raise ProtocolError(
                "unknown_npc", f"no character {npc!r} is open on this socket: send npc.open first"
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(message)
            self.notify(message)


def error_message(refusal: ProtocolError, request: wire.Json, t: float = 0.0) -> wire.Json:
    npc, request_id = request.get("npc"), request.get("id")
    npc = npc if isinstance(npc, str) else None
    request_id = request_id if isinstance(request_id, str | int) else None
    return events.Error(t, refusal.code, str(refusal), npc=npc, id=request_id).to_dict()
