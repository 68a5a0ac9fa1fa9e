"""The `openai` SDK against `backchat serve` on real models. Every event is type-checked."""

import json
from contextlib import asynccontextmanager

import pytest
from openai import AsyncOpenAI

from backchat.audio_io import pcm
from backchat.audio_io.audio import LISTENING_RATE, Audio
from backchat.pipeline.scheduling.deadline import Deadline
from tests.clients.faked import WEATHER, said
from tests.clients.strict import Client, reading

RATE = 24_000


@pytest.fixture
def voice(speak):
    return lambda text: Audio(speak(text), LISTENING_RATE).resampled(RATE).samples


@asynccontextmanager
async def sdk(url):
    options = {"websocket_connection_options": {"proxy": None}}
    async with (
        AsyncOpenAI(api_key="none", websocket_base_url=f"{url}/v1") as openai,
        openai.realtime.connect(model="gpt-realtime", **options) as connection,
    ):

        async def receive():
            return (await connection.recv_bytes()).decode()

        async with reading(Client(connection.send, RATE), receive) as client:
            yield client


@pytest.mark.smoke
async def test_a_spoken_turn(served, voice, whisper):
    async with sdk(served) as client:
        await client.update(audio={"output": {"voice": "marin"}})
        await client.burst(client.quiet(0.5), voice("What is the capital of France?"), client.quiet(2))
        response = await client.done()
    assert (client.turns, response["status"]) == (["What is the capital of France?"], "completed")
    sound = Audio(pcm.decode(client.audio(response), "pcm16"), RATE).resampled(LISTENING_RATE)
    assert "Paris" in said(response) and "Paris" in await whisper.transcribe(
        sound.samples, (), Deadline.now()
    )


async def test_a_function_call(served):
    async with sdk(served) as client:
        await client.update(tools=[WEATHER])
        item = (await client.type("What is the weather in Oslo?", tool_choice="required"))["output"][-1]
        await client.add(
            {"type": "function_call_output", "call_id": item["call_id"], "output": "It is snowing."}
        )
        answer = await client.respond(tool_choice="none", max_output_tokens=30)
    assert (item["name"], json.loads(item["arguments"])) == ("weather", {"city": "Oslo"})
    assert "snow" in said(answer) and client.audio(answer)


async def test_a_barge_in(served, voice):
    story, objection = (
        voice("Tell me a long story about a dragon."),
        voice("Wait, what is the capital of Spain?"),
    )
    async with sdk(served) as client:
        # A slow voice, so that the reply is still under way however late the server hears the objection.
        await client.update(audio={"output": {"speed": 0.5}})
        await client.burst(story)
        item = (await client.listen_for("response.output_audio.delta"))["item_id"]
        await client.burst(objection)
        cut = (await client.listen_for("response.done"))["response"]
        await client.truncate(item, 0)
        await client.update(audio={"output": {"speed": 1}})
        await client.burst(client.quiet(2))
        answer = await client.done()
        found = await client.ask("conversation.item.retrieve", "conversation.item.retrieved", item_id=item)
    assert cut["status_details"] == {"type": "cancelled", "reason": "turn_detected"}
    assert said(cut) and found["item"]["content"][0]["transcript"] == ""
    assert "capital of Spain" in client.turns[-1] and client.audio(answer)
