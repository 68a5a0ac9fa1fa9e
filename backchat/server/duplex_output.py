"""A duplex model's output for a socket. It keeps its own clock, since a socket's audio has no steady one."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from backchat.audio_io import pcm
from backchat.audio_io.audio import Audio, Resampler, Samples, rms, silence
from backchat.audio_io.devices import BLOCKS_PER_SECOND, PlayQueue, endless_silence
from backchat.audio_io.files import VirtualLoudspeaker
from backchat.config.settings import Settings
from backchat.pipeline.interfaces import DUPLEX_RATE, DuplexStream
from backchat.pipeline.output.duplex import SILENCE_RMS, DuplexOutput
from backchat.pipeline.output.reports import Report
from backchat.pipeline.voice.speech import CHARACTERS_PER_SECOND, spread_words
from backchat.pipeline.voice.visemes import guess_visemes
from backchat.server.output import OutputChannel

# A reply is detected only at its first word, so this much of the sound before that is kept.
PRE_ROLL_BLOCKS = BLOCKS_PER_SECOND * 6 // 10
BLOCKS_PER_FRAME = 4
# A microphone's audio waits this long, so that the network's jitter leaves no holes in it.
CUSHION_SECONDS = 0.06
LONGEST_BACKLOG = 30


class DuplexSocketOutput(DuplexOutput):
    """The model hears all the microphones mixed. Its sound goes out as it is made, during replies only."""

    def __init__(
        self,
        character: str,
        stream: DuplexStream,
        channel: OutputChannel,
        settings: Settings,
        on_played: Callable[[Audio], None],
    ) -> None:
        loudspeaker = VirtualLoudspeaker(self._on_block, DUPLEX_RATE)
        super().__init__(character, stream, loudspeaker, settings, live_input=True)
        self.close = stream.close
        self.format = channel.format
        self._channel = channel
        self._on_played = on_played
        self._microphones: dict[str, tuple[Resampler, PlayQueue]] = {}
        self._blocks: deque[Samples] = deque(maxlen=PRE_ROLL_BLOCKS)
        self._reply: int | None = None
        self._seconds_sent = 0.0
        self._paused = False
        self._to_client = Resampler(self.format.rate, live=True)

    def mix_in(self, microphone: str, audio: Audio) -> None:
        if microphone not in self._microphones:
            self._microphones[microphone] = Resampler(DUPLEX_RATE, live=True), PlayQueue()
            self._microphones[microphone][1].append(silence(round(CUSHION_SECONDS * DUPLEX_RATE)))
        resampler, queue = self._microphones[microphone]
        if queue.appended - queue.taken < LONGEST_BACKLOG * DUPLEX_RATE:
            queue.append(resampler.convert(audio))

    def begin_reply(self, reply: int) -> None:
        self._reply, self._seconds_sent, self._paused = reply, 0.0, False
        self.format = self._channel.format
        self._to_client = Resampler(self.format.rate, live=True)
        while len(self._blocks) > 1 and rms(self._blocks[0]) < SILENCE_RMS:
            self._blocks.popleft()

    def send_words(self, text: str, at: float) -> None:
        """Moshi tells only when a word begins, and a forced clause may drift, so this is approximate."""
        if self._reply is not None:
            words = spread_words(text, len(text) / CHARACTERS_PER_SECOND)
            timed = [replace(word, start=at + word.start, end=at + word.end) for word in words]
            self._channel.writer.send_visemes(self._reply, (), timed)

    def set_paused(self, paused: bool) -> None:
        self._paused = paused
        self._blocks.clear()

    def end_reply(self, interrupted: bool) -> None:
        if self._blocks and not interrupted:
            self._send()
        self._blocks.clear()
        self._reply = None

    async def run(self, report: Report) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(super().run(report))
            async for block in endless_silence(DUPLEX_RATE):
                mixed = block.samples.copy()
                for microphone, (_, queue) in list(self._microphones.items()):
                    if queue.taken == queue.appended:
                        del self._microphones[microphone]
                    mixed += queue.take(len(mixed))
                await self.hear(Audio(mixed.clip(-1, 1), DUPLEX_RATE))

    def _on_block(self, block: Samples) -> None:
        self._on_played(Audio(block, DUPLEX_RATE))
        self._blocks.append(block)
        if len(self._blocks) >= BLOCKS_PER_FRAME:
            self._send()

    def _send(self) -> None:
        if self._reply is None or self._paused or self._channel.outbox.backed_up:
            return
        while self._blocks:
            blocks = [self._blocks.popleft() for _ in range(min(BLOCKS_PER_FRAME, len(self._blocks)))]
            audio, writer = Audio(np.concatenate(blocks), DUPLEX_RATE), self._channel.writer
            cues = [replace(cue, at=self._seconds_sent + cue.at) for cue in guess_visemes(audio)]
            writer.send_visemes(self._reply, cues, ())
            writer.send_audio(self._reply, pcm.encode(self._to_client.convert(audio), self.format.encoding))
            self._seconds_sent += audio.seconds
