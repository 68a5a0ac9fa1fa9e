"""Replies from slow models, in virtual time: they start late or in shorter clauses, and do not stall."""

import asyncio
import random

import pytest

from backchat import events
from backchat.pipeline.voice.speech import CHARACTERS_PER_SECOND, split_words
from tests.support import fakes
from tests.support.fakes import WORD_SECONDS, phone
from tests.support.virtual_time import in_virtual_time

STORY = (
    "Well, the old mill lies past the long road that runs down from the farm into the wood near town. "
    "You can walk out there in half a day when the path is dry."
)


class SlowVoice(fakes.Voice):
    """It takes `factor` times as long as the speech lasts."""

    def __init__(self, factor):
        super().__init__(delay=0)
        self.factor = factor

    def speak(self, clauses, deadline, speed=1.0):
        async def slowly(clauses):
            async for clause in clauses:
                await asyncio.sleep(self.factor * WORD_SECONDS * len(clause.split()))
                yield clause

        return super().speak(clauses.through(slowly), deadline, speed)


async def reply_with(llm_factor, voice, text=STORY):
    async def write(answer):
        for word in split_words(answer):
            await asyncio.sleep(llm_factor * len(word) / CHARACTERS_PER_SECOND)
            yield word

    async with phone(text, voice=voice) as call:
        call.llm._write = write
        call.conversation.say("Where is the mill?")
        done = await call.until(events.ReplyDone)
    assert done.heard == text
    return call.all(events.ReplyStarted)[0].delay, done.underruns, voice.clauses


@in_virtual_time
async def test_quick_models_start_at_once_and_speak_whole_sentences():
    sentence = "It lies past the farm and the wood."
    delay, underruns, clauses = await reply_with(0.03, fakes.Voice(), f"Yes it is far. {sentence}")
    assert (delay.voice, underruns) == (pytest.approx(0.05, abs=0.01), 0)
    assert clauses == ["Yes it is", "far.", sentence]


@in_virtual_time
async def test_a_slow_llm_gives_shorter_clauses_and_no_later_start():
    text = STORY.removeprefix("Well, the old ")
    quick, _, few = await reply_with(0.03, fakes.Voice(), text)
    slow, underruns, many = await reply_with(0.35, fakes.Voice(), text)
    assert underruns == 0 and len(many[1]) < len(few[1])
    assert slow.voice == pytest.approx(quick.voice, abs=0.01)


@pytest.mark.parametrize("seed", range(20))
@in_virtual_time
async def test_no_reply_stalls_while_the_models_together_about_keep_up(seed):
    choices = random.Random(seed)
    factor, share = choices.uniform(0.1, 1.1), choices.random()
    text = choices.choice([STORY, STORY.removeprefix("Well, "), f"No. {STORY}"])
    _, underruns, _ = await reply_with(factor * share, SlowVoice(factor * (1 - share)), text)
    assert underruns == 0


@in_virtual_time
async def test_a_voice_far_too_slow_to_catch_up_starts_with_its_first_clause():
    delay, underruns, _ = await reply_with(0.03, SlowVoice(4))
    assert delay.voice == pytest.approx(4 * WORD_SECONDS, abs=0.02) and underruns
