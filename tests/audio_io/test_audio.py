"""Resampling, files and echo cancellation."""

import asyncio
import io
from contextlib import closing

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from backchat import Audio, InputError
from backchat.audio_io import pcm
from backchat.audio_io.audio import Framer, Resampler, rms
from backchat.audio_io.echo import EchoFilter
from backchat.audio_io.files import AudioWriter, FileMicrophone, VirtualLoudspeaker
from backchat.audio_io.routing import Route
from backchat.config.settings import AudioSettings
from backchat.engines.turn.silero import Silero
from backchat.pipeline.output.line import play_line
from backchat.pipeline.voice.speech import Speech
from tests.support.room import impulse_response
from tests.support.virtual_time import in_virtual_time

RATES = st.sampled_from([8000, 16_000, 22_050, 44_100, 48_000])


def tone(rate, seconds=1.0):
    return np.float32(0.5 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate + 1))


@settings(max_examples=40)
@given(RATES, RATES, st.lists(st.integers(0, 4000)))
def test_resampling_in_pieces_equals_resampling_in_one_go(source, target, cuts):
    resampler, whole = Resampler(target), tone(source, 0.5)
    pieces = [resampler.convert(Audio(piece, source)) for piece in np.split(whole, sorted(cuts))]
    expected = Audio(whole, source).resampled(target).samples
    np.testing.assert_allclose(np.concatenate([*pieces, resampler.flush()]), expected, atol=1e-5)


@in_virtual_time
async def test_a_tone_delivered_late_is_played_without_clicks_or_loss():
    async def pieces():
        for index, piece in enumerate(np.split(tone(22_050), 50)):
            await asyncio.sleep(0.6 if index == 25 else 0.01)
            yield Speech(Audio(piece, 22_050))

    played = []
    await play_line(pieces(), VirtualLoudspeaker(played.append, 48_000), 4)
    heard = np.concatenate(played)
    assert np.count_nonzero(heard == 0) > 0.3 * 48_000
    np.testing.assert_allclose(
        heard[heard != 0], Audio(tone(22_050), 22_050).resampled(48_000).samples, atol=1e-5
    )


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype"),
    [
        ("a.wav", 8000, 1, "ULAW"),
        ("é b.WAV", 44_100, 2, "PCM_24"),
        ("a.wav", 96_000, 6, "FLOAT"),
        ("a.flac", 11_025, 2, None),
        ("a.ogg", 48_000, 1, None),
        ("a.mp3", 44_100, 2, None),
    ],
)
@in_virtual_time
async def test_any_file_is_heard_whole_in_mono_at_real_time_pace(tmp_path, name, rate, channels, subtype):
    soundfile.write(tmp_path / name, np.tile(tone(rate, 2.5)[:, None], channels), rate, subtype)
    heard = np.concatenate([audio.samples async for audio in FileMicrophone(tmp_path / name).listen()])
    assert asyncio.get_running_loop().time() == pytest.approx(len(tone(rate, 2.5)) / rate)
    assert rms(heard - tone(rate, 2.5)) < 0.02


def test_bad_files_are_refused_before_anything_is_overwritten(tmp_path):
    for name, content in [("notes.wav", b"not audio"), ("empty.wav", b""), ("bare.raw", bytes(100))]:
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InputError, match=f"cannot read .*{name}"):
            FileMicrophone(tmp_path / name)
    for name, message in [("a.txt", "audio format"), ("a", "audio format"), ("no/a.wav", "no folder")]:
        with pytest.raises(InputError, match=message):
            AudioWriter(tmp_path / name)
    soundfile.write(tmp_path / "q.wav", tone(8000), 8000)
    with pytest.raises(InputError, match="would be overwritten"):
        Route(AudioSettings(), tmp_path / "q.wav", tmp_path / "." / "q.wav", listen=True)
    assert soundfile.info(tmp_path / "q.wav").duration == 1


def filtered(echo, far, near):
    cleaned = []
    for at in range(0, len(far), 320):
        echo.played(Audio(far[at : at + 320], 16_000))
        cleaned.append(echo.clean(Audio(near[at : at + 320], 16_000)).samples)
    return np.concatenate(cleaned)


@pytest.mark.parametrize("head_start", [0, 0.6])
def test_the_loudspeakers_echo_is_taken_out_and_a_talker_is_not(recording, whisper, head_start):
    far = np.concatenate([np.zeros(5 * 16_000, np.float32), recording("0870"), recording("0920")])
    near = np.roll(far, 1280) * 10 ** (-15 / 20)
    talker = recording("0930")
    near[-len(talker) :] += talker
    echo = EchoFilter()
    echo.played(Audio(np.zeros(round(head_start * 16_000), np.float32), 16_000))
    cleaned = filtered(echo, far, near)
    assert "Dashwood" in whisper.read(near[80_000:200_000])
    assert whisper.read(cleaned[80_000:200_000]) == ""
    assert "might even have been" in whisper.read(cleaned[-len(talker) :])


async def test_no_syllable_of_the_first_reply_gets_through_while_the_canceller_learns_the_room(speak):
    far = np.pad(speak("Hello there. My name is Mira, and I keep this house."), (16_000, 8000))
    highest = []
    with closing(Silero()) as detector:
        for random in map(np.random.default_rng, range(10)):
            echo = np.convolve(far, impulse_response(random.uniform(0.02, 0.25), -9, random))[: len(far)]
            cleaned = filtered(EchoFilter(), far, np.float32(echo + random.normal(0, 0.001, len(far))))
            stream = detector.stream()
            highest.append(max([await stream.probability(frame) for frame in Framer(512).cut(cleaned)]))
    assert max(highest) < 0.5


def test_with_headphones_an_interruption_passes_untouched(recording):
    far = np.concatenate([np.zeros(16_000, np.float32), recording("0870")[:32_000]])
    near = np.float32(np.random.default_rng(0).normal(0, 0.002, len(far)))
    near[-3200:] += recording("0930")[8000:11_200]
    echo = EchoFilter()
    assert np.array_equal(filtered(echo, far, near)[-3200:], near[-3200:])


@pytest.mark.parametrize(("encoding", "subtype"), [("pcm16", "PCM_16"), ("mulaw", "ULAW"), ("alaw", "ALAW")])
def test_every_code_decodes_as_in_libsndfile_and_encodes_back(encoding, subtype):
    size = pcm.SAMPLE_BYTES[encoding]
    data = np.arange(256**size).astype(f"<u{size}").tobytes()
    raw = {"format": "RAW", "subtype": subtype, "endian": "LITTLE", "samplerate": 8000, "channels": 1}
    samples = pcm.decode(data, encoding)
    assert samples.dtype == np.float32
    assert np.array_equal(samples, soundfile.read(io.BytesIO(data), dtype="float32", **raw)[0])
    # Mu-law has a negative zero.
    assert pcm.encode(samples, encoding) == (data.replace(b"\x7f", b"\xff") if encoding == "mulaw" else data)


@given(st.lists(st.floats(width=32)), st.sampled_from(list(pcm.SAMPLE_BYTES)))
def test_any_float_is_encoded_near_its_clipped_value(values, encoding):
    samples = np.array(values, np.float32)
    clipped = np.where(np.isnan(samples), 0, samples.clip(-1, 1))
    error = np.abs(pcm.decode(pcm.encode(samples, encoding), encoding) - clipped)
    assert np.all(error <= (1 / 32768 if encoding == "pcm16" else np.abs(clipped) / 32 + 9 / 32768))


def test_half_a_sample_is_refused():
    with pytest.raises(InputError, match="3 bytes"):
        pcm.decode(b"abc", "pcm16")
