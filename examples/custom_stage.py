"""Two stages of your own, one for the words and one for the sound. Writes robot.wav."""

import asyncio
import dataclasses
from collections.abc import AsyncIterator

import numpy as np

import backchat


async def sign_off(clauses: AsyncIterator[str]) -> AsyncIterator[str]:
    async for clause in clauses:
        yield clause
    yield "End of message."


async def robot(pieces: AsyncIterator[backchat.Speech]) -> AsyncIterator[backchat.Speech]:
    async for piece in pieces:
        samples, rate = piece.audio.samples, piece.audio.rate
        buzz = np.sin(2 * np.pi * 40 * np.arange(len(samples), dtype=np.float32) / rate)
        yield dataclasses.replace(piece, audio=backchat.Audio(samples * buzz, rate))


async def main() -> None:
    async with (
        backchat.Agent() as agent,
        agent.talk(
            microphone=False, output="robot.wav", text_stages=[sign_off], speech_stages=[robot]
        ) as talk,
    ):
        talk.say("What is the capital of France?")
        talk.finish()
        async for event in talk:
            if isinstance(event, backchat.events.ReplyDone):
                print(event.heard)


asyncio.run(main())
