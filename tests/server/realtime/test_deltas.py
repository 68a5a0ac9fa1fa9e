"""Transcription deltas during speech, on fake models. Every event is type-checked."""

import pytest

from backchat.server.realtime.deltas import TranscriptDeltas
from tests.clients.faked import call
from tests.support.fakes import StreamingRecogniser, sound_of
from tests.support.virtual_time import in_virtual_time

STARTED, STOPPED = "input_audio_buffer.speech_started", "input_audio_buffer.speech_stopped"
DELTA, COMPLETED = (f"conversation.item.input_audio_transcription.{kind}" for kind in ("delta", "completed"))
QUESTION = "Tell me, how far is the mill?"


def deltas_by_item(client):
    found = {}
    for event in client.all(DELTA):
        found.setdefault(event["item_id"], []).append(event["delta"])
    return found


def assert_deltas_add_up(client):
    sums = {item: "".join(deltas) for item, deltas in deltas_by_item(client).items()}
    assert sums == {event["item_id"]: event["transcript"] for event in client.all(COMPLETED)}


async def hear_some_months(client, seconds):
    await client.speak(sound_of("Please name the months?"))
    await client.listen_for("response.output_audio.delta")
    await client.speak(client.quiet(seconds))


@pytest.mark.parametrize(
    ("settled", "final", "expected"),
    [
        (["Hello.", "Hello, you"], "Hello, you there?", ["Hello", ", you", " there?"]),
        (["Go to", "Go", "Go to"], "Go today.", ["Go to", "", "", "day."]),
        (["well how far"], "Well, how far, then?", ["well how far", ", then?"]),
        (["I scream is"], "Icecream is good.", ["I scream is", " good."]),
        (["Take the male"], "Take the mail home.", ["Take the male", " home."]),
        (["Thanks for watching"], "No.", ["Thanks for watching", "."]),
        (["你好，", "你好，请问"], "你好，请问水车？", ["你好", "，请问", "水车？"]),
    ],
)
def test_deltas_only_append_whatever_is_revised(settled, final, expected):
    deltas = TranscriptDeltas()
    assert [*map(deltas.settle, settled), deltas.finish(final)] == expected


@pytest.mark.parametrize("kind", ["server_vad", "semantic_vad"])
@in_virtual_time
async def test_deltas_come_during_the_speech_and_add_up_to_each_transcript(kind):
    async with call(recogniser=StreamingRecogniser()) as (client, _):
        await client.detect({"type": kind})
        await client.speak(sound_of(QUESTION))
        assert len(client.all(DELTA)) >= 4 and not client.all(STOPPED)
        await client.listen_for("response.done")
        await client.speak(sound_of("Tell me, how are you?"))
        await client.listen_for("response.done")
    assert client.turns == [QUESTION, "Tell me, how are you?"]
    assert_deltas_add_up(client)


@pytest.mark.parametrize("seconds", [0.1, 1.2], ids=["continued", "barge-in"])
@in_virtual_time
async def test_speech_over_a_reply_has_deltas_of_its_own_words_once_it_is_announced(seconds):
    async with call(recogniser=StreamingRecogniser()) as (client, _):
        await hear_some_months(client, seconds)
        await client.speak(sound_of(QUESTION))
        assert len(deltas_by_item(client)[client.all(STARTED)[1]["item_id"]]) >= 4
        await client.speak(client.quiet(2))
    assert client.turns == ["Please name the months?", QUESTION]
    assert_deltas_add_up(client)


@in_virtual_time
async def test_a_murmur_that_is_not_announced_has_no_deltas():
    async with call(recogniser=StreamingRecogniser(partial_delay=0.01)) as (client, _):
        await hear_some_months(client, 1.2)
        await client.speak(sound_of("Yeah, mhm.", seconds=0.37))
        response = (await client.listen_for("response.done"))["response"]
    assert (response["status"], len(client.all(STARTED))) == ("completed", 1)
    assert_deltas_add_up(client)


@in_virtual_time
async def test_without_transcription_there_are_no_deltas():
    async with call(recogniser=StreamingRecogniser()) as (client, models):
        await client.update(audio={"input": {"transcription": None}})
        await client.speak(sound_of(QUESTION))
        await client.listen_for("response.done")
    assert (models.last_prompt, client.all(DELTA)) == ([("user", QUESTION)], [])


@in_virtual_time
async def test_without_detection_the_one_delta_follows_the_commit():
    async with call(recogniser=StreamingRecogniser()) as (client, _):
        await client.detect(None)
        await client.speak(sound_of(QUESTION))
        await client.ask("input_audio_buffer.commit", COMPLETED)
    assert list(deltas_by_item(client).values()) == [[QUESTION]]


@in_virtual_time
async def test_the_deltas_of_cleared_speech_do_not_reach_the_next_item():
    async with call(recogniser=StreamingRecogniser(partial_delay=0.25)) as (client, models):
        await client.speak(sound_of("Tell me, how old is"))
        for _ in range(10):
            if not models.recogniser.partials_running:
                await client.speak(sound_of("it", seconds=0.04))
        assert models.recogniser.partials_running == 1
        await client.ask("input_audio_buffer.clear", "input_audio_buffer.cleared")
        await client.speak(client.quiet(0.1), sound_of(QUESTION))
        await client.listen_for("response.done")
    cleared, kept = map("".join, deltas_by_item(client).values())
    assert cleared.startswith("Tell") and [kept] == client.turns == [QUESTION]
