"""Piper voices, with the time of each word and mouth shape."""

import json
import logging
import unicodedata
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np
import onnxruntime
import regex
from numpy.typing import NDArray
from piper import PhonemeType, PiperConfig, PiperVoice

from backchat.audio_io.audio import Audio, Samples, silence
from backchat.config.settings import TtsSettings
from backchat.engines.onnx_session import open_session
from backchat.engines.store import Layout, ModelStore
from backchat.errors import InputError
from backchat.pipeline.gate import Attempt, Deadline, Gate, GivenUp, Worker
from backchat.pipeline.graph import Flow
from backchat.pipeline.interfaces import Voice
from backchat.pipeline.lexicon import FIRST_MARK, MARK, NO_LEXICON, Lexicon
from backchat.pipeline.speakable import EMOTION_TAG
from backchat.pipeline.speech import SPEECH_BOUND, Speech, Word, split_words, spread_words
from backchat.pipeline.visemes import VOWELS, visemes_of
from backchat.pipeline.voices import FASTEST, SLOWEST

DEFAULT_REPO = "rhasspy/piper-voices"
DEFAULT_VOICE = "en_US-ljspeech-medium"

# A steady gain: Piper's own normalising would make each clause a different loudness.
GAIN = 2.0
AUDIBLE = 0.01
LEAD_IN = 0.015
# A sound is heard about this long before the time that the model gives its phoneme.
SOUND_LEAD = 0.02
PAUSE_AFTER_SENTENCE = 0.25
PAUSE_AFTER_COMMA = 0.15
PAUSE_AFTER_CUT = 0.03
# The pitch falls at the end of whatever Piper is given, comma or not. So a clause that is cut from a longer
# sentence gets another syllable, which is dropped again before its "t".
GOING_ON = " tˈuː"
FADE = 0.015

# Piper cannot act out Orpheus's tags, and would take [[this]] for raw phonemes. To eSpeak, a control
# character begins a command.
_UNSPOKEN = regex.compile(rf"{EMOTION_TAG.pattern}|[\[\]\p{{Cc}}\p{{Cs}}]")
_STRESS = "ˈˌ"
# Dictionaries write some sounds otherwise than eSpeak, on whose phonemes the voices were trained.
_AS_ESPEAK = str.maketrans(
    {"g": "ɡ", "'": "ˈ", ":": "ː", ".": "", "ʧ": "tʃ", "ʤ": "dʒ", "ɝ": "ɜː", "\u0361": ""}
)

# It warns of each sound that a voice lacks, which the user can do nothing about.
logging.getLogger("piper.phoneme_ids").setLevel(logging.ERROR)


def split_speaker(voice: str | None) -> tuple[str | None, str | None]:
    """`name:speaker` is one speaker of a voice that has several."""
    name, _, speaker = (voice or "").rpartition(":")
    return (name, speaker) if name and not speaker.endswith(".onnx") else (voice, None)


def settings_for(voice: str, settings: TtsSettings) -> TtsSettings:
    """The settings that load a further voice. A `tts.model` that is one file cannot hold it."""
    model = None if (settings.model or "").endswith(".onnx") else settings.model
    return settings.model_copy(update={"voice": voice, "model": model})


def name_of_voice(folder: Path) -> str:
    """The stem of the file that `fetch` made this folder from."""
    return folder.name.rpartition("-")[0]


