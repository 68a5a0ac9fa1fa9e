"""Choosing a voice, the lexicon, the cache of scripted lines, and visemes."""

import asyncio
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from backchat import Audio, InputError, Speech
from backchat.pipeline.output.line import render_line, speaking
from backchat.pipeline.voice.lexicon import Lexicon
from backchat.pipeline.voice.speech import spread_words
from backchat.pipeline.voice.visemes import VISEMES, guess_visemes, visemes_of
from backchat.pipeline.voice.voices import Voices
from tests.support.virtual_time import in_virtual_time

NAMES = {"Kel": "Kell", "Kel Dor": "Kaldoor", "don": "Dawn of old", "Tuk": "/tʊk/", "Éa": "Ayah", "東京": "Tokyo", "sigh": "sye", "Dr.": "Doctor"}  # fmt: skip


class Noisy:
    """Says a letter a second, in two pieces of noise that is never the same."""

    def __init__(self):
        self.calls, self.fails = [], False
        self._random = np.random.default_rng(0)

    def speak(self, clauses, deadline, speed=1.0):
        async def voice(clauses):
            async for clause in clauses:
                self.calls.append((clause, speed))
                yield Speech(self._noise(), clause, spread_words(clause, len(clause)))
                await asyncio.sleep(1)
                if self.fails:
                    raise OSError
                yield Speech(self._noise())

        return clauses.through(voice)

    def _noise(self):
        return Audio(self._random.random(5000, np.float32), 1000)


async def pieces_of(voice, text):
    async with speaking(voice, text) as speech:
        return [piece async for piece in speech]


@in_virtual_time
async def test_a_name_selects_only_among_the_loaded_voices():
    first, second = Noisy(), Noisy()
    voices = Voices({"ann": first, "bo": second})
    await pieces_of(voices.get(), "One.")
    await pieces_of(voices.get("bo", 1.5), "Two.")
    await pieces_of(Voices({"bo": second}, has_speed=False).get(speed=2), "Three.")
    assert (first.calls, second.calls) == ([("One.", 1)], [("Two.", 1.5), ("Three.", 1)])
    for name in ("", "../ann.onnx"):
        with pytest.raises(InputError, match="only ann, bo"):
            voices.get(name)
    for speed in (0, 5, float("nan")):
        with pytest.raises(InputError, match="speed"):
            voices.get(speed=speed)


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("KEL, Kel's and 'kel’ll'", "Kell, Kell's and 'Kell’ll'"),
        ("Kelp, nickel, don't, O'Kel", "Kelp, nickel, don't, O'Kel"),
        ("Kel  dor's Kel, Dor", "Kaldoor's Kell, Dor"),
        ("Tuk-Kel", "Tuk-Kell"),
        ("e\u0301a 在東京。", "Ayah 在Tokyo。"),
        ("<sigh> sigh, Dr. Kel", "<sigh> sye, Doctor Kell"),
    ],
)
def test_whole_words_are_respelled(written, said):
    assert Lexicon(NAMES.items()).respell(written, ipa=False).said == said


def test_a_blank_entry_is_left_out():
    assert not Lexicon([("", "a"), ("b", " "), ("c", "//")])


@in_virtual_time
async def test_speech_keeps_the_spelling_with_the_respellings_times():
    voice = Noisy()
    pieces = await pieces_of(Voices({"a": voice}).get(lexicon=NAMES), "Don met us. Hello Kel!")
    assert [text for text, _ in voice.calls] == ["Dawn of old met us.", "Hello Kell!"]
    assert [piece.text for piece in pieces] == ["Don met us.", "", "Hello Kel!", ""]
    assert [(w.text, w.start, w.end) for w in pieces[0].words] == [("Don ", 0, 12), ("met ", 12, 16), ("us.", 16, 19)]  # fmt: skip


@given(st.lists(st.sampled_from([*NAMES, " ", " ", "'s", ",", "x", "\U000f0000"])), st.booleans())
def test_restored_words_spell_the_clause_and_cover_its_time_in_order(parts, ipa):
    written = f"a {''.join(parts)}"
    respelling = Lexicon(NAMES.items()).respell(written, ipa=ipa)
    said = respelling.said
    speech = respelling.restore(Speech(Audio(np.zeros(0), 1), said, spread_words(said, 7)))
    assert speech.text == "".join(word.text for word in speech.words) == written
    times = [time for word in speech.words for time in (word.start, word.end)]
    assert times == sorted(times) and (times[0], times[-1]) == pytest.approx((0, 7))


