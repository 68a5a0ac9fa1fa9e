"""A reply's generation: LLM -> speakable text -> clauses -> voice -> output, in one task group."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from backchat.agent.messages import observations
from backchat.agent.messages.effects import Generate
from backchat.agent.messages.prompt import Prompt
from backchat.agent.runtime.engines import Engines
from backchat.agent.runtime.llm_requests import Post, fit_prompt
from backchat.errors import InputError, PromptTooLong, describe, first_cause
from backchat.pipeline import trace
from backchat.pipeline.actions import Call
from backchat.pipeline.chat import LlmChunk, Message, Usage
from backchat.pipeline.graph import Flow, Stage, open_graph
from backchat.pipeline.interfaces import SPEECH_BOUND
from backchat.pipeline.output.playout import Output
from backchat.pipeline.scheduling.deadline import Deadline, WorkPriority
from backchat.pipeline.scheduling.watchdog import Watchdog
from backchat.pipeline.text.clauses import TEXT_BOUND, clauses_of
from backchat.pipeline.voice.pacing import ReplyPace
from backchat.pipeline.voice.speech import CHARACTERS_PER_SECOND, Speech


@dataclass(frozen=True)
class Stages:
    """A program's own stages, which run on every reply."""

    text: Sequence[Stage[str, str]] = ()
    speech: Sequence[Stage[Speech, Speech]] = ()


class ReplyGeneration:
    """Cancelling the task that runs it ends all of its work, so no stage knows about interruption."""

    def __init__(
        self, effect: Generate, engines: Engines, stages: Stages, output: Output, post: Post
    ) -> None:
        if engines.llm is None or engines.voices is None:
            raise InputError("Moshi alone has no LLM to write a reply: use the chain preset")
        self._id = effect.reply
        self._effect = effect
        self._persona = effect.persona
        self._llm, self._voices = engines.llm, engines.voices
        self._first_clause_words = engines.settings.agent.first_clause_words
        self._stages = stages
        self._output = output
        self._post = post
        self._usage = Usage()
        self._call: Call | None = None
        self._pace = ReplyPace(asyncio.get_running_loop().time, engines.settings.audio.buffer, effect.early)
        self._may_begin = asyncio.Event()
        if engines.drafts_are_free or not effect.early:
            self._may_begin.set()
        self._priority = WorkPriority.BACKGROUND if effect.persona.background else WorkPriority.FOREGROUND
        # Two deadlines, so that the voice gets the cores from the LLM as soon as there is a clause.
        priority = WorkPriority.IDLE if effect.early else self._priority
        self._next_clause = Deadline.now(priority)
        self._next_speech = Deadline.now(priority)
        self._next_clause.awaits_first_output = effect.persona.medium == "speech"
        self._watchdog = Watchdog("the LLM or the voice", engines.settings.runtime.timeout, self._priority)

    def promote(self) -> None:
        self._next_clause.promote(self._priority)
        self._next_speech.promote(self._priority)
        self._pace.promote()
        self._may_begin.set()

    async def run(self) -> None:
        trace.reply_id.set(self._id)
        ended = observations.GenerationEnded(self._id)
        await self._may_begin.wait()
        try:
            async with self._watchdog:
                await self._generate()
        except Exception as error:
            ended = replace(
                ended, error=describe(error), too_long=isinstance(first_cause(error), PromptTooLong)
            )
        self._output.end(self._id)
        self._post(replace(ended, usage=self._usage))

    async def _generate(self) -> None:
        source = self._effect.source
        stream = _scripted(source) if isinstance(source, str) else await self._ask_llm(source)
        async with open_graph() as graph:
            written = graph.source(stream, TEXT_BOUND)
            # An action is reported after the speech before it, which gives it its time in the reply.
            while True:
                await self._speak(graph.source(self._text_until_call(written)))
                call, self._call = self._call, None
                if call is None:
                    return
                self._post(observations.ActionWritten(self._id, call))

    async def _ask_llm(self, prompt: Prompt) -> AsyncIterator[LlmChunk]:
        async def ask(messages: list[Message]) -> AsyncIterator[LlmChunk]:
            stream = await self._llm.generate(messages, self._next_clause, self._persona.options)
            trace.trace("prompt", messages=messages)
            return stream

        return await fit_prompt(self._effect.character, prompt, ask, self._post)

    async def _text_until_call(self, written: Flow[LlmChunk]) -> AsyncIterator[str]:
        async for item in written:
            self._watchdog.feed()
            if isinstance(item, Usage):
                self._usage = item
                continue
            trace.trace("written", text=item)
            if isinstance(item, Call):
                self._call = item
                return
            self._pace.note_text(item, self._usage.generation_seconds)
            yield item

    async def _speak(self, text: Flow[str]) -> None:
        persona = self._persona
        if persona.medium == "text":
            async for piece in text:
                self._post(observations.ClauseWritten(self._id, piece, self._usage))
            return
        scripted = isinstance(self._effect.source, str)
        if persona.name and not scripted:
            text = text.through(partial(_without_speaker_label, persona.name))
        has_early_clause = persona.medium == "speech" and not scripted
        clauses = clauses_of(
            text, self._first_clause_words if has_early_clause else 0, self._pace.is_clause_due
        )
        for text_stage in self._stages.text:
            clauses = clauses.through(text_stage)
        if persona.medium == "captions":
            async for _ in self._report_clauses(clauses.channel):
                pass
            return
        voice = self._voices.get(persona.voice, persona.speed, persona.lexicon, cached=scripted)
        speech = voice.speak(clauses.through(self._report_clauses), self._next_speech)
        for speech_stage in self._stages.speech:
            speech = speech.through(speech_stage, SPEECH_BOUND)
        held: list[Speech] = []
        async for sound in speech:
            trace.trace("voice", text=sound.text, audio=sound.audio)
            self._watchdog.feed()
            self._next_speech.extend(sound.audio.seconds)
            self._pace.note_speech(sound)
            held.append(sound)
            if self._pace.has_started or self._pace.may_start:
                await self._write(held)
        await self._write(held)

    async def _write(self, held: list[Speech]) -> None:
        while held:
            if not self._pace.has_started:
                self._pace.start()
            sound = held.pop(0)
            with self._watchdog.suspended():
                await self._output.write(self._id, sound)
            self._post(observations.SpeechWritten(self._id, sound.audio.seconds, sound.text, sound.words))

    async def _report_clauses(self, clauses: AsyncIterator[str]) -> AsyncIterator[str]:
        async for clause in clauses:
            if not isinstance(clause, str):
                raise TypeError(f"a text stage yielded {type(clause).__name__}, not str")
            if text := clause.strip():
                trace.trace("clause", text=text)
                self._pace.note_clause(text)
                self._next_clause.extend(len(text) / CHARACTERS_PER_SECOND)
                self._post(observations.ClauseWritten(self._id, text, self._usage))
                yield text


async def _scripted(line: str) -> AsyncIterator[LlmChunk]:
    yield line


async def _without_speaker_label(name: str, pieces: AsyncIterator[str]) -> AsyncIterator[str]:
    """Remove the speaker label and quotes that an LLM copies from the other lines in its prompt."""
    labels, opening = (f"{name} says:", f"{name}:"), ""
    async for piece in pieces:
        opening = (opening + piece).lstrip()
        if not any(label.startswith(opening.rstrip()) for label in labels):
            break
    opening = opening.removeprefix(labels[0]).removeprefix(labels[1]).lstrip()
    quote = '"' if opening.startswith('"') else ""
    yield opening.replace(quote, "")
    async for piece in pieces:
        yield piece.replace(quote, "")
