"""Audio from and to your own code, as for a telephone line: python custom_audio.py question.wav reply.wav"""

import asyncio
import sys
from collections.abc import AsyncIterator

import numpy as np
import soundfile

import backchat


async def caller(path: str) -> AsyncIterator[backchat.Audio]:
    """A real line would yield each packet as it arrives."""
    samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    for start in range(0, len(samples), 1024):
        yield backchat.Audio(samples[start : start + 1024].mean(axis=1), rate)


class Earpiece:
    rate = 8000

    def __init__(self) -> None:
        self.samples = np.zeros(0, np.float32)

    async def write(self, audio: backchat.Audio) -> None:
        self.samples = np.concatenate([self.samples, audio.samples])

    def clear(self) -> None:
        """The caller has barged in. A real line would drop the audio that it has not played yet."""


async def main(question: str, reply: str) -> None:
    earpiece = Earpiece()
    async with backchat.Agent() as agent, agent.talk(input=caller(question), output=earpiece) as conversation:
        async for event in conversation:
            if isinstance(event, backchat.events.ReplyDone):
                print(event.heard)
    soundfile.write(reply, earpiece.samples, earpiece.rate)


asyncio.run(main(*sys.argv[1:]))
