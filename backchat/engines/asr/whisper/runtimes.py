"""Two ways to run a Whisper model that is stored in CTranslate2's layout."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from backchat.audio_io.audio import LISTENING_RATE, Samples
from backchat.engines.asr.whisper.weights import UnknownLayout, Weights
from backchat.engines.mel import FRAMES_PER_SECOND, log_mel
from backchat.engines.onnx_session import open_session

# Building the graphs takes several copies of the weights for a moment, which a large model cannot afford.
LARGEST_FOR_ONNX = 600 * 10**6
MULTILINGUAL_VOCABULARY = 51_865

WHOLE_WINDOW = 30
POSITIONS_PER_SECOND = 50
# The decoder loops unless it sees silence where the window ends. An English one needs none between.
SILENCE_AFTER = 2.0
CLOSING_POSITIONS = 10
# With fewer than this in all, it doubts or doubles a lone word.
FEWEST_POSITIONS = 250
# Seconds for a multilingual model, which needs unbroken silence, and CTranslate2, which can only truncate.
SHORTEST_WINDOW = 10
TRAILING_SILENCE = 3


@dataclass(frozen=True)
class SpecialTokens:
    """Token ids."""

    start: int
    end: int
    no_speech: int


@dataclass(frozen=True)
class Decoded:
    tokens: list[int]
    mean_log_probability: float
    no_speech_probability: float


class Runtime(Protocol):
    is_multilingual: bool

    def decode(self, samples: Samples, prompt: list[int], max_tokens: int, whole_window: bool) -> Decoded:
        """Decode greedily. Without `whole_window`, the encoder skips most of the silence after the speech."""


def suits_onnx(folder: Path, gpu: int | None) -> bool:
    return gpu is None and (folder / "model.bin").stat().st_size <= LARGEST_FOR_ONNX


def load(folder: Path, special_tokens: SpecialTokens, threads: int, gpu: int | None) -> Runtime:
    if suits_onnx(folder, gpu):
        try:
            return OnOnnx(folder, special_tokens, threads)
        except UnknownLayout:
            pass
    return OnCTranslate2(folder, threads, gpu)


class OnCTranslate2:
    def __init__(self, folder: Path, threads: int, gpu: int | None = None) -> None:
        import ctranslate2

        where = {"compute_type": "int8"} if gpu is None else {"device": "cuda", "device_index": gpu}
        self._model = ctranslate2.models.Whisper(str(folder), intra_threads=threads, **where)
        self._as_tensor = ctranslate2.StorageView.from_array
        self._bands: int = self._model.n_mels
        self.is_multilingual: bool = self._model.is_multilingual

    def decode(self, samples: Samples, prompt: list[int], max_tokens: int, whole_window: bool) -> Decoded:
        seconds = WHOLE_WINDOW if whole_window else _short_window(samples)
        features = log_mel(samples, self._bands, seconds * FRAMES_PER_SECOND)
        [result] = self._model.generate(
            self._as_tensor(features[np.newaxis]),
            [prompt],
            beam_size=1,
            # CTranslate2 writes at most half of this.
            max_length=max(2 * max_tokens, len(prompt) + max_tokens),
            return_scores=True,
            return_no_speech_prob=True,
        )
        return Decoded(result.sequences_ids[0], result.scores[0], result.no_speech_prob)


class OnOnnx:
    """On a CPU it writes a token several times as fast, as onnxruntime lays out each matrix only once."""

    def __init__(self, folder: Path, special_tokens: SpecialTokens, threads: int) -> None:
        from backchat.engines.asr.whisper import graphs

        weights = Weights(folder / "model.bin")
        embeddings, self._embedding_steps = weights.bytes("decoder/embeddings/weight")
        self._embeddings = embeddings.copy()  # so that the file can be closed
        self._sound_positions = weights.floats("encoder/position_encodings/encodings")
        self._text_positions = weights.floats("decoder/position_encodings/encodings")
        self._bands = weights.floats("encoder/conv1/weight").shape[1]
        self.is_multilingual = len(embeddings) >= MULTILINGUAL_VOCABULARY
        self._encoder = open_session(graphs.encoder(weights), threads, share_memory=True)
        self._decoder = open_session(graphs.decoder(weights), threads, share_memory=True)
        self._decoder_inputs = [given.name for given in self._decoder.get_inputs()]
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        self._never, self._never_first = (
            config.get(key) or [] for key in ("suppress_ids", "suppress_ids_begin")
        )
        self._special_tokens = special_tokens

    def decode(self, samples: Samples, prompt: list[int], max_tokens: int, whole_window: bool) -> Decoded:
        positions = self._sound_positions
        heard = math.ceil((len(samples) / LISTENING_RATE + SILENCE_AFTER) * POSITIONS_PER_SECOND)
        closing = max(CLOSING_POSITIONS, FEWEST_POSITIONS - heard)
        if self.is_multilingual and not whole_window:
            positions = positions[: _short_window(samples) * POSITIONS_PER_SECOND]
        elif not whole_window and heard + closing < len(positions):
            positions = np.concatenate([positions[:heard], positions[-closing:]])
        features = log_mel(samples, self._bands, 2 * len(positions))
        sound = self._encoder.run(None, {"features": features[np.newaxis], "positions": positions})
        state = [part[:, :, :0] for part in sound]
        logits, state = self._step(
            prompt, [prompt.index(self._special_tokens.start), len(prompt) - 1], sound, state
        )
        no_speech = float(np.exp(_log_probability(logits[0], self._special_tokens.no_speech)))
        logits[-1, self._never_first] = -np.inf
        tokens: list[int] = []
        total = 0.0
        while len(tokens) < min(max_tokens, len(self._text_positions) - len(prompt)):
            logits[-1, self._never] = -np.inf
            token = int(logits[-1].argmax())
            total += _log_probability(logits[-1], token)
            if token == self._special_tokens.end:
                break
            tokens.append(token)
            logits, state = self._step([token], [0], sound, state)
        return Decoded(tokens, total / max(1, len(tokens)), no_speech)

    def _step(
        self, tokens: list[int], rows: list[int], sound: list[Samples], state: list[Samples]
    ) -> tuple[Samples, list[Samples]]:
        """The logits after the tokens at `rows`."""
        known = state[0].shape[2]
        embedded = self._embeddings[tokens] * self._embedding_steps[tokens, np.newaxis]
        embedded += self._text_positions[known : known + len(tokens)]
        inputs = [embedded[np.newaxis], np.array(rows, np.int64), *sound, *state]
        logits, *state = self._decoder.run(None, dict(zip(self._decoder_inputs, inputs, strict=True)))
        return logits[0], state


def _short_window(samples: Samples) -> int:
    return max(SHORTEST_WINDOW, math.ceil(len(samples) / LISTENING_RATE) + TRAILING_SILENCE)


def _log_probability(logits: Samples, token: int) -> float:
    highest = logits.max()
    return float(logits[token] - highest - np.log(np.exp(logits - highest).sum()))
