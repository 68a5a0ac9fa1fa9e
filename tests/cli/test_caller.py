"""The benchmark's caller."""

import asyncio

import numpy as np

from backchat.cli import caller


def test_interrupting_a_reply_that_has_not_sounded_yet_stops_it_at_once(monkeypatch):
    monkeypatch.setattr(caller, "REPLY_TIMEOUT_S", 0)

    class FlushingAgent:
        async def send(self, pcm):
            call.flush()

    call = caller.CallerConnection(FlushingAgent(), "pcm", seed=0)
    call.replies["queued"] = caller.ReceivedReply(call.clock - 1, audible=[call.clock + 60])
    result, _ = asyncio.run(call.take_turn({"clip": "stop.wav"}, np.zeros(caller.HOP), cut_short=False))
    assert result.stop_ms == 0
