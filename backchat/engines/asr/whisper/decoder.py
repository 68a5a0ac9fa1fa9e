"""Whisper's greedy decoder. It checks the last transcript in one pass, and writes only what differs."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from backchat.audio_io.audio import Samples
from backchat.engines.asr.whisper.encoder import KeysAndValues
from backchat.engines.asr.whisper.graph_cache import Graph
from backchat.engines.asr.whisper.weights import Weights
from backchat.engines.onnx_call import RunOptions, run_session
from backchat.engines.onnx_session import open_session
from backchat.prefixes import common_length

# A token is kept unchecked once two transcripts agree on it and this many follow it.
# That bounds the work at the end of a long turn, and keeps the LLM's prefill of it valid.
REVISED_TOKENS = 16
MULTILINGUAL_VOCABULARY = 51_865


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
    fixed: tuple[float, ...] = ()
    """The log-probabilities of the first tokens, which a later decoding keeps."""


class DraftingDecoder:
    def __init__(
        self, graph: Graph, weights: Weights, folder: Path, special_tokens: SpecialTokens, threads: int
    ) -> None:
        embeddings, self._embedding_steps = weights.bytes("decoder/embeddings/weight")
        self._embeddings = embeddings.copy()  # so that the file can be closed
        self._position_vectors = weights.floats("decoder/position_encodings/encodings")
        self.is_multilingual = len(embeddings) >= MULTILINGUAL_VOCABULARY
        self._session = open_session(graph, threads, share_memory=True)
        self._inputs = [given.name for given in self._session.get_inputs()]
        config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        self._never, self._never_first = (
            config.get(key) or [] for key in ("suppress_ids", "suppress_ids_begin")
        )
        self._special_tokens = special_tokens

    def decode(
        self, sound: KeysAndValues, prompt: list[int], max_tokens: int, draft: Decoded | None, run: RunOptions
    ) -> Decoded:
        limit = min(max_tokens, len(self._position_vectors) - len(prompt) - 1)
        drafted, scores = (draft.tokens[:limit], list(draft.fixed[:limit])) if draft else ([], [])
        tokens, guesses = drafted[: len(scores)], drafted[len(scores) :]
        fed = prompt + tokens + guesses
        rows = [prompt.index(self._special_tokens.start), *range(len(fed) - len(guesses) - 1, len(fed))]
        logits, state = self._step(fed, rows, sound, list(sound.for_decoder[:, np.newaxis, :, :0]), run)
        no_speech = float(np.exp(_log_probability(logits[0], self._special_tokens.no_speech)))
        logits = logits[1:]
        while not self._accept(logits, guesses, tokens, scores) and len(tokens) < limit:
            guesses = _continuation(drafted, tokens)[: limit - len(tokens)]
            state = [part[:, :, : len(prompt) + len(tokens) - 1] for part in state]
            logits, state = self._step(tokens[-1:] + guesses, [*range(1 + len(guesses))], sound, state, run)
        agreed = common_length(tokens, drafted)
        fixed = scores[: min(agreed, max(0, len(tokens) - REVISED_TOKENS))]
        return Decoded(tokens[:limit], sum(scores) / max(1, len(tokens)), no_speech, tuple(fixed))

    def _accept(self, logits: Samples, guesses: list[int], tokens: list[int], scores: list[float]) -> bool:
        """Append each row's best token, up to the first that was not guessed. Returns whether they end."""
        for row, guess in zip(logits, [*guesses, None], strict=True):
            row[self._never + ([] if tokens else self._never_first)] = -np.inf
            token = int(row.argmax())
            scores.append(_log_probability(row, token))
            if token == self._special_tokens.end:
                return True
            tokens.append(token)
            if token != guess:
                break
        return False

    def _step(
        self, tokens: list[int], rows: list[int], sound: KeysAndValues, state: list[Samples], run: RunOptions
    ) -> tuple[Samples, list[Samples]]:
        """The logits after the tokens at `rows`."""
        known = state[0].shape[2]
        embedded = self._embeddings[tokens] * self._embedding_steps[tokens, np.newaxis]
        embedded += self._position_vectors[known : known + len(tokens)]
        bias = np.tile(sound.bias, (1, 1, len(tokens), 1))
        inputs = [
            embedded[np.newaxis],
            np.array(rows, np.int64),
            bias,
            *sound.for_decoder[:, np.newaxis],
            *state,
        ]
        logits, *state = run_session(self._session, dict(zip(self._inputs, inputs, strict=True)), run)
        return logits[0], state


def _continuation(drafted: list[int], tokens: list[int]) -> list[int]:
    """What the draft has after the last token, if that is found near its own place there."""
    here = len(tokens) - 1
    places = [at for at in range(max(0, here - 3), min(here + 4, len(drafted))) if drafted[at] == tokens[-1]]
    return drafted[min(places, key=lambda at: abs(at - here)) + 1 :] if places else []


def _log_probability(logits: Samples, token: int) -> float:
    highest = logits.max()
    return float(logits[token] - highest - np.log(np.exp(logits - highest).sum()))
