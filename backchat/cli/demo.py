"""`backchat demo`: a second voice calls the agent, which hears nothing but its audio."""

import asyncio
import sys
from collections.abc import AsyncGenerator, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np

from backchat import events
from backchat.api.conversation import open_conversation
from backchat.assembly.loader import open_loader
from backchat.audio_io.audio import Audio, Samples
from backchat.audio_io.devices import BLOCKS_PER_SECOND, Pacer, PlayQueue
from backchat.audio_io.files import FILE_RATE, AudioWriter, VirtualLoudspeaker
from backchat.cli.display import notify, open_display
from backchat.cli.talk import follow
from backchat.config.settings import Settings, TtsSettings
from backchat.pipeline.output.line import render_line

CALLER_VOICE = "en_US-john-medium"
# Each line, and whether it is spoken over the reply to the line before.
SCRIPT = [
    ("What is the capital of France?", False),
    ("Can you tell me a story about a dragon?", False),
    ("Wait, what is the largest planet?", True),
    ("What colour is the sky?", False),
]
PAUSE = 0.6
INTERRUPT_AFTER = 1.2
REPLY_TIMEOUT = 60


class Caller:
    """A microphone with a person behind it, who speaks when the conversation's events say so."""

    def __init__(self) -> None:
        self.said: list[Samples] = []
        self._queue = PlayQueue()
        self._started = asyncio.Event()
        self._done = asyncio.Event()

    async def listen(self) -> AsyncGenerator[Audio, None]:
        pacer = Pacer()
        while True:
            audio = Audio(self._queue.take(FILE_RATE // BLOCKS_PER_SECOND), FILE_RATE)
            await pacer.let_pass(audio.seconds)
            self.said.append(audio.samples)
            yield audio

    def notice(self, event: events.Event) -> None:
        if isinstance(event, events.ReplyStarted):
            self._started.set()
        elif isinstance(event, events.ReplyDone) and not event.interrupted:
            self._started.set()
            self._done.set()

    async def call(self, lines: Sequence[tuple[Audio, bool]]) -> None:
        for index, (audio, interrupts) in enumerate(lines):
            if index:
                with suppress(TimeoutError):
                    async with asyncio.timeout(REPLY_TIMEOUT):
                        await (self._started if interrupts else self._done).wait()
            await asyncio.sleep(INTERRUPT_AFTER if interrupts else PAUSE)
            self._queue.append(audio.samples)
            await asyncio.sleep(audio.seconds)
            self._started.clear()
            self._done.clear()


async def demo(settings: Settings, output_file: Path, *, as_json: bool) -> int:
    writer = AudioWriter(output_file)
    caller = Caller()
    played: list[Samples] = []
    async with open_loader(settings, notify) as loader:
        engines = await loader.engines()
        voice = await loader.caller_voice(TtsSettings(voice=CALLER_VOICE, seed=settings.tts.seed))
        lines = [(await render_line(voice, text, FILE_RATE), interrupts) for text, interrupts in SCRIPT]
        devices = nullcontext((caller, VirtualLoudspeaker(played.append)))
        async with (
            open_conversation(engines, lambda _: devices) as conversation,
            asyncio.TaskGroup() as tasks,
        ):
            tasks.create_task(caller.call(lines)).add_done_callback(lambda _: conversation.finish())
            with open_display(conversation, as_json=as_json) as show:
                status = await follow(conversation, show, caller.notice)
    with writer.open(FILE_RATE) as write:
        write(_mixed(np.concatenate(caller.said), np.concatenate(played)))
    print(f"Saved the conversation as {output_file}", file=sys.stderr)
    return status


def _mixed(first: Samples, second: Samples) -> Samples:
    length = max(len(first), len(second))
    return np.pad(first, (0, length - len(first))) + np.pad(second, (0, length - len(second)))
