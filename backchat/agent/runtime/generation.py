"""A reply's generation: LLM -> speakable text -> clauses -> voice -> output, in one task group."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from backchat.agent.messages import observations
from backchat.agent.messages.effects import Generate
from backchat.agent.messages.prompt import Prompt
from backchat.config.settings import Settings
from backchat.errors import PromptTooLong, describe, first_cause
from backchat.pipeline import trace
from backchat.pipeline.actions import Call
from backchat.pipeline.chat import LlmChunk, Message, Usage
from backchat.pipeline.graph import Flow, Stage, open_graph
from backchat.pipeline.interfaces import SPEECH_BOUND, LanguageModel
from backchat.pipeline.output.playout import Output
from backchat.pipeline.scheduling.deadline import Deadline, WorkPriority
from backchat.pipeline.scheduling.watchdog import Watchdog
from backchat.pipeline.text.clauses import PIECES, clauses_of
from backchat.pipeline.voice.speech import CHARACTERS_PER_SECOND, Speech
from backchat.pipeline.voice.voices import Voices

T = TypeVar("T")
Post = Callable[[observations.Observation], None]


@dataclass(frozen=True)
class ReplyEngines:
    """What gives characters their words and their voices."""

    llm: LanguageModel
    voices: Voices
    first_clause_words: int
    text_stages: Sequence[Stage[str, str]] = ()
    speech_stages: Sequence[Stage[Speech, Speech]] = ()

    @classmethod
    def of(
        cls,
        settings: Settings,
        llm: LanguageModel | None,
        voices: Voices | None,
        text_stages: Sequence[Stage[str, str]] = (),
        speech_stages: Sequence[Stage[Speech, Speech]] = (),
    ) -> "ReplyEngines | None":
        """None for Moshi alone, which has neither an LLM nor a voice."""
        if llm is None or voices is None:
            return None
        return cls(llm, voices, settings.agent.first_clause_words, text_stages, speech_stages)


async def fit(character: str, prompt: Prompt, ask: Callable[[list[Message]], Awaitable[T]], post: Post) -> T:
    """Put the prompt to the LLM, leaving old turns out if that is what it takes."""
    for shortened, dropped in prompt.shortenings():
        try:
            answer = await ask(shortened.messages)
        except PromptTooLong as error:
            refusal = error
            continue
        if dropped:
            post(observations.ContextFilled(character, dropped))
        return answer
    raise refusal


class ReplyGeneration:
    """Cancelling the task that runs it ends all of its work, so no stage knows about interruption."""

    def __init__(
        self, order: Generate, engines: ReplyEngines, output: Output, post: Post, timeout: float
    ) -> None:
        self._id = order.reply
        self._order = order
        self._persona = order.persona
        self._engines = engines
        self._output = output
        self._post = post
        self._usage = Usage()
        self._call: Call | None = None
        # Two deadlines, so that the voice gets the cores from the LLM as soon as there is a clause.
        priority = WorkPriority.BACKGROUND if order.persona.background else WorkPriority.FOREGROUND
        self._next_clause = Deadline.now(priority)
        self._next_speech = Deadline.now(priority)
        self._next_clause.hands_over = order.persona.medium == "speech"
        self._watchdog = Watchdog("the LLM or the voice", timeout, priority)

    async def run(self) -> None:
        trace.reply_id.set(self._id)
        ended = observations.GenerationEnded(self._id)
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
        source = self._order.source
        stream = _exactly(source) if isinstance(source, str) else await self._ask_llm(source)
        async with open_graph() as graph:
            written = graph.source(stream, PIECES)
            # An action waits for the speech before it, which is how it gets its place in time.
            while True:
                await self._say(graph.source(self._up_to_a_call(written)))
                call, self._call = self._call, None
                if call is None:
                    return
                self._post(observations.ActionWritten(self._id, call))

    async def _ask_llm(self, prompt: Prompt) -> AsyncIterator[LlmChunk]:
        async def ask(messages: list[Message]) -> AsyncIterator[LlmChunk]:
            stream = await self._engines.llm.generate(messages, self._next_clause, self._persona.options)
            trace.trace("prompt", messages=messages)
            return stream

        return await fit(self._order.character, prompt, ask, self._post)

    async def _up_to_a_call(self, written: Flow[LlmChunk]) -> AsyncIterator[str]:
        async for item in written:
            self._watchdog.feed()
            if isinstance(item, Usage):
                self._usage = item
                continue
            trace.trace("written", text=item)
            if isinstance(item, Call):
                self._call = item
                return
            yield item

    async def _say(self, text: Flow[str]) -> None:
        engines, persona = self._engines, self._persona
        if persona.medium == "text":
            async for piece in text:
                self._post(observations.ClauseWritten(self._id, piece, self._usage))
            return
        scripted = isinstance(self._order.source, str)
        if persona.name and not scripted:
            text = text.through(partial(_own_words, persona.name))
        hurried = persona.medium == "speech" and not scripted
        clauses = clauses_of(text, engines.first_clause_words if hurried else 0)
        for text_stage in engines.text_stages:
            clauses = clauses.through(text_stage)
        if persona.medium == "captions":
            async for _ in self._note_clauses(clauses.channel):
                pass
            return
        voice = engines.voices.get(persona.voice, persona.speed, persona.lexicon, cached=scripted)
        speech = voice.speak(clauses.through(self._note_clauses), self._next_speech)
        for speech_stage in engines.speech_stages:
            speech = speech.through(speech_stage, SPEECH_BOUND)
        async for sound in speech:
            trace.trace("voice", text=sound.text, audio=sound.audio)
            self._next_speech.extend(sound.audio.seconds)
            with self._watchdog.resting():
                await self._output.write(self._id, sound)
            self._post(observations.SpeechWritten(self._id, sound.audio.seconds, sound.text, sound.words))

    async def _note_clauses(self, clauses: AsyncIterator[str]) -> AsyncIterator[str]:
        async for clause in clauses:
            if not isinstance(clause, str):
                raise TypeError(f"a text stage yielded {type(clause).__name__}, not str")
            if text := clause.strip():
                trace.trace("clause", text=text)
                self._next_clause.extend(len(text) / CHARACTERS_PER_SECOND)
                self._post(observations.ClauseWritten(self._id, text, self._usage))
                yield text


async def _exactly(line: str) -> AsyncIterator[LlmChunk]:
    yield line


async def _own_words(name: str, pieces: AsyncIterator[str]) -> AsyncIterator[str]:
    """An LLM is apt to label and quote its own line, as the others' are in its prompt."""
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