@in_virtual_time
async def test_a_cached_line_is_identical_and_costs_no_call_until_something_differs():
    voice = Noisy()
    voices = Voices({"a": voice, "b": voice})
    first = await pieces_of(voices.get(cached=True), "Hail. Kel waits.")
    expected = [piece.audio.samples.tobytes() for piece in first]
    for _ in range(2):
        for piece in first:
            piece.audio.samples[:] = 0
        first = await pieces_of(voices.get("a", lexicon={"other": "word"}, cached=True), "Hail. Kel waits.")
        assert [piece.audio.samples.tobytes() for piece in first] == expected
    assert len(voice.calls) == 2
    await pieces_of(voices.get(lexicon=NAMES, cached=True), "Hail. Kel waits.")
    for other in (voices.get("b", cached=True), voices.get(speed=2, cached=True), voices.get()):
        await pieces_of(other, "Hail.")
    assert voice.calls[2:] == [("Kell waits.", 1), ("Hail.", 1), ("Hail.", 2), ("Hail.", 1)]


@in_virtual_time
async def test_a_clause_that_was_cancelled_or_failed_is_not_cached():
    voice = Noisy()
    cached = Voices({"a": voice}).get(cached=True)
    async with speaking(cached, "Hail.") as speech:
        await anext(aiter(speech))
    voice.fails = True
    with pytest.raises(ExceptionGroup):
        await pieces_of(cached, "Hail.")
    voice.fails = False
    assert (await render_line(cached, "Hail.", 1000)).seconds == 10 and len(voice.calls) == 3


@pytest.mark.parametrize(("cache_bytes", "spoken"), [(100_000, "ABCB"), (10_000, "ABACAB")])
@in_virtual_time
async def test_the_cache_is_bounded_in_bytes_and_drops_the_least_recently_used(cache_bytes, spoken):
    voice = Noisy()
    cached = Voices({"a": voice}, cache_bytes=cache_bytes).get(cached=True)
    for line in "ABACAB":
        await pieces_of(cached, line)
    assert "".join(text for text, _ in voice.calls) == spoken


def test_marks_take_the_shape_of_their_neighbours():
    cues = visemes_of("hˈuː tʃˈɛk, m", range(14))
    assert [(cue.at, cue.name) for cue in cues] == [(0, "ou"), (4, "CH"), (7, "E"), (9, "kk"), (10, "sil"), (11, "PP"), (13, "sil")]  # fmt: skip


@given(st.lists(st.tuples(st.sampled_from([*"pbtʃaɪˈː ,h̃?", "aɪ"]), st.integers(0, 2))), st.integers(0, 1))
def test_visemes_begin_at_zero_never_repeat_and_end_in_silence(timed, start):
    cues = visemes_of([phoneme for phoneme, _ in timed], np.cumsum([start, *(length for _, length in timed)]))
    assert cues[0].at == 0 and cues[-1].name == "sil" and {cue.name for cue in cues} <= set(VISEMES)
    assert all(a.at < b.at and a.name != b.name for a, b in pairwise(cues))


@given(st.integers(0, 9000), st.sampled_from([8000, 22_050, 48_000]), st.sampled_from([0, 0.02, 1]))
def test_a_guess_suits_a_piece_of_any_length(length, rate, level):
    audio = Audio(np.random.default_rng(length).uniform(-level, level, length).astype(np.float32), rate)
    cues = guess_visemes(audio)
    assert [cue.at for cue in cues[:1]] == [0] * bool(length)
    assert all(a.at < b.at < audio.seconds and a.name != b.name for a, b in pairwise(cues))
    assert all(cue.name == "sil" for cue in cues) or level


def test_a_guess_does_not_close_the_mouth_at_the_end_of_a_piece():
    vowel = 0.3 * np.sin(2 * np.pi * 800 * np.arange(960, dtype=np.float32) / 24_000)
    cues = guess_visemes(Audio(np.pad(vowel, (960, 0)), 24_000))
    assert [(cue.at, cue.name) for cue in cues] == [(0, "sil"), (0.04, "aa")]
