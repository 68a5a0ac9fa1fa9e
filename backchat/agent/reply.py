"""A reply's generation: LLM -> speakable text -> clauses -> voice -> output, in one task group."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from backchat.agent.history import Prompt
from backchat.agent.inbox import ClauseWritten, ContextFilled, GenerationEnded, Observation, SpeechWritten
from backchat.errors import PromptTooLong, describe, first_cause
from backchat.pipeline.clauses import PIECES, clauses_of
from backchat.pipeline.gate import Deadline
from backchat.pipeline.graph import Stage, open_graph
from backchat.pipeline.interfaces import LanguageModel, Message, Voice
from backchat.pipeline.playout import Output
from backchat.pipeline.speech import CHARACTERS_PER_SECOND, SPEECH_BOUND, Speech

T = TypeVar("T")
Post = Callable[[Observation], None]


@dataclass(frozen=True)
class Character:
    """What gives one character its words and its voice."""

    name: str
    instructions: str
    llm: LanguageModel
    voice: Voice
    output: Output
    first_clause_words: int
    text_stages: Sequence[Stage[str, str]] = ()
    speech_stages: Sequence[Stage[Speech, Speech]] = ()

    async def fit(self, prompt: Prompt, ask: Callable[[list[Message]], Awaitable[T]], post: Post) -> T:
        """Put the prompt to the LLM, leaving old turns out if that is what it takes."""
        for shortened in prompt.shortenings():
            try:
                answer = await ask(shortened.messages)
            except PromptTooLong as error:
                refusal = error
                continue
            if shortened is not prompt:
                post(ContextFilled(self.name, shortened.first))
            return answer
        raise refusal


class Reply:
    """Cancelling the task that runs it ends all of its work, so no stage knows about interruption."""

    def __init__(self, reply_id: int, character: Character, prompt: Prompt, post: Post) -> None:
        self._id = reply_id
        self._character = character
        self._prompt = prompt
        self._post = post
        # Two deadlines, so that the voice gets the cores from the LLM as soon as there is a clause.
        self._next_clause = Deadline.now()
        self._next_speech = Deadline.now()

    async def run(self) -> None:
        ended = GenerationEnded(self._id)
        try:
            await self._generate()
        except Exception as error:
            ended = GenerationEnded(self._id, describe(error), isinstance(first_cause(error), PromptTooLong))
        self._character.output.end(self._id)
        self._post(ended)

    async def _generate(self) -> None:
        character = self._character
        write = partial(character.llm.generate, deadline=self._next_clause)
        text = await character.fit(self._prompt, write, self._post)
        async with open_graph() as graph:
            clauses = clauses_of(graph.source(text, PIECES), character.first_clause_words)
            for text_stage in character.text_stages:
                clauses = clauses.through(text_stage)
            speech = character.voice.speak(clauses.through(self._note_clauses), self._next_speech)
            for speech_stage in character.speech_stages:
                speech = speech.through(speech_stage, SPEECH_BOUND)
            async for piece in speech:
                self._next_speech.extend(piece.audio.seconds)
                await character.output.write(self._id, piece)
                self._post(SpeechWritten(self._id, piece.audio.seconds, piece.text, piece.words))

    async def _note_clauses(self, clauses: AsyncIterator[str]) -> AsyncIterator[str]:
        async for clause in clauses:
            if not isinstance(clause, str):
                raise TypeError(f"a text stage yielded {type(clause).__name__}, not str")
            if text := clause.strip():
                self._next_clause.extend(len(text) / CHARACTERS_PER_SECOND)
                self._post(ClauseWritten(self._id, text))
                yield text
