"""The resampler between a sound card and the echo canceller."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backchat import Audio
from backchat.audio_io.audio import rms, silence
from backchat.audio_io.echo import EchoFilter
from backchat.audio_io.polyphase import PolyphaseResampler

RATES = [8000, 11_025, 22_050, 44_100, 48_000, 192_000]


def tone(hertz, rate):
    return np.float32(np.sin(2 * np.pi * hertz * np.arange(rate // 2) / rate))


@settings(max_examples=30)
@given(st.sampled_from(RATES), st.lists(st.integers(0, 4000)))
def test_pieces_give_the_same_as_one_go(rate, cuts):
    whole, resampler = tone(440, rate), PolyphaseResampler(rate, 16_000)
    whole[1000:3000] = 0
    pieces = [resampler.convert(piece) for piece in np.split(whole, sorted(cuts))]
    np.testing.assert_allclose(
        np.concatenate(pieces), PolyphaseResampler(rate, 16_000).convert(whole), atol=1e-5
    )


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize("hertz", [100, 2500])
def test_a_tone_comes_out_clean_and_at_its_level(rate, hertz):
    heard = PolyphaseResampler(rate, 16_000).convert(tone(hertz, rate))[800:7200]
    levels = np.abs(np.fft.rfft(np.float64(heard))) / 3200
    wanted = round(hertz * 0.4)
    assert levels[wanted] == pytest.approx(1, abs=0.001)
    assert np.delete(levels, wanted).max() < 1e-4


@pytest.mark.parametrize("rate", [22_050, 44_100, 48_000])
@pytest.mark.parametrize("hertz", [8100, 10_000])
def test_what_is_too_high_to_keep_does_not_fold_back(rate, hertz):
    assert rms(PolyphaseResampler(rate, 16_000).convert(tone(hertz, rate))[800:]) < 1e-4


@pytest.mark.parametrize("rate", [16_000, 44_100, 48_000])
def test_a_click_leaves_the_echo_filter_with_the_block_that_it_came_in(rate):
    echo, block = EchoFilter(), silence(rate // 50)
    block[-rate // 500] = 1
    for _ in range(20):
        echo.played(Audio(silence(len(block)), rate))
        cleaned = echo.clean(Audio(block, rate)).samples
        assert len(cleaned) == 320 and cleaned.argmax() > 280
