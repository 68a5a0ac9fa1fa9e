"""Streaming through the real SNAC architecture, from scripted frames."""

import asyncio
import json
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from snac import SNAC

from backchat import InputError
from backchat.engines.tts.orpheus.snac import Snac, Window
from backchat.engines.tts.orpheus.voice import LEAD_IN, OrpheusVoice, _without_leading_silence
from backchat.pipeline.output.line import speaking
from backchat.pipeline.scheduling.deadline import Deadline
from backchat.pipeline.scheduling.scheduler import ComputeScheduler
from backchat.pipeline.scheduling.watchdog import Watchdog
from tests.support import tiny_models
from tests.support.virtual_time import in_virtual_time


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its weights are scaled up, so that a frame's far neighbours matter as much as they can."""
    folder = tiny_models.write_snac(tmp_path_factory.mktemp("snac"))
    state = torch.load(folder / "pytorch_model.bin")
    torch.save(
        {k: v * 1.5 if k.endswith("original0") else v for k, v in state.items()}, folder / "pytorch_model.bin"
    )
    return folder


@pytest.fixture(scope="module")
def codec(folder):
    with closing(Snac(folder, "cpu", 2, ComputeScheduler())) as codec:
        yield codec


def random_frames(count, seed=0):
    return [tuple(frame) for frame in np.random.default_rng(seed).integers(0, 4096, (count, 7)).tolist()]


def whole_decode(folder, frames):
    levels = [[f[0] for f in frames], [c for f in frames for c in (f[1], f[4])], [c for f in frames for c in (f[2], f[3], f[5], f[6])]]  # fmt: skip
    with torch.no_grad():
        return (
            SNAC.from_pretrained(str(folder))
            .decode([torch.tensor([level]) for level in levels])[0, 0]
            .numpy()
        )


class TimedText:
    """Stands in for the backbone and for the decoder's thread, so that virtual time can pass."""

    def __init__(self, codec, frames, speed):
        self._codec, self._frames, self._speed = codec, frames, speed
        self.windows = []

    def parts(self, text):
        return text.split("|")

    async def frames(self, text, deadline):
        for frame in self._frames:
            await asyncio.sleep(2048 / 24_000 / self._speed)
            yield frame

    async def decode(self, window, deadline):
        self.windows.append(len(window.frames) - window.before - window.after)
        return self._codec.decode_all([window])[0]


async def speak(codec, frames, speed, text="Hello.", notify=print):
    script = TimedText(codec, frames, speed)
    async with speaking(OrpheusVoice(script, script, notify), text) as speech:
        return [(asyncio.get_running_loop().time(), piece) async for piece in speech], script.windows


@settings(max_examples=15)
@given(st.integers(1, 70), st.sampled_from([0.5, 1.2, 3, 100]))
@in_virtual_time
async def test_streamed_audio_equals_a_whole_decode(folder, codec, count, speed):
    frames = random_frames(count)
    pieces, _ = await speak(codec, frames, speed)
    expected = whole_decode(folder, frames)
    assert expected.std() > 0.02
    np.testing.assert_allclose(
        np.concatenate([piece.audio.samples for _, piece in pieces]), expected, atol=1e-4
    )


@pytest.mark.parametrize("speed", [1.1, 2, 6])
@in_virtual_time
async def test_the_first_window_is_short_and_later_ones_grow_without_running_dry(codec, speed):
    pieces, windows = await speak(codec, random_frames(120), speed)
    assert windows[0] == 1 and max(windows) >= (4 if speed == 1.1 else 16)
    assert [piece.text for _, piece in pieces] == ["Hello."] + [""] * (len(pieces) - 1)
    runs_dry = pieces[0][0] + np.cumsum([piece.audio.seconds for _, piece in pieces])
    assert all(arrival <= due for (arrival, _), due in zip(pieces[1:], runs_dry, strict=False))


@in_virtual_time
async def test_a_slow_machine_gets_one_notice_and_whole_clauses(codec):
    notices = []
    pieces, _ = await speak(codec, random_frames(40), 0.5, "One. Two. Three.", notices.append)
    assert [(piece.text, len(piece.audio.samples)) for _, piece in pieces] == [
        (t, 40 * 2048) for t in ("One.", "Two.", "Three.")
    ]
    assert len(notices) == 1 and "0.50 times real time" in notices[0]


@in_virtual_time
async def test_gathering_a_clause_for_longer_than_the_timeout_is_no_hang(codec):
    async with Watchdog("the voice", 30):
        [(arrival, _)], _ = await speak(codec, random_frames(40), 0.08)
    assert arrival > 40


@in_virtual_time
async def test_the_next_sentence_is_written_while_this_one_plays(codec):
    pieces, _ = await speak(codec, random_frames(30), 3, "One. Two.")
    assert next(at for at, piece in pieces if piece.text == "Two.") < 30 * 2048 / 24_000


@pytest.mark.parametrize(
    ("quiet", "loud", "kept"),
    [(5, 3, 3 * 2048 + LEAD_IN), (0, 3, 3 * 2048), (4, 0, 4 * 2048), (20, 2, 22 * 2048)],
)
async def test_leading_noise_is_trimmed_but_a_whisper_is_kept(quiet, loud, kept):
    async def pieces():
        for level in [0.006] * quiet + [0.05] * loud:
            yield np.full(2048, level, np.float32)

    assert sum([len(piece) async for piece in _without_leading_silence(pieces())]) == kept


async def test_streams_are_decoded_in_one_batch_with_the_same_result(codec, monkeypatch):
    windows = [Window(random_frames(8, seed), 3, 3) for seed in range(4)] + [Window(random_frames(4), 0, 3)]
    alone, batches, decode = [codec.decode_all([window])[0] for window in windows], [], codec._decode
    monkeypatch.setattr(
        codec, "_decode", lambda batch, *shape: batches.append(len(batch)) or decode(batch, *shape)
    )
    together = await asyncio.gather(*(codec.decode(window, Deadline(0)) for window in windows))
    assert batches == [4, 1]
    np.testing.assert_allclose(np.concatenate(together), np.concatenate(alone), atol=1e-4)


def test_the_published_shape_with_noise_loads_and_another_is_refused(tmp_path):
    folder = tiny_models.write_snac(tmp_path, tiny_models.SNAC_CONFIG)
    with closing(Snac(folder, "cpu", 2, ComputeScheduler())) as codec:
        assert codec.decode_all([Window(random_frames(3), 0, 0)])[0].shape == (3 * 2048,)
    (folder / "config.json").write_text(json.dumps(tiny_models.SNAC_CONFIG | {"sampling_rate": 44_100}))
    with pytest.raises(InputError, match="tts.codec: .* sampling_rate is 44100"):
        Snac(folder, "cpu", 2, ComputeScheduler())
