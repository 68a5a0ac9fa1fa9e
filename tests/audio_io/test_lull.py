"""In a still room audio comes in batches. None is lost, and nothing else waits for it."""

import asyncio
from contextlib import aclosing

import numpy as np
import pytest
import soundfile

from backchat import Audio
from backchat.audio_io import pcm
from backchat.audio_io.devices import PlayQueue
from backchat.audio_io.files import FILE_RATE, FileMicrophone, RestingLoudspeaker, VirtualLoudspeaker
from backchat.audio_io.lull import BATCH_SECONDS, STILL_SECONDS, Lull
from backchat.server.microphone import SocketMicrophone
from tests.support.virtual_time import in_virtual_time

BLOCK = FILE_RATE // 50


def room(seconds, level=0.001):
    return np.float32(np.random.default_rng(0).normal(0, level, round(seconds * FILE_RATE)))


def waits(samples):
    lull = Lull()
    return np.array([lull.lasts_through(block, 0.02) for block in samples.reshape(-1, BLOCK)])


def murmur_in_a_room():
    return np.concatenate([room(6.04), room(0.2, 0.003), room(2)])


@pytest.mark.parametrize("level", [0, 0.0001, 0.005])
def test_a_still_room_becomes_a_lull(level):
    waited = waits(room(6, level))
    assert not waited[: round(STILL_SECONDS * 50) - 1].any() and waited[-100:].all()


def test_a_loud_room_never_does():
    assert not waits(room(10, 0.02)).any()


def test_a_murmur_ends_a_lull_for_longer_than_a_turn_takes_to_end():
    waited = waits(murmur_in_a_room())
    assert waited[301] and not waited[302:].any()


def check_batches(heard, sent):
    """`heard` has each block with the time at which it came."""
    times = np.array([at for at, _ in heard])
    late = times - np.arange(1, len(heard) + 1) * 0.02
    np.testing.assert_allclose(np.concatenate([audio.samples for _, audio in heard]), sent, atol=1e-4)
    assert late.min() > -1e-6 and late.max() < BATCH_SECONDS + 1e-6
    assert len(set(times[200:300])) < 20
    assert late[302:].max() < 1e-6


@in_virtual_time
async def test_a_files_lull_comes_whole_in_batches_and_a_murmur_on_time(tmp_path):
    soundfile.write(tmp_path / "in.wav", sent := murmur_in_a_room(), FILE_RATE)
    clock = asyncio.get_running_loop().time
    check_batches(
        [(clock(), a) async for a in FileMicrophone(tmp_path / "in.wav", rests=True).listen()], sent
    )


async def stream_into(microphone, samples):
    for block in samples.reshape(-1, BLOCK):
        await asyncio.sleep(0.02)
        microphone.feed(pcm.encode(block, "pcm16"))


async def listen_to(microphone, heard):
    async with aclosing(microphone.listen()) as stream:
        async for item in stream:
            if isinstance(item, Audio):
                heard.append((asyncio.get_running_loop().time(), item))


@in_virtual_time
async def test_a_sockets_lull_comes_whole_in_batches_and_a_murmur_on_time():
    microphone, heard = SocketMicrophone("1", asyncio.get_running_loop().time, 60, 4), []
    listening = asyncio.create_task(listen_to(microphone, heard))
    await stream_into(microphone, sent := murmur_in_a_room())
    await asyncio.sleep(0.001)
    listening.cancel()
    check_batches(heard, sent)


@pytest.mark.parametrize("by_command", [True, False])
@in_virtual_time
async def test_held_audio_is_heard_at_once_before_a_command_and_soon_if_no_more_comes(by_command):
    clock = asyncio.get_running_loop().time
    microphone, heard = SocketMicrophone("1", clock, 60, 4), []
    listening = asyncio.create_task(listen_to(microphone, heard))
    await stream_into(microphone, room(5))
    assert not microphone.is_drained
    if by_command:
        await microphone.mark(None, flush=False).wait()
        assert clock() == pytest.approx(5)
    else:
        await asyncio.sleep(BATCH_SECONDS + 0.001)
    assert microphone.is_drained and len(heard) == 250
    listening.cancel()


@in_virtual_time
async def test_a_resting_loudspeaker_plays_the_same_at_the_same_times_in_fewer_steps():
    played = {VirtualLoudspeaker: [], RestingLoudspeaker: []}
    loudspeakers = [kind(blocks.append) for kind, blocks in played.items()]
    running = [asyncio.create_task(loudspeaker.run()) for loudspeaker in loudspeakers]
    await asyncio.sleep(0.005)
    for pause in (1.3, 0, 0.02, 0.04, 2.0):
        await asyncio.sleep(pause)
        for loudspeaker in loudspeakers:
            loudspeaker.queue = PlayQueue()
        await asyncio.sleep(0.06)  # the voice is late
        for loudspeaker in loudspeakers:
            loudspeaker.queue.append(room(1, 0.1))
        await asyncio.sleep(0.2)
        for loudspeaker in loudspeakers:
            loudspeaker.queue.stop()
    await asyncio.sleep(0.3)
    for task in running:
        task.cancel()
    await asyncio.wait(running)
    steady, resting = played.values()
    assert np.array_equal(np.concatenate(resting), np.concatenate(steady))
    assert len(resting) < len(steady) / 2
