"""Two ways to run a Whisper model that is stored in CTranslate2's layout."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from backchat.audio_io.audio import LISTENING_RATE, Samples
from backchat.engines.asr.whisper.decoder import Decoded, DraftingDecoder, SpecialTokens
from backchat.engines.asr.whisper.encoder import POSITION, Encoding, RollingEncoder
from backchat.engines.asr.whisper.graph_cache import encoder_and_decoder
from backchat.engines.asr.whisper.weights import UnknownLayout, Weights
from backchat.engines.mel import FRAMES_PER_SECOND, log_mel
from backchat.engines.onnx_call import RunOptions

# Building the graphs takes several copies of the weights for a moment, which a large model cannot afford.
LARGEST_FOR_ONNX = 600 * 10**6

# In seconds. CTranslate2 can only truncate the window, and the decoder loops in one much shorter than this.
WHOLE_WINDOW, SHORTEST_WINDOW, TRAILING_SILENCE = 30, 10, 3


@dataclass
class EarlierWork:
    """What a runtime keeps between calls on the same growing audio."""

    encoding: Encoding | None = None
    decoded: Decoded | None = None


class Runtime(Protocol):
    is_multilingual: bool
    truncates: bool
    """Whether it skips silence by cutting the window short, which can make the decoder doubt or repeat."""

    def decode(
        self,
        samples: Samples,
        prompt: list[int],
        max_tokens: int,
        whole_window: bool,
        earlier: EarlierWork | None = None,
        run: RunOptions = None,
    ) -> Decoded:
        """Decode greedily. Without `whole_window`, the encoder skips most of the silence after the speech."""


def suits_onnx(folder: Path, gpu: int | None) -> bool:
    return gpu is None and (folder / "model.bin").stat().st_size <= LARGEST_FOR_ONNX


def load(
    folder: Path, special_tokens: SpecialTokens, threads: int, gpu: int | None, cache: Path | None
) -> Runtime:
    if suits_onnx(folder, gpu):
        try:
            return OnOnnx(folder, special_tokens, threads, cache)
        except UnknownLayout:
            pass
    return OnCTranslate2(folder, threads, gpu)


class OnCTranslate2:
    truncates = True

    def __init__(self, folder: Path, threads: int, gpu: int | None = None) -> None:
        import ctranslate2

        where = {"compute_type": "int8"} if gpu is None else {"device": "cuda", "device_index": gpu}
        self._model = ctranslate2.models.Whisper(str(folder), intra_threads=threads, **where)
        self._as_tensor = ctranslate2.StorageView.from_array
        self._bands: int = self._model.n_mels
        self.is_multilingual: bool = self._model.is_multilingual

    def decode(
        self,
        samples: Samples,
        prompt: list[int],
        max_tokens: int,
        whole_window: bool,
        earlier: EarlierWork | None = None,
        run: RunOptions = None,
    ) -> Decoded:
        enough = max(SHORTEST_WINDOW, math.ceil(len(samples) / LISTENING_RATE) + TRAILING_SILENCE)
        seconds = WHOLE_WINDOW if whole_window else enough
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
    """On a CPU it writes a token several times as fast, and it can build on its earlier work."""

    truncates = False

    def __init__(
        self, folder: Path, special_tokens: SpecialTokens, threads: int, cache: Path | None = None
    ) -> None:
        weights = Weights(folder / "model.bin")
        graphs = encoder_and_decoder(weights, cache)
        self._encoder = RollingEncoder(next(graphs), weights, threads)
        self._decoder = DraftingDecoder(next(graphs), weights, folder, special_tokens, threads)
        self.is_multilingual = self._decoder.is_multilingual

    def decode(
        self,
        samples: Samples,
        prompt: list[int],
        max_tokens: int,
        whole_window: bool,
        earlier: EarlierWork | None = None,
        run: RunOptions = None,
    ) -> Decoded:
        earlier = earlier or EarlierWork()
        if earlier.decoded and earlier.encoding and len(samples) + POSITION < earlier.encoding.sample_count:
            earlier.decoded = replace(earlier.decoded, fixed=())  # they may be words of the audio that is cut
        earlier.encoding = self._encoder.encode(samples, earlier.encoding, whole_window, run)
        earlier.decoded = self._decoder.decode(
            earlier.encoding.window, prompt, max_tokens, earlier.decoded, run
        )
        return earlier.decoded
