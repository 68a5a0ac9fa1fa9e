"""From a line of text to frames of SNAC codes, on the same llama.cpp engine as the LLM."""

import copy
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing

import regex

from backchat.config.settings import TtsSettings
from backchat.engines.llama.native import Model
from backchat.engines.llama.scheduler import Scheduler
from backchat.engines.llama.template import plain_tokens
from backchat.engines.orpheus import tokens
from backchat.engines.orpheus.files import VOICES, InputTable, OrpheusFiles, check_model
from backchat.errors import InputError, Notify
from backchat.pipeline.gate import Deadline, Gate
from backchat.pipeline.speakable import EMOTION_TAG
from backchat.pipeline.speech import UNSPACED

# Generous, so that only a runaway reaches the cap: speech takes about 0.07 s a letter.
SPARE_SECONDS = 2.0
SECONDS_PER_CHARACTER = 0.11
SECONDS_PER_SYLLABLE_SIGN = 0.4
SECONDS_PER_TAG = 1.5

_SYLLABLE_SIGN = regex.compile(rf"[\d\p{{Hangul}}{UNSPACED}]")
_BREAKS = [regex.compile(pattern) for pattern in (r"[.!?。！？,;:，、—]\s*(?=\D)", r"\s+", r"(?s).")]


def most_frames(text: str) -> int:
    seconds = (
        SPARE_SECONDS
        + SECONDS_PER_CHARACTER * len(text)
        + SECONDS_PER_SYLLABLE_SIGN * len(_SYLLABLE_SIGN.findall(text))
        + SECONDS_PER_TAG * len(EMOTION_TAG.findall(text))
    )
    return round(seconds / tokens.FRAME_SECONDS)


class Backbone:
    def __init__(
        self,
        files: OrpheusFiles,
        settings: TtsSettings,
        threads: int,
        gate: Gate,
        gpu: int | None,
        notify: Notify,
    ) -> None:
        self._settings = settings
        self._notify = notify
        self._first_row = tokens.END_OF_SPEECH if files.trimmed else 0
        with ExitStack() as closing:
            self._words = self.model = Model(
                files.original, gpu, settings.gpu_layers, vocabulary_only=bool(files.trimmed)
            )
            closing.callback(self._words.close)
            check_model(self._words)
            embed = None
            if files.trimmed:
                self.model, embed = (
                    Model(files.trimmed / "model.gguf", gpu, settings.gpu_layers),
                    InputTable(files.trimmed),
                )
                closing.callback(self.model.close)
            self.scheduler = Scheduler(self.model, settings, threads, gate, embed)
            closing.callback(self.scheduler.close)
            self._closing = closing.pop_all()

    def as_voice(self, name: str) -> "Backbone":
        """The same loaded model, speaking as `name`."""
        other = copy.copy(self)
        other._settings = self._settings.model_copy(update={"voice": name})
        return other

    def prompt(self, text: str) -> list[int]:
        return tokens.prompt_for(plain_tokens(self._words, f"{self._settings.voice or VOICES[0]}: {text}"))

    def parts(self, text: str) -> list[str]:
        """`text` in pieces that each fit the context with all of their audio, cut near the middle."""
        if len(self.prompt(text)) + tokens.SLOTS * most_frames(text) <= self._settings.context:
            return [text]
        if len(text) < 2:
            raise InputError(f"tts.voice leaves no room for speech in tts.context ({self._settings.context})")
        cuts = (
            [m.end() for m in rule.finditer(text, len(text) // 4, len(text) * 3 // 4)] for rule in _BREAKS
        )
        cut = min(next(filter(None, cuts)), key=lambda at: abs(2 * at - len(text)))
        return [
            part for half in (text[:cut], text[cut:]) if half.strip() for part in self.parts(half.strip())
        ]

    async def frames(self, text: str, deadline: Deadline) -> AsyncGenerator[tokens.Frame, None]:
        """The frames of a piece from `parts`."""
        sampler = tokens.SlotSampler(self._settings, self._first_row)
        most, made, codes = most_frames(text), 0, []
        stream = self.scheduler.generate(self.prompt(text), sampler, tokens.SLOTS * most, deadline)
        async with aclosing(stream):
            async for token in stream:
                codes.append((token - tokens.FIRST_AUDIO) % tokens.CODES)
                if len(codes) == tokens.SLOTS:
                    yield tuple(codes)
                    made, codes = made + 1, []
        if made == most:
            self._notify(
                f"Orpheus did not stop after {text[:40]!r}, and was cut off at "
                f"{most * tokens.FRAME_SECONDS:.1f} s. If that happens often, raise tts.repetition_penalty."
            )

    def close(self) -> None:
        self._closing.close()
