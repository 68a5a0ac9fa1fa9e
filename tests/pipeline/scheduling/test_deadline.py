import asyncio

from backchat.pipeline.scheduling.deadline import LEAD_SECONDS, Deadline, WorkPriority
from tests.support.virtual_time import in_virtual_time


@in_virtual_time
async def test_a_reply_goes_before_a_newer_one_until_it_has_audio_in_hand():
    playing = Deadline.now()
    await asyncio.sleep(0.3)
    playing.extend(1.0)
    newer = Deadline.now()
    assert playing.order < newer.order and playing.at == newer.at + 1
    playing.extend(LEAD_SECONDS)
    assert playing.order > newer.order


@in_virtual_time
async def test_the_stage_with_less_output_goes_first():
    llm, voice = Deadline.now(), Deadline.now()
    llm.extend(0.8)
    for _ in range(2):
        voice.extend(0.3)
        assert voice.order < llm.order
    voice.extend(0.3)
    assert llm.order < voice.order


@in_virtual_time
async def test_a_snapshot_is_promoted_but_not_extended():
    deadline = Deadline.now(WorkPriority.IDLE)
    snapshot, at = deadline.snapshot(), deadline.at
    deadline.extend(5)
    deadline.promote(WorkPriority.FOREGROUND)
    assert snapshot.order == (WorkPriority.FOREGROUND, at)