def fetch(store: ModelStore, settings: TtsSettings) -> Path:
    """A folder with the voice's model, changed to report each phoneme's length, and its config."""
    voice = split_speaker(settings.voice)[0] or DEFAULT_VOICE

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
        self._config = PiperConfig.from_dict(json.loads((folder / "voice.json").read_text(encoding="utf-8")))
        self._voice = PiperVoice(
            open_session(folder / "voice.onnx", threads, share_memory=True), self._config
        )
        self._name = name_of_voice(folder)
        self._speed = speed
        self._rate = self._config.sample_rate
        self._worker = Worker("piper", gate)

    def __str__(self) -> str:
        return f"Piper at {self._rate} Hz"

    def speaker(self, name: str | None = None) -> "Speaker":
        """One of the model's speakers, by name or number, or else its default one."""
        count = self._config.num_speakers
        if name is None:
            return Speaker(self)
        known = {str(number): number for number in range(count)} | dict(self._config.speaker_id_map)
        if name not in known:
            raise InputError(
                f"the Piper voice {self._name} has no speaker {name!r}: give a number below {count}, "
                "or a name from speaker_id_map in its .onnx.json"
            )
        return Speaker(self, known[name])

    async def say(
        self, clause: str, deadline: Deadline, speed: float, speaker: int | None, lexicon: Lexicon
    ) -> Speech:
        def prepare() -> Attempt[Speech]:
            run = onnxruntime.RunOptions()
            run.log_severity_level = 4  # being stopped is no error
            work = partial(self.synthesise, clause, speed, speaker, lexicon, run)
            return Attempt(work, partial(setattr, run, "terminate", True))

        return await self._worker.run_giving_way(prepare, deadline)

    def synthesise(
        self,
        clause: str,
        speed: float = 1.0,
        speaker: int | None = None,
        lexicon: Lexicon = NO_LEXICON,
        run: onnxruntime.RunOptions | None = None,
    ) -> Speech:
        respelling = lexicon.respell(clause, ipa=self._config.phoneme_type == PhonemeType.ESPEAK)
        said, sounds = respelling.said, respelling.sounds
        text = said.rstrip("\"'”’») ")
        is_cut = text[-1:].isalnum() or bool(MARK.match(text[-1:]))
        phonemes = self._phonemes(text, sounds)
        if not phonemes:
            return Speech(Audio(silence(0), self._rate), clause)
        samples, lengths = self._infer(phonemes + self._known(GOING_ON) * is_cut, speed, speaker, run)
        if is_cut and len(lengths) > (own := 2 * len(phonemes) + 3):
            samples, lengths = samples[: lengths[: own - 1].sum()].copy(), lengths[:own]
            fading = samples[-round(FADE * self._rate) :]
            fading *= np.linspace(1, 0, len(fading), dtype=np.float32)
        samples = samples * (GAIN / max(1.0, GAIN * float(np.abs(samples).max()) / 0.98))

        pause = (
            PAUSE_AFTER_CUT if is_cut else PAUSE_AFTER_COMMA if text[-1] in ",;:—" else PAUSE_AFTER_SENTENCE
        )
        first, last = self._audible_span(samples)
        audio = Audio(np.concatenate([samples[first:last], silence(round(pause * self._rate))]), self._rate)
        if len(lengths) != 2 * len(phonemes) + 3:
            return Speech(audio, clause, spread_words(clause, audio.seconds))
        # The ids are: begin, pad, then each phoneme and a pad, then end.
        edges = ((np.cumsum(lengths)[1::2].clip(first, last) - first) / self._rate).tolist()
        words = self._time_words(said, sounds, phonemes, edges)
        visemes = visemes_of(phonemes, [max(0.0, edge - SOUND_LEAD) for edge in edges])
        return respelling.restore(Speech(audio, said, words, visemes))

    def close(self) -> None:
        self._worker.close()

    def _infer(
        self, phonemes: list[str], speed: float, speaker: int | None, run: onnxruntime.RunOptions | None
    ) -> tuple[Samples, NDArray[np.int64]]:
        """The audio, and the samples of each id. Piper's own call cannot be stopped."""
        config, ids = self._config, self._voice.phonemes_to_ids(phonemes)
        length_scale = config.length_scale / min(max(self._speed * speed, SLOWEST), FASTEST)
        inputs = {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            "scales": np.array([config.noise_scale, length_scale, config.noise_w_scale], np.float32),
        }
        if config.num_speakers > 1:
            inputs["sid"] = np.array([config.default_speaker_id if speaker is None else speaker], np.int64)
        try:
            samples, frames, *_ = self._voice.session.run(None, inputs, run)
        except Exception as error:  # onnxruntime's exceptions share no base class
            if run is not None and run.terminate:
                raise GivenUp from error
            raise
        return samples.ravel(), (frames.ravel() * config.hop_length).astype(np.int64)

    def _phonemes(self, text: str, sounds: Sequence[str] = ()) -> list[str]:
        """`sounds` is the IPA for the lexicon's marks in `text`.

        eSpeak reads each stretch between marks with a stand-in word for each neighbour, whose phonemes are
        then dropped. Otherwise "a" before a name would be the letter, and "'s" after it "ess".
        """
        pieces = MARK.split(text)
        given = [
            self._known(_as_espeak(sounds[ord(mark) - FIRST_MARK], self._config.espeak_voice))
            for mark in pieces[1::2]
        ]
        phonemes: list[str] = []
        for stretch, before, after in zip(pieces[::2], [None, *given], [*given, None], strict=True):
            left = "" if before is None else _ends_like(before)
            right = "" if after is None else _begins_like(after)
            read = _skip(self._read(f"{left}{stretch}{right and ' '}{right}"), self._read(left))
            phonemes += _skip(read[::-1], self._read(right))[::-1] + (after or [])
        return phonemes

    def _read(self, text: str) -> list[str]:
        text = _UNSPOKEN.sub(" ", text)
        if not any(character.isalnum() for character in text):
            return []
        return self._known([p for sentence in self._voice.phonemize(text) for p in [*sentence, " "]])[:-1]

    def _known(self, phonemes: Sequence[str]) -> list[str]:
        return [phoneme for phoneme in phonemes if phoneme in self._config.phoneme_id_map]

    def _audible_span(self, samples: Samples) -> tuple[int, int]:
        loud = np.flatnonzero(np.abs(samples) > AUDIBLE)
        margin = round(LEAD_IN * self._rate)
        return (max(0, int(loud[0]) - margin), int(loud[-1]) + 2 * margin) if len(loud) else (0, 0)

    def _time_words(
        self, clause: str, sounds: Sequence[str], phonemes: list[str], edges: list[float]
    ) -> tuple[Word, ...]:
        """Share the phonemes out among the words.

        Spaces alone will not do, since eSpeak joins "of the" and spreads "1984" over three words.
        So each word gets a share as long as it is by itself, moved to a space if one is near.
        """
        words = split_words(clause)
        counts = [len(self._phonemes(word, sounds)) + 1 for word in words]
        # The sound of a word is already under way during the space before it.
        starts = [index for index, phoneme in enumerate(phonemes) if phoneme == " "]
        cuts = [0]
        for count, remaining in zip(counts[:-1], reversed(list(accumulate(reversed(counts)))), strict=False):
            guess = cuts[-1] + round((len(phonemes) - cuts[-1]) * count / remaining)
            near = [start for start in starts if start > cuts[-1] and abs(start - guess) <= 2]
            cuts.append(min(near, key=lambda start: abs(start - guess), default=guess))
        spans = pairwise([*cuts, len(phonemes)])
        return tuple(Word(word, edges[a], edges[b]) for word, (a, b) in zip(words, spans, strict=True))


