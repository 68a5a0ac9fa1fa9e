"""The compute scheduler and its workers, on real threads and a clock that only the test moves."""

import asyncio
import threading
from contextlib import closing

import pytest

from backchat.pipeline.scheduling.deadline import URGENT_SECONDS, Deadline, WorkPriority
from backchat.pipeline.scheduling.scheduler import HANDOFF_SECONDS, ComputeScheduler
from backchat.pipeline.scheduling.worker import MAX_RESTARTS, Preempted, PreemptibleCall, Worker

FOREGROUND, BACKGROUND = WorkPriority.FOREGROUND, WorkPriority.BACKGROUND
NOT_URGENT = URGENT_SECONDS + 1


class Clock:
    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now

    def due_in(self, seconds, priority=FOREGROUND):
        return Deadline(self.now + seconds, priority)


@pytest.fixture
def clock():
    return Clock()


async def until_queued(compute, count):
    """Returns once the scheduler has seen `count` calls and given them no slot."""
    async with asyncio.timeout(30):
        while compute.queue_length < count:
            await asyncio.sleep(0.001)


async def finished(future):
    async with asyncio.timeout(30):
        return await asyncio.wrap_future(future)


async def test_work_runs_one_at_a_time_by_deadline_and_cancelled_work_never_runs(clock):
    compute, order, release, busy = ComputeScheduler(1, clock=clock), [], threading.Event(), threading.Event()
    first, second, third = (Worker(name, compute) for name in "abc")
    blocker = asyncio.create_task(first.run(lambda: (busy.set(), release.wait()), Deadline(0)))
    await asyncio.to_thread(busy.wait)
    jobs = {
        deadline: asyncio.create_task(worker.run(lambda d=deadline: order.append(d), Deadline(deadline)))
        for worker, deadline in [(second, 9), (third, 5), (second, 2), (third, 7)]
    }
    await until_queued(compute, 2)
    cancelled = jobs.pop(7)
    cancelled.cancel()
    await asyncio.wait([cancelled])
    assert order == []
    release.set()
    await asyncio.gather(blocker, *jobs.values())
    for worker in (first, second, third):
        worker.close()
    assert order == [2, 5, 9]


async def test_background_work_stays_out_of_a_foreground_streams_gaps_but_is_not_starved(clock):
    compute, order = ComputeScheduler(1, reserve_seconds=600, max_wait_seconds=3, clock=clock), []
    with closing(Worker("a", compute)) as front, closing(Worker("b", compute)) as back:
        await front.run(lambda: order.append("llm"), clock.due_in(0))
        chatter = back.post(lambda: order.append("chatter"), Deadline(0, BACKGROUND))
        await until_queued(compute, 1)
        clock.now += 2.9
        await front.run(lambda: order.append("voice"), clock.due_in(0))
        assert order == ["llm", "voice"]
        clock.now += 0.2
        await finished(chatter)
    assert order == ["llm", "voice", "chatter"]


@pytest.mark.parametrize("release", ["it falls due", "the handoff is over"])
async def test_a_stream_with_buffered_audio_stays_out_of_the_gaps_of_one_that_is_overdue(clock, release):
    compute, order = ComputeScheduler(1, reserve_seconds=600, max_wait_seconds=600, clock=clock), []
    with closing(Worker("a", compute)) as late, closing(Worker("b", compute)) as early:
        await late.run(lambda: order.append("recogniser"), clock.due_in(0))
        buffered = clock.due_in(600)
        clause = early.post(lambda: order.append("later clause"), buffered)
        await until_queued(compute, 1)
        await late.run(lambda: order.append("llm"), clock.due_in(0))
        if release == "it falls due":
            buffered.at = 0
        else:
            late.close()  # its slot has been released by now
            clock.now += 2 * HANDOFF_SECONDS
        await finished(clause)
    assert order == ["recogniser", "llm", "later clause"]


@pytest.mark.parametrize(
    ("slots", "buffered", "elapsed"),
    [(2, 0, 0), (1, 0, 0.06), (1, NOT_URGENT, 0)],
    ids=["one slot only", "briefly", "for an urgent stream only"],
)
async def test_a_reservation_is_limited(clock, slots, buffered, elapsed):
    compute = ComputeScheduler(slots, reserve_seconds=0.05, clock=clock)
    with compute.admit(lambda: clock.due_in(buffered)):
        pass
    clock.now += elapsed
    worker = Worker("a", compute)
    assert await finished(worker.post(lambda: "ran", Deadline(0, BACKGROUND))) == "ran"
    worker.close()


def test_the_longest_running_call_is_measured_until_it_ends(clock):
    with ComputeScheduler(clock=clock).admit(lambda: clock.due_in(0)):
        clock.now += 5000
        assert ComputeScheduler.longest_call() == 5000
    assert ComputeScheduler.longest_call() < 5000


class LongCall:
    """Runs until it is preempted or the test calls `finish`."""

    def __init__(self):
        self.began, self.endings = threading.Semaphore(0), []

    def prepare(self):
        stopped, over = threading.Event(), threading.Event()
        self.finish = over.set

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
async def test_a_background_call_is_preempted_a_few_times_and_is_then_finished(clock, same_model):
    compute, call = ComputeScheduler(1, reserve_seconds=0, clock=clock), LongCall()
    with closing(Worker("a", compute)) as back, closing(Worker("b", compute)) as other:
        front = back if same_model else other
        chatter = asyncio.create_task(back.run_preemptible(call.prepare, Deadline(0, BACKGROUND)))
        for _ in range(MAX_RESTARTS):
            await call.begins()
            await front.run(int, clock.due_in(0))
        await call.begins()
        waiting = front.post(int, clock.due_in(0))  # on the same worker, `post` itself preempts
        await until_queued(compute, 0 if same_model else 1)
        call.finish()
        await asyncio.gather(chatter, finished(waiting))
    assert call.endings == ["stopped"] * MAX_RESTARTS + ["whole"]


@pytest.mark.parametrize(
    ("running", "arriving", "buffered"),
    [(FOREGROUND, FOREGROUND, 0), (BACKGROUND, BACKGROUND, 0), (BACKGROUND, FOREGROUND, NOT_URGENT)],
)
async def test_only_an_urgent_call_of_a_higher_priority_preempts(clock, running, arriving, buffered):
    compute, call = ComputeScheduler(1, reserve_seconds=0, clock=clock), LongCall()
    with closing(Worker("a", compute)) as first, closing(Worker("b", compute)) as second:
        task = asyncio.create_task(first.run_preemptible(call.prepare, clock.due_in(0, running)))
        await call.begins()
        waiting = [worker.post(int, clock.due_in(buffered, arriving)) for worker in (first, second)]
        await until_queued(compute, 1)
        call.finish()
        await asyncio.gather(task, *map(finished, waiting))
    assert call.endings == ["whole"]


async def test_a_cancelled_call_is_stopped_and_not_restarted(clock):
    call = LongCall()
    with closing(Worker("a", ComputeScheduler(1, clock=clock))) as worker:
        task = asyncio.create_task(worker.run_preemptible(call.prepare, clock.due_in(0)))
        await call.begins()
        task.cancel()
        await worker.run(int, clock.due_in(0))
    assert call.endings == ["stopped"]
