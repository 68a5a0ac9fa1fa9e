"""Choosing the next token: freely, for speech beside actions, or within a grammar."""

import ctypes
import re
import secrets
import weakref

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from backchat.config.settings import Sampling
from backchat.engines.llama.native import Context, Model
from backchat.errors import BackchatError

PENALTY_WINDOW = 64
LIKELIEST = 64
"""The tokens put to the grammar first. The whole vocabulary takes as long as several model steps."""

_CALL_SYNTAX = re.compile(rb"[{}]|```|tool_call")
_THOUGHT = re.compile(rb"(?s)<think>.*?(?:</think>|\Z)|<\|channel>.*?(?:<channel\|>|\Z)")
_WORD = re.compile(rb"[\w\x80-\xff]")
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


class TextSampler:
    def __init__(self, model: Model, settings: Sampling) -> None:
        self._model = model
        self._chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        weakref.finalize(self, llama_cpp.llama_sampler_free, self._chain).atexit = False
        penalty = settings.repetition_penalty
        steps = [llama_cpp.llama_sampler_init_penalties(model.vocabulary_size, PENALTY_WINDOW, penalty, 0, 0)]
        if settings.temperature == 0:
            steps.append(llama_cpp.llama_sampler_init_greedy())
        else:
            steps += [
                llama_cpp.llama_sampler_init_top_k(settings.top_k),
                llama_cpp.llama_sampler_init_temp(settings.temperature),
                llama_cpp.llama_sampler_init_top_p(settings.top_p, 1),
                llama_cpp.llama_sampler_init_dist(
                    secrets.randbits(31) if settings.seed is None else settings.seed
                ),
            ]
        for step in steps:
            llama_cpp.llama_sampler_chain_add(self._chain, step)

    def __call__(self, context: Context, row: int) -> int | None:
        token = llama_cpp.llama_sampler_sample(self._chain, context.handle, row)
        return None if self._model.ends_reply(token) else token


class SpeechSampler:
    """Text with no call syntax in it. It stops where the model would begin a call, but not before a word."""

    def __init__(self, model: Model, settings: Sampling, begun: bytes) -> None:
        self._model = model
        self._text = TextSampler(model, settings)
        self._written = begun
        self._has_spoken = False
        self.met_call = False

    def __call__(self, context: Context, row: int) -> int | None:
        self.met_call = False
        held_back = False
        while (token := self._text(context, row)) is not None:
            piece = self._model.piece(token)
            is_syntax = bool(_CALL_SYNTAX.search(piece))
            if is_syntax and self._has_spoken:
                self.met_call = True
                return None
            # Next to a brace, the likeliest tokens are other scraps of JSON.
            if not is_syntax and (not held_back or _WORD.match(piece.lstrip())):
                if not self._has_spoken:
                    self._written += piece
                    self._has_spoken = bool(_WORD.search(_THOUGHT.sub(b"", self._written)))
                return token
            held_back = True
            context.logits(row)[token] = -np.inf
        return None


class GrammarSampler:
    """The likeliest tokens that spell a sentence of a JSON grammar, hurried along to end within `most`."""

    def __init__(
        self, model: Model, grammar: str, most: int, handicap: tuple[int, float] | None = None
    ) -> None:
        """`handicap` is a token, and what is taken from its logit when it would come first."""
        self._model = model
        self._grammar = model.grammar(grammar)
        weakref.finalize(self, llama_cpp.llama_sampler_free, self._grammar).atexit = False
        self._handicap = handicap
        self._most = self._left = most
        self._string_tokens = 0
        self._string_closers = _tokens_for(model, '"')
        self._closers = _tokens_for(model, "}],")
        self.written = b""
        self.complete = False

    def __call__(self, context: Context, row: int) -> int | None:
        if self.complete:
            return None
        logits = context.logits(row)
        if self._handicap and not self.written:
            logits[self._handicap[0]] -= self._handicap[1]
        token = self._first_allowed(self._hurrying())
        if token is None:
            likeliest = np.argpartition(-logits, LIKELIEST)[:LIKELIEST]
            token = self._first_allowed(likeliest[np.argsort(-logits[likeliest])])
        if token is None:
            token = self._first_allowed(np.argsort(-logits))
        if token is None:
            raise BackchatError(f"{self._model.path} has no token with which to go on after {self.written!r}")
        llama_cpp.llama_sampler_accept(self._grammar, token)
        self.written += self._model.piece(token)
        self._left -= 1
        in_string = re.sub(rb"(?s)\\.", b"", self.written).count(b'"') % 2
        self._string_tokens = self._string_tokens + 1 if in_string else 0
        self.complete = len(self._allowed(np.array([self._model.eos]))) > 0
        return token

    def _hurrying(self) -> NDArray[np.intp]:
        """A string may take half of the tokens that were left for it, and what is optional half of all."""
        if self._string_tokens:
            return self._string_closers[: int(self._string_tokens >= self._left)]
        return self._closers if 2 * self._left <= self._most else self._closers[:0]

    def _first_allowed(self, tokens: NDArray[np.intp]) -> int | None:
        allowed = map(int, self._allowed(tokens))
        return next((token for token in allowed if not self._model.is_markup(token)), None)

    def _allowed(self, tokens: NDArray[np.intp]) -> NDArray[np.intp]:
        """Only these may be accepted: any other aborts the process."""
        candidates = np.zeros(len(tokens), _CANDIDATE)
        candidates["id"] = tokens
        data = candidates.ctypes.data_as(llama_cpp.llama_token_data_p)
        array = llama_cpp.llama_token_data_array(data, len(tokens), -1, False)
        llama_cpp.llama_sampler_apply(self._grammar, ctypes.byref(array))
        return tokens[np.flatnonzero(candidates["logit"] == 0)]


def _tokens_for(model: Model, marks: str) -> NDArray[np.intp]:
    """After a line break, since some tokenizers put a space before a text's first token."""
    tokens = {mark.encode(): model.tokenize(f"\n{mark}")[-1] for mark in marks}
    return np.array([token for mark, token in tokens.items() if model.piece(token) == mark], np.intp)