@dataclass(frozen=True)
class Speaker:
    """A voice on a loaded Piper model."""

    model: Piper
    number: int | None = None
    lexicon: Lexicon = NO_LEXICON

    def __str__(self) -> str:
        return str(self.model)

    def pronouncing(self, lexicon: Lexicon) -> Voice:
        return replace(self, lexicon=lexicon)

    def speak(self, clauses: Flow[str], deadline: Deadline, speed: float = 1.0) -> Flow[Speech]:
        async def voice(clauses: AsyncIterator[str]) -> AsyncIterator[Speech]:
            async for clause in clauses:
                yield await self.model.say(clause, deadline, speed, self.number, self.lexicon)

        return clauses.through(voice, SPEECH_BOUND)


def _as_espeak(ipa: str, language: str) -> str:
    """eSpeak marks stress just before the vowel, and a dictionary before the syllable or not at all."""
    ipa = unicodedata.normalize("NFD", ipa.translate(_AS_ESPEAK))
    if language.startswith("en"):
        ipa = ipa.replace("r", "ɹ")
        if not language.startswith("en-us"):  # the default voice, too, was trained on British phonemes
            ipa = ipa.replace("æ", "a").replace("oʊ", "əʊ")
    ipa = ipa if "ˈ" in ipa else f"ˈ{ipa}"
    return regex.sub(rf"([{_STRESS}])([^{VOWELS}{_STRESS} ]+)(?=[{VOWELS}])", r"\2\1", ipa)


def _begins_like(phonemes: Sequence[str]) -> str:
    return "Ebb" if "".join(phonemes).lstrip(_STRESS)[:1] in VOWELS else "Bob"


def _ends_like(phonemes: Sequence[str]) -> str:
    last = "".join(phonemes[-1:])
    return "Bosh" if last in "szʃʒ" else "Bop" if last in "ptkfθ" else "Bob"


def _skip(phonemes: list[str], word: Sequence[str]) -> list[str]:
    """Without as many sounds from the front as `word` has. Its stress depends on its neighbours."""
    sounds = [index for index, phoneme in enumerate(phonemes) if phoneme not in _STRESS]
    skipped = sounds[: sum(phoneme not in _STRESS for phoneme in word)]
    if not skipped:
        return phonemes
    rest = phonemes[skipped[-1] + 1 :]
    return rest[1:] if rest and rest[0] in _STRESS else rest
