"""Bounded channels between stages."""

import asyncio

from hypothesis import given, settings
from hypothesis import strategies as st

from backchat.pipeline.channel import Bound, Channel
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
