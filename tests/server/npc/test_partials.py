"""`user.partial` on `/v1/npc`, on fake models."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from backchat.server.outbox import Outbox
from tests.support.fakes import StreamingRecogniser, sound_of
from tests.support.serving import fake_server, game
from tests.support.virtual_time import in_virtual_time


async def listen(player, stream=1, /, **fields):
    await player.send("player.listen", npc="smith", stream=stream, sample_rate=16_000, **fields)


@in_virtual_time
async def test_two_players_who_speak_at_once_each_get_their_own_captions():
    lines = {"Ann": "Can you mend my sword?", "Bo": "Where is the old mill?"}
    async with fake_server(recogniser=StreamingRecogniser()) as served, game(served.url) as player:
        await player.open(name="Smith")
        for stream, name in enumerate(lines):
            await listen(player, stream, player=name, id=stream)
        await asyncio.gather(
            *(player.speak(n, sound_of(line), quiet=1) for n, line in enumerate(lines.values()))
        )
    for stream, (name, line) in enumerate(lines.items()):
        partials = [message for message in player.all("user.partial") if message["player"] == name]
        assert {(message["npc"], message["id"]) for message in partials} == {("smith", stream)}
        assert len(partials) >= 4 and all(line.startswith(message["text"]) for message in partials)


@pytest.mark.parametrize(
    ("kind", "fields"), [("player.leave", {"stream": 1}), ("npc.close", {"npc": "smith"})]
)
@in_virtual_time
async def test_closing_during_a_partial_cancels_it_and_the_session_goes_on(kind, fields):
    recogniser = StreamingRecogniser(partial_delay=2)
    async with fake_server(recogniser=recogniser) as served, game(served.url) as player:
        await player.open()
        await listen(player)
        await player.speak(1, sound_of("Never mind that"))
        assert recogniser.partials_running == 1
        await player.send(kind, **fields)
        await player.next("user.speaking", speaking=False)
        await asyncio.sleep(0.01)
        assert recogniser.partials_running == 0
        recogniser.partial_delay = 0.05
        await player.open()
        await listen(player)
        await player.speak(1, sound_of("Where is it?"), quiet=1)
        await player.next("reply.done")
    assert [message["text"] for message in player.all("user.turn")] == ["Where is it?"]
    assert player.all("user.partial")[0]["text"] == "Where" and not player.all("error")


@in_virtual_time
async def test_a_client_that_is_behind_gets_only_the_latest_caption():
    recogniser, words = StreamingRecogniser(), [f"{'long' * 100}{n}" for n in range(60)]
    async with fake_server(recogniser=recogniser) as served, game(served.url) as player:
        await player.open()
        await listen(player, push_to_talk=True)
        caught_up = asyncio.get_running_loop().create_future()
        with pytest.MonkeyPatch.context() as patch:
            add = Outbox.add
            patch.setattr(
                Outbox, "add", lambda outbox, message: (outbox.add_future(caught_up), add(outbox, message))
            )
            await player.speak(1, sound_of(" ".join(words)), quiet=0.5)
        caught_up.set_result([])
        await player.ask("player.done", "user.turn", stream=1)
    assert [message["text"] for message in player.all("user.partial")] == [" ".join(words)]


@in_virtual_time
async def test_only_a_waiting_message_on_the_same_topic_is_dropped():
    outbox, sent = Outbox(), []

    async def send(frame):
        await asyncio.sleep(1)
        sent.append(json.loads(frame)["text"])

    delivering = asyncio.create_task(outbox.deliver(SimpleNamespace(send=send), 10))
    outbox.add_latest("Ann", {"text": "being sent"})
    await asyncio.sleep(0.5)
    outbox.add_latest("Bo", {"text": "another's"})
    outbox.add_latest("Ann", {"text": "stale"})
    outbox.add({"text": "between"})
    outbox.add_latest("Ann", {"text": "latest"})
    await outbox.wait_until_empty()
    delivering.cancel()
    assert sent == ["being sent", "another's", "between", "latest"]
