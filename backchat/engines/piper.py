"""Piper voices, with the time of each word."""

import json
import logging
import re
from collections.abc import AsyncIterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import onnxruntime
from piper import PiperConfig, PiperVoice, SynthesisConfig

from backchat.audio_io.audio import Audio, Samples, silence
from backchat.config.settings import TtsSettings
from backchat.engines.onnx_session import open_session
from backchat.engines.store import Layout, ModelStore
from backchat.errors import InputError
from backchat.pipeline.gate import Deadline, Gate, Worker
from backchat.pipeline.graph import Flow
from backchat.pipeline.speakable import EMOTION_TAG
from backchat.pipeline.speech import SPEECH_BOUND, Speech, Word, split_words, spread_words

DEFAULT_REPO = "rhasspy/piper-voices"
DEFAULT_VOICE = "en_US-ljspeech-medium"

# A steady gain: Piper's own normalising would make each clause a different loudness.
GAIN = 2.0
AUDIBLE = 0.01
LEAD_IN = 0.015
PAUSE_AFTER_SENTENCE = 0.25
PAUSE_AFTER_COMMA = 0.15
PAUSE_AFTER_CUT = 0.03

# It warns of each sound that a voice lacks, which the user can do nothing about.
logging.getLogger("piper.phoneme_ids").setLevel(logging.ERROR)


def fetch(store: ModelStore, settings: TtsSettings) -> Path:
    """A folder with the voice's model, changed to report each phoneme's length, and its config."""
    voice = settings.voice or DEFAULT_VOICE

    def choose(listing: Sequence[str]) -> list[str]:
        models = [name for name in listing if name.endswith(".onnx") and f"{name}.json" in listing]
        sole = settings.model and not settings.voice and len(models) == 1
        found = models if sole else [name for name in models if Path(name).stem == voice]
        return [f"{found[0]}.json", found[0]] if found else []

    layout = Layout(f"the voice {voice} (tts.voice is a name such as {DEFAULT_VOICE})", choose)
    if voice.endswith(".onnx"):
        model = store.files("tts.voice", voice, layout)[-1]
    else:
        model = store.files("tts.model", settings.model or DEFAULT_REPO, layout)[-1]
    config = model.with_name(f"{model.name}.json")
    if not config.is_file():
        raise InputError(f"the Piper voice {model} needs {config.name} beside it")
    return store.converted(model.stem, [config, model], partial(_add_durations, model, config))


def _add_durations(model: Path, config: Path, folder: Path) -> None:
    import onnx
    from piper.patch_voice_with_alignment import add_alignment_output

    graph = onnx.load(model)
    if len(graph.graph.output) == 1:
        add_alignment_output(graph)
    onnx.save(graph, folder / "voice.onnx")
    settings = json.loads(config.read_text(encoding="utf-8-sig"))
    PiperConfig.from_dict(settings)
    (folder / "voice.json").write_text(json.dumps(settings), encoding="utf-8")


class Piper:
    def __init__(self, folder: Path, speed: float, threads: int, gate: Gate, seed: int | None = None) -> None:
        if seed is not None:
            onnxruntime.set_seed(seed)  # a session takes it when it is made
        config = PiperConfig.from_dict(json.loads((folder / "voice.json").read_text(encoding="utf-8")))
        self._voice = PiperVoice(open_session(folder / "voice.onnx", threads), config)
        self._synthesis = SynthesisConfig(length_scale=config.length_scale / speed)
        self._rate = config.sample_rate
        self._worker = Worker("piper", gate)

    def __str__(self) -> str:
        return f"Piper at {self._rate} Hz"

    def speak(self, clauses: Flow[str], deadline: Deadline) -> Flow[Speech]:
        async def voice(clauses: AsyncIterator[str]) -> AsyncIterator[Speech]:
            async for clause in clauses:
                yield await self._worker.run(partial(self.synthesise, clause), deadline)

        return clauses.through(voice, SPEECH_BOUND)

    def synthesise(self, clause: str) -> Speech:
        text = clause.rstrip("\"'”’») ")
        is_cut = text[-1:].isalnum()
        # Without a comma, a clause cut from a longer sentence would sound like the end of one.
        phonemes = self._phonemes(f"{text}," if is_cut else text)
        if not phonemes:
            return Speech(Audio(silence(0), self._rate), clause)
        ids = self._voice.phonemes_to_ids(phonemes)
        samples, lengths = self._voice.phoneme_ids_to_audio(ids, self._synthesis, include_alignments=True)
        samples = samples * (GAIN / max(1.0, GAIN * float(np.abs(samples).max()) / 0.98))

        pause = (
            PAUSE_AFTER_CUT if is_cut else PAUSE_AFTER_COMMA if text[-1] in ",;:—" else PAUSE_AFTER_SENTENCE
        )
        first, last = self._audible_span(samples)
        audio = Audio(np.concatenate([samples[first:last], silence(round(pause * self._rate))]), self._rate)
        if lengths is None or len(lengths) != 2 * len(phonemes) + 3:
            return Speech(audio, clause, spread_words(clause, audio.seconds))
        # The ids are: begin, pad, then each phoneme and a pad, then end.
        edges = (np.cumsum(lengths)[1::2].clip(first, last) - first) / self._rate
        return Speech(audio, clause, self._time_words(clause, phonemes, edges.tolist()))

    def close(self) -> None:
        self._worker.close()

    def _phonemes(self, text: str) -> list[str]:
        # Piper cannot act out Orpheus's tags, and would take [[this]] for raw phonemes.
        text = re.sub(r"\[\[|\]\]", " ", EMOTION_TAG.sub(" ", text))
        if not any(character.isalnum() for character in text):
            return []
        known = self._voice.config.phoneme_id_map
        return [p for sentence in self._voice.phonemize(text) for p in [*sentence, " "] if p in known][:-1]

    def _audible_span(self, samples: Samples) -> tuple[int, int]:
        loud = np.flatnonzero(np.abs(samples) > AUDIBLE)
        margin = round(LEAD_IN * self._rate)
        return (max(0, int(loud[0]) - margin), int(loud[-1]) + 2 * margin) if len(loud) else (0, 0)

    def _time_words(self, clause: str, phonemes: list[str], edges: list[float]) -> tuple[Word, ...]:
        """Share the phonemes out among the words.

        Spaces alone will not do, since eSpeak joins "of the" and spreads "1984" over three words.
        So each word gets a share as long as it is by itself, moved to a space if one is near.
        """
        words = split_words(clause)
        counts = [len(self._phonemes(word)) + 1 for word in words]
        # The sound of a word is already under way during the space before it.
        starts = [index for index, phoneme in enumerate(phonemes) if phoneme == " "]
        cuts = [0]
        for count, remaining in zip(counts[:-1], reversed(list(accumulate(reversed(counts)))), strict=False):
            guess = cuts[-1] + round((len(phonemes) - cuts[-1]) * count / remaining)
            near = [start for start in starts if start > cuts[-1] and abs(start - guess) <= 2]
            cuts.append(min(near, key=lambda start: abs(start - guess), default=guess))
        spans = pairwise([*cuts, len(phonemes)])
        return tuple(Word(word, edges[a], edges[b]) for word, (a, b) in zip(words, spans, strict=True))
