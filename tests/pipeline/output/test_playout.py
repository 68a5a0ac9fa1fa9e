"""Playout: underruns and stopping."""

import asyncio

import numpy as np
import pytest

from backchat.audio_io.audio import Audio
from backchat.audio_io.devices import PlayQueue
from backchat.audio_io.files import VirtualLoudspeaker
from backchat.pipeline.output.playout import Playout
from backchat.pipeline.voice.speech import Speech
from tests.support.virtual_time import in_virtual_time


@in_virtual_time
async def test_running_dry_is_silence_that_is_counted_and_loses_nothing():
    played, reports = [], []
    playout = Playout(VirtualLoudspeaker(played.append, 1000), buffer_seconds=1)
    running = asyncio.create_task(playout.run(reports.append))
    ramp = np.linspace(0.1, 1, 900, dtype=np.float32)
    playout.hold(1)
    playout.play(1, 0)
    for burst in np.split(ramp, 3):
        await playout.write(1, Speech(Audio(burst, 1000)))
        await asyncio.sleep(0.4)
    playout.end(1)
    await asyncio.sleep(0.1)
    running.cancel()
    await asyncio.wait([running])
    heard = np.trim_zeros(np.concatenate(played))
    assert np.array_equal(heard[heard != 0], ramp)
    assert np.count_nonzero(heard == 0) == pytest.approx(200, abs=20)
    assert (reports[-1].finished, reports[-1].underruns, reports[-1].seconds) == (True, 2, 0.9)


def test_stopping_fades_out_and_counts_no_more_as_played():
    queue = PlayQueue()
    queue.append(np.ones(1000, np.float32))
    queue.take(200)
    queue.stop()
    assert np.abs(np.diff(queue.take(200), prepend=1)).max() < 0.01
    assert not queue.take(200).any()
    assert queue.taken == 200
