"""Whisper, made quick by giving its encoder a window sized to the turn."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from backchat.audio_io.audio import LISTENING_RATE, Samples
from backchat.engines.mel import FRAMES_PER_SECOND, HOP, log_mel
from backchat.engines.whisper import runtimes
from backchat.errors import InputError
from backchat.pipeline.gate import Deadline, Gate, Worker
from backchat.pipeline.speech import join_clauses

# Ten seconds cost a fifth of thirty, for the same words. Much less, or too little silence
# after the speech, and the decoder starts to loop.
SHORTEST_WINDOW = 10
TRAILING_SILENCE = 3
WHOLE_WINDOW = 30
LONGEST_PIECE = 25 * LISTENING_RATE
MOST_HINT_TOKENS = 100
MOST_TOKENS = 448

_REPEATS = re.compile(r"(\b\w.{9,}?)\W+\1|\b(\w+\W+)\2{3}", re.IGNORECASE)


@dataclass(frozen=True)
class _Reading:
    text: str
    is_speech: bool
    looped: bool


class Whisper:
    def __init__(self, folder: Path, language: str, threads: int, gate: Gate, gpu: int | None = None) -> None:
        try:
            self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            # The token for silence was renamed in large-v3.
            silence = "nospeech" if self._tokenizer.token_to_id("<|nospeech|>") else "nocaptions"
            self.marks = runtimes.Marks(*self._token_ids("startoftranscript", "endoftext", silence))
            self.runtime = runtimes.load(folder, self.marks, threads, gpu)
        except Exception as error:  # tokenizers raises the base class
            raise InputError(f"asr.model: cannot load {folder}: {error}") from error
        self._tokenizer.encode_special_tokens = True
        self._task = self._token_ids("startoftranscript", *self._language_tokens(language), "notimestamps")
        self._worker = Worker("whisper", gate if gpu is None else Gate())

    async def transcribe(self, samples: Samples, hints: Sequence[str], deadline: Deadline) -> str:
        jobs = (partial(self.read, piece, hints) for piece in _pieces(samples))
        return join_clauses([await self._worker.run(job, deadline) for job in jobs])

    def read(self, samples: Samples, hints: Sequence[str] = ()) -> str:
        seconds = math.ceil(len(samples) / LISTENING_RATE)
        reading = self._decode(samples, hints, max(SHORTEST_WINDOW, seconds + TRAILING_SILENCE))
        if reading.is_speech and reading.looped:
            reading = self._decode(samples, hints, WHOLE_WINDOW)
        return reading.text if reading.is_speech else ""

    def close(self) -> None:
        self._worker.close()

    def _decode(self, samples: Samples, hints: Sequence[str], window: int) -> _Reading:
        features = log_mel(samples, self.runtime.bands, window * FRAMES_PER_SECOND)
        prompt = self._hint_tokens(hints) + self._task
        # Scripts other than Latin take several tokens a syllable.
        per_second = 16 if self.runtime.is_multilingual else 8
        most = min(MOST_TOKENS // 2, 12 + per_second * len(samples) // LISTENING_RATE)
        decoded = self.runtime.decode(features, prompt, most)
        tokens = decoded.tokens
        text = self._tokenizer.decode(tokens).strip()
        return _Reading(
            text,
            is_speech=_is_speech(decoded.no_speech_probability, decoded.mean_log_probability),
            looped=len(tokens) >= most or bool(_REPEATS.search(text)),
        )

    def _hint_tokens(self, hints: Sequence[str]) -> list[int]:
        """Whisper spells a name as it was spelled in what it takes for the previous sentence."""
        if not hints:
            return []
        names = self._tokenizer.encode(f" {', '.join(hints)}.", add_special_tokens=False).ids
        return self._token_ids("startofprev") + list(names[-MOST_HINT_TOKENS:])

    def _language_tokens(self, language: str) -> list[str]:
        if not self.runtime.is_multilingual:
            if language != "en":
                raise InputError(
                    f"asr.model knows only English, but asr.language is {language!r}: "
                    "use a multilingual model such as openai/whisper-base"
                )
            return []
        if len(language) > 3 or self._tokenizer.token_to_id(f"<|{language}|>") is None:
            raise InputError(
                f"asr.language: Whisper has no language {language!r}; use a code such as en or de"
            )
        return [language, "transcribe"]

    def _token_ids(self, *names: str) -> list[int]:
        found = [self._tokenizer.token_to_id(f"<|{name}|>") for name in names]
        if None in found:
            raise InputError("asr.model: its tokenizer.json is not Whisper's")
        return [token for token in found if token is not None]


def _is_speech(no_speech_probability: float, mean_log_probability: float) -> bool:
    """Given noise, Whisper makes up a word or two, but with little conviction."""
    return mean_log_probability - 1.5 * no_speech_probability > -1.8


def _pieces(samples: Samples) -> Iterator[Samples]:
    """Pieces that fit Whisper's window, each cut at the quietest moment of its last ten seconds."""
    while len(samples) > LONGEST_PIECE:
        earliest = LONGEST_PIECE - 10 * LISTENING_RATE
        energy = np.square(samples[earliest:LONGEST_PIECE]).reshape(-1, HOP).sum(axis=1)
        span = FRAMES_PER_SECOND // 5
        cut = earliest + (int(np.convolve(energy, np.ones(span), "valid").argmin()) + span // 2) * HOP
        yield samples[:cut]
        samples = samples[cut:]
    if len(samples):
        yield samples
