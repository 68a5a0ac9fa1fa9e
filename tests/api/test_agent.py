"""A conversation through the public Python API, on real models."""

import pytest

import backchat
from tests.support.commands import read


@pytest.mark.smoke
async def test_a_spoken_question_gets_a_spoken_answer(real_models, question, whisper, tmp_path):
    settings = backchat.load_settings(real_models | {"llm.max_tokens": 10})
    async with (
        backchat.Agent(settings) as agent,
        agent.talk(input=question, output=tmp_path / "reply.wav") as conversation,
    ):
        seen = [event async for event in conversation]
    [turn], [done] = ([event for event in seen if event.type == kind] for kind in ("user.turn", "reply.done"))
    assert turn.text == "What is the capital of France?"
    assert "Paris" in done.heard and not done.interrupted
    assert "Paris" in whisper.read(read(tmp_path / "reply.wav"))
