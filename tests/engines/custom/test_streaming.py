"""A custom recogniser with `open_stream`, in whole conversations and in virtual time."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from backchat import InputError, events, load_settings
from backchat.engines.custom.recogniser import FINISH_SECONDS, adapt_recogniser
from tests.support.fakes import phone, words_in
from tests.support.virtual_time import in_virtual_time

QUESTION = "How far is the old mill?"


class Stream:
    def __init__(self, delay):
        self.delay = delay
        self.pieces = []
        self.calls_running = 0

    async def feed(self, audio):
        assert audio.rate == 16_000 and len(audio.samples) and not self.calls_running
        self.pieces.append(audio.samples)
        self.calls_running += 1
        try:
            await asyncio.sleep(self.delay)
        finally:
            self.calls_running -= 1
        return words_in(np.concatenate(self.pieces))


class FlushingStream(Stream):
    async def feed(self, audio, flush):
        """Like a real one, it is a word behind until it is flushed."""
        text = await super().feed(audio)
        return text if flush else text.rpartition(" ")[0]


class Engine:
    def __init__(self, make_stream=None):
        self.make_stream = make_stream
        self.streams, self.hints, self.clips = [], [], []

    async def transcribe(self, audio):
        self.clips.append(audio.samples)
        return words_in(audio.samples)

    async def open_stream(self, hints):
        self.hints.append(hints)
        self.streams.append(self.make_stream())
        return self.streams[-1]


def adapted(engine):
    return adapt_recogniser(engine, "the recogniser X", load_settings(), pytest.fail)


@in_virtual_time
async def test_a_stream_gives_the_captions_and_transcribe_gives_the_turn():
    engine = Engine(lambda: Stream(0.05))
    async with phone(overrides={"asr.hints": ["Tam"]}, recogniser=adapted(engine)) as call:
        await call.ask(QUESTION)
        await call.ask("And the inn?")
    assert call.turns == [QUESTION, "And the inn?"] and call.captions[:2] == ["How", "How far"]
    assert engine.hints == [("Tam",)] * 2 and len(engine.clips) == 2
    fed = np.concatenate(engine.streams[0].pieces)
    assert np.array_equal(fed, engine.clips[0][: len(fed)])


@pytest.mark.parametrize("delay", [0.05, 0.2, 0.3, 0.45])
@in_virtual_time
async def test_a_stream_that_can_flush_gives_the_turn_too_and_goes_on_after_a_pause(delay):
    engine = Engine(lambda: FlushingStream(delay))
    async with phone(recogniser=adapted(engine)) as call:
        await call.say("How far is the")
        await asyncio.sleep(0.3)
        await call.ask("old mill from here?")
    assert (call.turns, engine.clips, len(engine.streams)) == (["How far is the old mill from here?"], [], 1)
    assert not call.all(events.Notice)


@in_virtual_time
async def test_a_stream_that_hangs_is_cancelled_and_transcribe_takes_over():
    engine = Engine(lambda: FlushingStream(1e6))
    async with phone(recogniser=adapted(engine)) as call:
        await call.ask(QUESTION)
        assert engine.streams[0].calls_running == 0
    assert call.turns == [QUESTION]
    assert call.all(events.ReplyStarted)[0].delay.recogniser < FINISH_SECONDS + 0.05


async def give_nothing(audio, flush):
    return None


async def fail(audio, flush):
    raise RuntimeError("out of order")


@pytest.mark.parametrize(
    ("make_stream", "reason"),
    [
        (lambda: 1 / 0, "the recogniser X failed: ZeroDivisionError"),
        (object, "the stream of the recogniser X has no feed method"),
        (lambda: SimpleNamespace(feed=lambda audio: ""), "it needs `async def feed(self, audio)`"),
        (lambda: SimpleNamespace(feed=give_nothing), "gave NoneType, and should give str"),
        (
            lambda: SimpleNamespace(feed=fail),
            "the stream of the recogniser X failed: RuntimeError: out of order",
        ),
    ],
)
@in_virtual_time
async def test_a_faulty_stream_is_named_once_and_costs_no_turn(make_stream, reason):
    async with phone(recogniser=adapted(Engine(make_stream))) as call:
        await call.ask(QUESTION)
        await call.ask(QUESTION)
    [notice] = call.all(events.Notice)
    assert reason in notice.message and call.turns == [QUESTION] * 2


async def take_nothing():
    pass


@pytest.mark.parametrize(
    ("open_stream", "reason"),
    [
        (lambda hints: None, "needs `async def open_stream"),
        (take_nothing, r"open_stream\(hints\) cannot be called"),
    ],
)
def test_an_open_stream_of_the_wrong_shape_is_refused_at_once(open_stream, reason):
    with pytest.raises(InputError, match=reason):
        adapted(SimpleNamespace(transcribe=Engine().transcribe, open_stream=open_stream))


@in_virtual_time
async def test_with_only_transcribe_it_is_called_once_and_there_are_no_captions():
    engine = Engine()
    async with phone(recogniser=adapted(SimpleNamespace(transcribe=engine.transcribe))) as call:
        await call.ask(QUESTION)
    assert (call.turns, call.captions, len(engine.clips)) == ([QUESTION], [], 1)
