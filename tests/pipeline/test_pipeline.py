"""Channels, the graph, the gate and playout."""

import asyncio
import dataclasses
import itertools
import threading
import time
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backchat import events
from backchat.audio_io.audio import Audio
from backchat.audio_io.devices import PlayQueue
from backchat.audio_io.files import VirtualLoudspeaker
from backchat.pipeline.channel import Bound, Channel
from backchat.pipeline.graph import open_graph
from backchat.pipeline.output.playout import Playout
from backchat.pipeline.scheduling.deadline import Deadline, WorkPriority
from backchat.pipeline.scheduling.scheduler import ComputeScheduler
from backchat.pipeline.scheduling.worker import MAX_RESTARTS, Preempted, PreemptibleCall, Worker
from backchat.pipeline.voice.speech import Speech
from tests.support import fakes
from tests.support.virtual_time import in_virtual_time


@settings(max_examples=30)
@given(st.lists(st.integers(1, 9)), st.integers(1, 20))
@in_virtual_time
async def test_a_channel_keeps_order_and_passes_its_bound_by_less_than_one_item(weights, limit):
    channel, sent, received = Channel(Bound(limit, lambda weight: weight)), [], []

    async def send():
        for weight in weights:
            await channel.send(weight)
            sent.append(weight)
            assert sum(sent) - sum(received) < limit + weight
        channel.close()

    sending = asyncio.create_task(send())
    async for weight in channel:
        received.append(weight)
        await asyncio.sleep(1)
    await sending
    assert received == weights


async def test_a_sender_that_cannot_wait_pushes_the_oldest_out():
    channel = Channel(Bound(2))
    for item in range(5):
        channel.push(item)
    channel.close()
    assert [item async for item in channel] == [3, 4]


@pytest.mark.parametrize("ending", ["stops early", "fails"])
@in_virtual_time
async def test_a_stage_that_ends_takes_the_stages_before_it_along(ending):
    closed = []

    async def endless():
        try:
            for number in itertools.count():
                yield number
        finally:
            closed.append(True)

    async def first_only(numbers):
        yield await anext(numbers)
        if ending == "fails":
            raise ValueError

    received, failed = [], False
    try:
        async with open_graph() as graph:
            async for number in graph.source(endless()).through(first_only):
                received.append(number)
    except* ValueError:
        failed = True
    assert (closed, failed) == ([True], ending == "fails")
    assert failed or received == [0]
    assert asyncio.all_tasks() == {asyncio.current_task()}


@in_virtual_time
async def test_a_stalled_loudspeaker_stalls_the_llm_and_then_every_sample_plays_once():
    def sentence(number):
        return f"This is number {number}."

    def endless(_):
        return (f"{word} " for number in itertools.count() for word in sentence(number).split())

    async with fakes.phone(endless) as call:
        call.conversation.say("Count.")
        await call.until(events.ReplyStarted)
        queue = call.loudspeaker.queue
        queue.take = lambda count: np.zeros(0, np.float32)
        await asyncio.sleep(20)
        written = call.llm.words_written
        await asyncio.sleep(60)
        # Each channel is full and its sender holds one more: three carry clauses, and two carry words.
        in_output, at_output, in_channels, in_splitter = 16, 4, 3 * (1 + 1) * 4 + 2 * (8 + 1), 1
        assert call.llm.words_written == written <= in_output + at_output + in_channels + in_splitter
        assert queue.appended - queue.taken <= (4 + 4 * fakes.WORD_SECONDS) * fakes.RATE

        del queue.take
        await asyncio.sleep(60)
    played = np.trim_zeros(np.concatenate(call.played))
    expected = fakes.sound_of(" ".join(map(sentence, range(60))))
    assert len(played) > 59 * fakes.RATE
    assert np.array_equal(played, expected[: len(played)])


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


@in_virtual_time
async def test_users_plug_in_stages_for_text_and_speech():
    async def pirate(clauses):
        async for clause in clauses:
            yield clause.replace("my", "me")

    async def inverted(pieces):
        async for piece in pieces:
            yield dataclasses.replace(piece, audio=Audio(-piece.audio.samples, piece.audio.rate))

    async with fakes.phone("Take my hat.", text_stages=[pirate], speech_stages=[inverted]) as call:
        done = await call.ask("Well then?")
    assert done.text == done.heard == fakes.words_in(-np.concatenate(call.played)) == "Take me hat."


async def test_work_runs_one_at_a_time_by_deadline_and_cancelled_work_never_runs():
    compute, order, release, busy = ComputeScheduler(1), [], threading.Event(), threading.Event()
    first, second, third = (Worker(name, compute) for name in "abc")
    blocker = asyncio.create_task(first.run(lambda: (busy.set(), release.wait()), Deadline(0)))
    await asyncio.to_thread(busy.wait)
    jobs = {
        deadline: asyncio.create_task(worker.run(lambda d=deadline: order.append(d), Deadline(deadline)))
        for worker, deadline in [(second, 9), (third, 5), (second, 2), (third, 7)]
    }
    while len(compute._waiting) < 2 or len(second._jobs + third._jobs) < 4:
        await asyncio.sleep(0.01)
    jobs.pop(7).cancel()
    await asyncio.sleep(0.01)
    assert order == []
    release.set()
    await asyncio.gather(blocker, *jobs.values())
    for worker in (first, second, third):
        worker.close()
    assert order[:2] == [2, 5] and order[2:] == [9]


