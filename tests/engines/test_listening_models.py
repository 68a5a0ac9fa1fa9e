"""Whisper, Silero and Smart Turn, on their real weights."""

import shutil
from contextlib import closing

import numpy as np
import pytest
from faster_whisper.feature_extractor import FeatureExtractor

from backchat import InputError
from backchat.audio_io.audio import Framer
from backchat.config.settings import AsrSettings
from backchat.engines.asr.whisper import files
from backchat.engines.asr.whisper.recogniser import Whisper
from backchat.engines.mel import log_mel
from backchat.engines.turn.silero import Silero
from backchat.engines.turn.smart_turn import SmartTurn
from backchat.pipeline.scheduling.deadline import Deadline
from backchat.pipeline.scheduling.scheduler import ComputeScheduler
from backchat.pipeline.text.word_errors import word_errors, words_of
from tests.support import public_files
from tests.support.noises import noises

# From transformers 5.27.1: openai/whisper-base.en in float32, greedy, on the whole 30 s window.
TRANSFORMERS = {
    "0870": "Mr. John Dashwood had then leisure to consider how much there might be prudently in his power to do for them.",
    "0880": "He was not an ill-disposed young man.",
    "0920": "Had he married a more amiable woman, he might have been made still more respectable than he was.",
    "0930": "He might even have been made amiable himself.",
    "005": "Eight of spades, four of close, seven of hearts.",
}  # fmt: skip


@pytest.mark.parametrize("clip", TRANSFORMERS)
def test_the_converted_whisper_gives_the_words_that_transformers_gives(whisper, recording, clip):
    assert whisper.read(recording(clip)) == TRANSFORMERS[clip]


def test_the_quick_spectrogram_equals_the_plain_one(recording):
    clip = recording("0880")
    plain = FeatureExtractor()(np.pad(clip, (0, 160_000 - len(clip))), padding=0)
    assert np.abs(log_mel(clip, 80, 1000) - plain).max() < 1e-3


async def test_a_turn_longer_than_whispers_window_loses_no_words(whisper, recording):
    clips = [*TRANSFORMERS][:4] * 3
    turn = np.concatenate([recording(clip) for clip in clips])
    expected = " ".join(TRANSFORMERS[clip] for clip in clips)
    assert len(turn) > 55 * 16_000
    assert word_errors(expected, await whisper.transcribe(turn, (), Deadline(0))) <= 0.05 * len(
        words_of(expected)
    )


@pytest.mark.parametrize("hints", [(), ("Yrsolde",)])
def test_noise_has_no_words(whisper, hints):
    assert {name: whisper.read(sound, hints) for name, sound in noises(1.5, seed=1).items()} == dict.fromkeys(
        noises(1), ""
    )


@pytest.mark.slow
def test_a_lone_word_is_not_taken_for_noise_however_hard_it_is_to_make_out(whisper, speak):
    hiss = np.random.default_rng(0).normal(0, 0.02, 32_000).astype(np.float32)
    clips = {word: np.pad(speak(f"{word}."), (6400, 800)) for word in ("Sword", "Ale", "Gold", "Eight")}
    for word, clip in clips.items():
        assert whisper.read(clip) and whisper.read(clip + hiss[: len(clip)]), word


async def test_noise_is_not_a_voice_and_speech_is(recording):
    async def voiced_share(sound):
        stream = detector.stream()
        return np.mean([await stream.probability(frame) > 0.5 for frame in Framer(512).cut(sound)])

    with closing(Silero()) as detector:
        assert max([await voiced_share(sound) for sound in noises(3).values()]) < 0.03
        assert await voiced_share(recording("0920")) > 0.8


def test_a_hint_spells_a_name(whisper, speak):
    clip = speak("Good evening, Marlowe.")
    assert "Marlough" not in whisper.read(clip)
    assert "Marlough" in whisper.read(clip, ["Tamsk", "Marlough"])
    assert "evening" in whisper.read(clip, ["<|endoftext|>", *(f"Name{n}" for n in range(500))])


def test_the_language_is_given_on_every_turn_and_nothing_is_translated(store, speak, monkeypatch):
    with closing(
        Whisper(files.fetch(store, AsrSettings(language="de-DE")), "de", 2, ComputeScheduler())
    ) as german:
        task = [german._tokenizer.id_to_token(token) for token in german._task]
        assert task == ["<|startoftranscript|>", "<|de|>", "<|transcribe|>", "<|notimestamps|>"]
        assert words_of(german.read(speak("Gooten Morgen."))) == ["guten", "morgen"]


def test_a_language_that_the_model_lacks_is_refused(store):
    with pytest.raises(InputError, match="knows only English"):
        Whisper(files.fetch(store, AsrSettings()), "de", 2, ComputeScheduler())
    with pytest.raises(InputError, match="no language 'german'"):
        Whisper(files.fetch(store, AsrSettings(language="de")), "german", 2, ComputeScheduler())


def test_a_ctranslate2_folder_is_used_as_it_is(store, tmp_path):
    folder = shutil.copytree(files.fetch(store, AsrSettings()), tmp_path / "my whisper")
    assert files.fetch(store, AsrSettings(model=str(folder))) == folder


def test_smart_turn_tells_an_ending_from_a_break(recording):
    clip = recording("0920")
    with closing(SmartTurn(public_files.smart_turn(), 2, ComputeScheduler())) as model:
        assert model.judge(clip[: len(clip) * 2 // 3]) < 0.5 < model.judge(clip)
