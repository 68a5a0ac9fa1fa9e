from contextlib import closing

import pytest

from backchat import InputError
from backchat.agent.cues import words_of
from backchat.config.settings import TtsSettings
from backchat.engines import piper
from backchat.pipeline.gate import Gate


@pytest.fixture(scope="module")
def voice(store):
    with closing(piper.Piper(piper.fetch(store, TtsSettings()), 1.0, 2, Gate(), seed=1)) as voice:
        yield voice


def test_a_cut_at_a_words_end_holds_the_words_up_to_it(voice, whisper):
    clause = "In 1984, most of the 12 ships carried apples, bananas, oranges and lemons."
    speech = voice.synthesise(clause)
    assert "".join(word.text for word in speech.words) == clause
    samples = speech.audio.resampled(16_000).samples
    for last in ("ships", "apples", "bananas"):
        word = next(word for word in speech.words if word.text.startswith(last))
        assert words_of(whisper.read(samples[: round(word.end * 16_000)]))[-1] == last


def test_speech_begins_at_once_and_stays_in_range(voice):
    samples = voice.synthesise("Paris is the capital.").audio.samples
    assert abs(samples[:500]).max() > piper.AUDIBLE
    assert 0.3 < abs(samples).max() < 1


def test_tags_and_phoneme_brackets_are_not_acted_on(voice):
    assert voice._phonemes("Oh <laugh> [[dear]]") == voice._phonemes("Oh dear")
    assert voice.synthesise("<sigh>").audio.seconds == 0


def test_a_seed_repeats_the_speech(speak):
    assert speak("Good morning.").tobytes() == speak("Good morning.").tobytes()


def test_speed_shortens_the_speech(voice, store):
    line = "The bridge is closed for the whole of the winter."
    with closing(piper.Piper(piper.fetch(store, TtsSettings()), 2.0, 2, Gate())) as hurried:
        assert hurried.synthesise(line).audio.seconds < 0.8 * voice.synthesise(line).audio.seconds


def test_a_voice_of_ones_own_needs_its_config(store, tmp_path):
    (tmp_path / "mine.onnx").write_bytes(b"not a model")
    with pytest.raises(InputError, match=r"needs mine\.onnx\.json"):
        piper.fetch(store, TtsSettings(model=str(tmp_path / "mine.onnx")))
    (tmp_path / "mine.onnx.json").write_text("{}")
    with pytest.raises(InputError, match=r"cannot convert .*mine\.onnx"):
        piper.fetch(store, TtsSettings(model=str(tmp_path)))
    with pytest.raises(InputError, match="does not hold the voice other"):
        piper.fetch(store, TtsSettings(model=str(tmp_path), voice="other"))