async def test_background_work_stays_out_of_a_foreground_streams_gaps_but_not_for_ever():
    compute, order = ComputeScheduler(1, linger=600, patience=600), []
    with closing(Worker("a", compute)) as front, closing(Worker("b", compute)) as back:
        await front.run(lambda: order.append("llm"), Deadline.now())
        chatter = back.post(lambda: order.append("chatter"), Deadline(0, WorkPriority.BACKGROUND))
        await asyncio.sleep(0.05)
        await front.run(lambda: order.append("voice"), Deadline.now())
        compute._patience = 0
        await asyncio.wrap_future(chatter)
    assert order == ["llm", "voice", "chatter"]


async def test_a_stream_with_speech_in_hand_stays_out_of_the_gaps_of_one_that_is_overdue(monkeypatch):
    monkeypatch.setattr("backchat.pipeline.scheduling.scheduler.HANDOVER_SECONDS", 600)
    compute, order = ComputeScheduler(1, linger=600, patience=600), []
    with closing(Worker("a", compute)) as late, closing(Worker("b", compute)) as early:
        await late.run(lambda: order.append("recogniser"), Deadline.now())
        in_hand = Deadline(time.monotonic() + 600)
        clause = early.post(lambda: order.append("later clause"), in_hand)
        await asyncio.sleep(0.05)
        await late.run(lambda: order.append("llm"), Deadline.now())
        in_hand.at = 0
        await asyncio.wrap_future(clause)
    assert order == ["recogniser", "llm", "later clause"]


@pytest.mark.parametrize(("places", "linger", "in_hand"), [(2, 600, 0), (1, 0.02, 0), (1, 600, 600)])
async def test_only_one_place_is_kept_briefly_and_for_a_stream_in_need(places, linger, in_hand):
    with closing(Worker("a", ComputeScheduler(places, linger, patience=20))) as worker:
        await worker.run(int, Deadline(time.monotonic() + in_hand))
        async with asyncio.timeout(10):
            await worker.run(int, Deadline(0, WorkPriority.BACKGROUND))


class LongCall:
    """Runs until it is stopped or let go."""

    def __init__(self):
        self.began, self.endings = threading.Semaphore(0), []

    def prefill(self):
        stopped, over = threading.Event(), threading.Event()
        self.evict = over.set

        def work():
            self.began.release()
            over.wait(20)
            self.endings.append("stopped" if stopped.is_set() else "whole")
            if stopped.is_set():
                raise Preempted

        return PreemptibleCall(work, lambda: (stopped.set(), over.set()))

    async def begins(self):
        assert await asyncio.to_thread(self.began.acquire, timeout=10)


@pytest.mark.parametrize("same_model", [True, False])
async def test_a_background_call_gives_way_a_few_times_and_is_then_finished(same_model):
    compute, call = ComputeScheduler(1, linger=0), LongCall()
    with closing(Worker("a", compute)) as back, closing(Worker("b", compute)) as other:
        front = back if same_model else other
        chatter = asyncio.create_task(
            back.run_preemptible(call.prefill, Deadline(0, WorkPriority.BACKGROUND))
        )
        for _ in range(MAX_RESTARTS):
            await call.begins()
            await front.run(int, Deadline.now())
        await call.begins()
        waiting = front.post(int, Deadline.now())
        await asyncio.sleep(0.05)
        call.evict()
        await asyncio.gather(chatter, asyncio.wrap_future(waiting))
    assert call.endings == ["stopped"] * MAX_RESTARTS + ["whole"]


@pytest.mark.parametrize(
    ("running", "arriving", "in_hand"),
    [
        (WorkPriority.FOREGROUND, WorkPriority.FOREGROUND, 0),
        (WorkPriority.BACKGROUND, WorkPriority.BACKGROUND, 0),
        (WorkPriority.BACKGROUND, WorkPriority.FOREGROUND, 600),
    ],
)
async def test_a_call_gives_way_only_to_a_pressing_one_of_an_earlier_rank(running, arriving, in_hand):
    compute, call = ComputeScheduler(1, linger=0), LongCall()
    with closing(Worker("a", compute)) as first, closing(Worker("b", compute)) as second:
        task = asyncio.create_task(first.run_preemptible(call.prefill, Deadline.now(running)))
        await call.begins()
        deadline = Deadline(time.monotonic() + in_hand, arriving)
        waiting = [asyncio.wrap_future(worker.post(int, deadline)) for worker in (first, second)]
        await asyncio.sleep(0.05)
        call.evict()
        await asyncio.gather(task, *waiting)
    assert call.endings == ["whole"]


async def test_a_cancelled_call_is_broken_off_and_not_begun_again():
    call = LongCall()
    with closing(Worker("a", ComputeScheduler(1))) as worker:
        task = asyncio.create_task(worker.run_preemptible(call.prefill, Deadline.now()))
        await call.begins()
        task.cancel()
        await worker.run(int, Deadline.now())
    assert call.endings == ["stopped"]
