"""`Session` with no front end: what any of them can use."""

import asyncio
from contextlib import asynccontextmanager

import numpy as np

from backchat import Audio, events
from backchat.agent.messages import commands, signals
from backchat.agent.messages.memory import Entry, Memory
from backchat.agent.messages.persona import Persona
from backchat.agent.runtime.session import Session
from backchat.agent.runtime.tools import Toolbox
from backchat.audio_io.audio_queue import AudioQueue
from backchat.audio_io.files import VirtualLoudspeaker
from backchat.pipeline.actions import Action, Call
from backchat.pipeline.chat import GenerationOptions
from tests.clients.faked import MONTHS
from tests.support import fakes
from tests.support.virtual_time import in_virtual_time


@asynccontextmanager
async def session_with(answer, **options):
    call = fakes.Call(answer, None, recogniser=options.pop("recogniser", None))
    session = Session(call.engines, call.events.append, **options)
    try:
        yield session, call
        session.raise_failure()
    finally:
        await session.close()


def open_character(session, name, persona=None, **options):
    command = commands.OpenCharacter(name, persona or Persona(name=name), **options)
    session.open_character(command, session.playout(name, VirtualLoudspeaker()))


def texts(session, name):
    return [entry.text for entry in session.query.memory(name).entries]


async def speak(queue, samples):
    for block in np.split(samples, len(samples) // 320):
        await asyncio.sleep(0.02)
        queue.put([Audio(block, fakes.RATE)])


@in_virtual_time
async def test_tools_stages_a_memory_and_a_clients_actions_work_together():
    async def price() -> str:
        return "two coins"

    async def shout(clauses):
        async for clause in clauses:
            yield clause.upper()

    answers = iter([[Call("price", "{}")], "Two coins.", [Call("wave", "{}")]])
    persona = Persona(name="smith", options=GenerationOptions((Action("wave", "", {}),)))
    async with session_with(lambda _: next(answers), tools=Toolbox([price]), text_stages=[shout]) as (
        session,
        call,
    ):
        open_character(session, "smith", persona, memory=Memory(entries=(Entry("note", "It rains."),)))
        session.send(commands.RequestReply("smith", Entry("note", "Name your price.")))
        assert (await call.until(events.ReplyDone, 2)).heard == "TWO COINS."
        session.send(commands.RequestReply("smith", Entry("note", "Wave.")))
        waved = await call.until(events.ReplyAction, 2)
        entries = session.query.memory("smith").entries
        assert session.query.caller(waved.call) == "smith", "only the client can answer its own action"
    assert [action.name for action in call.llm.requests[0][1].actions] == ["wave", "price"]
    assert entries[0].text == "It rains."
    assert [entry.call.result for entry in entries if entry.call] == ["two coins", None]


@in_virtual_time
async def test_long_speech_is_a_barge_in_before_its_transcript_only_where_that_is_asked_for():
    ended_after = {}
    for limit in (None, 0.5):
        async with session_with(MONTHS, recogniser=fakes.Recogniser(2)) as (session, call):
            open_character(session, "smith")
            queue = AudioQueue()
            session.open_microphone(
                commands.OpenMicrophone("m", "ann", "smith", max_backchannel=limit), queue
            )
            session.send(commands.RequestReply("smith"))
            began = (await call.until(events.ReplyStarted)).t
            await speak(queue, np.pad(fakes.sound_of("No I meant the days."), (0, 3200)))
            ended_after[limit] = (await call.until(events.ReplyDone)).t - began
    assert 0.5 <= ended_after[0.5] < 0.6 and ended_after[None] > 3


@in_virtual_time
async def test_silence_after_a_reply_is_an_empty_turn_only_with_an_idle_timeout():
    for timeout, replies in ((None, 1), (2, 2)):
        async with session_with("Well?") as (session, call):
            open_character(session, "smith")
            queue = AudioQueue()
            session.open_microphone(commands.OpenMicrophone("m", "ann", "smith", idle_timeout=timeout), queue)
            await speak(queue, np.zeros(3 * fakes.RATE, np.float32))
            assert not call.events, "the timeout starts with a reply"
            session.send(commands.RequestReply("smith"))
            await speak(queue, np.zeros(4 * fakes.RATE, np.float32))
        assert (len(call.all(events.ReplyDone)), len(call.all(signals.IdleTimedOut))) == (
            replies,
            replies - 1,
        )


@in_virtual_time
async def test_a_reply_on_behalf_of_a_character_joins_its_history_and_can_be_cut_there():
    async with session_with(MONTHS) as (session, call):
        open_character(session, "smith")
        open_character(session, "aside", speaks_for="smith")
        session.send(commands.RequestReply("aside"))
        done = await call.until(events.ReplyDone)
        session.send(commands.CloseCharacter("aside"))
        assert texts(session, "smith") == [MONTHS]
        session.send(commands.ReportPlayback(done.reply, 0.7, final=True))
        assert texts(session, "smith") == [session.query.reply(done.reply).heard] == ["January February"]
