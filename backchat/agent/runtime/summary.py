"""Has the LLM summarise the entries that were evicted from a character's prompt."""

from collections.abc import Sequence

import regex

from backchat.agent.messages.effects import Summarise
from backchat.agent.messages.memory import Entry
from backchat.agent.messages.observations import Summarised
from backchat.agent.messages.prompt import as_line
from backchat.errors import PromptTooLong
from backchat.pipeline.chat import GenerationOptions, Message
from backchat.pipeline.interfaces import LanguageModel
from backchat.pipeline.scheduling.deadline import Deadline, WorkPriority
from backchat.pipeline.text.speakable import SpeakableText

MAX_TOKENS = 120
LONGEST_SUMMARY = 800
_INSTRUCTIONS = "You summarise conversations."
_REQUEST = "Summarise the above in at most four sentences. Keep every name, promise, price and fact."
_WHOLE_SENTENCES = regex.compile(r"(?s).*[.!?。！？]")


async def summarise(llm: LanguageModel, request: Summarise) -> Summarised:
    """The result covers as many of the oldest entries as fit the LLM's context."""
    entries = request.entries
    while True:
        try:
            summary = await _write(llm, request, entries)
        except PromptTooLong:
            if len(entries) > 1:
                entries = entries[: len(entries) // 2]
                continue
            summary = ""  # this one entry will never fit
        return Summarised(request.character, summary or request.summary, tuple(entry.id for entry in entries))


async def _write(llm: LanguageModel, request: Summarise, entries: Sequence[Entry]) -> str:
    transcript = "\n".join(
        [request.summary, *(_transcript_line(request.name, entry) for entry in entries)]
    ).strip()
    messages = [Message("system", _INSTRUCTIONS), Message("user", f"{transcript}\n\n{_REQUEST}")]
    written = await llm.generate(
        messages, Deadline.now(WorkPriority.IDLE), GenerationOptions(max_tokens=MAX_TOKENS)
    )
    raw = "".join([piece async for piece in written if isinstance(piece, str)])
    text = " ".join(SpeakableText().feed(raw, last=True).split())[:LONGEST_SUMMARY]
    return whole[0] if (whole := _WHOLE_SENTENCES.match(text)) else text


def _transcript_line(name: str, entry: Entry) -> str:
    if call := entry.call:
        return as_line(Entry("note", f"{name} does {call.name} {call.arguments}. {call.result or ''}"))
    return as_line(Entry("line", entry.text, name) if entry.kind == "reply" else entry)
