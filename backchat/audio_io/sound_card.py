"""The live microphone and loudspeaker. Their callbacks only copy; the event loop does the rest."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable
from typing import Any

import numpy as np

from backchat.audio_io.audio import Audio, Samples, silence
from backchat.audio_io.devices import BLOCK_SECONDS, PlayQueue
from backchat.audio_io.echo import EchoFilter
from backchat.audio_io.lull import BATCH_SECONDS, Lull
from backchat.audio_io.portaudio import Device, DeviceStream
from backchat.errors import BackchatError, Notify

BACKLOG_BLOCKS = round(5 / BLOCK_SECONDS)
WATCH_SECONDS = 1.0
MUTE_SECONDS = 3.0


class _MonitoredDevice:
    """Runs a device's stream, reopens it if it stalls, and counts its underruns and overruns."""

    def __init__(self, device: Device, latency: float, notify: Notify) -> None:
        self.rate = device.rate
        self.dropouts = 0
        self.tap: Callable[[Audio], None] | None = None
        self._device = device
        self._notify = notify
        self._stream = DeviceStream(device, latency, self._on_block)
        self._stall_timeout = WATCH_SECONDS + latency
        self._blocks = 0
        self._discontinuity = True
        self._reopened_at = 0.0

    def _transfer(self, block: Samples) -> None:
        raise NotImplementedError

    def _on_block(self, block: Samples, count: int, time: Any, status: Any) -> None:
        # Most drivers report a dropout while their buffers first fill.
        self.dropouts += bool(status) and self._blocks * BLOCK_SECONDS > 1
        self._transfer(block)
        self._blocks += 1

    async def run(self) -> None:
        try:
            await self._stream.open()
            await self._watch()
        finally:
            await self._stream.close()

    async def _watch(self) -> None:
        reopened = False
        next_notice_at = 3
        while True:
            blocks = self._blocks
            await asyncio.sleep(self._stall_timeout)
            if self._blocks > blocks:
                reopened = False
            elif reopened:
                raise BackchatError(f"{self._device} has stopped: is it unplugged? {self._device.remedy}")
            else:
                self._notify(f"{self._device} has stopped; opening it again")
                await self._stream.close()
                self._discontinuity, self._reopened_at = True, asyncio.get_running_loop().time()
                await self._stream.open()
                reopened = True
            if self.dropouts >= next_notice_at:
                self._notify(f"{self._device} has had {self.dropouts} dropouts; raise audio.latency")
                next_notice_at = self.dropouts * 10


class CardLoudspeaker(_MonitoredDevice):
    def __init__(self, device: Device, latency: float, notify: Notify) -> None:
        super().__init__(device, latency, notify)
        self.queue = PlayQueue()
        self.played: deque[Samples] = deque(maxlen=BACKLOG_BLOCKS)

    def _transfer(self, block: Samples) -> None:
        samples = self.queue.take(len(block))
        block[:] = samples[:, np.newaxis]
        self.played.append(samples)
        if self.tap:
            self.tap(Audio(samples, self.rate))


class CardMicrophone(_MonitoredDevice):
    """A live microphone. If `echo_of` is a loudspeaker, that loudspeaker's echo is cancelled.

    If it `rests`, it hands audio on in batches during a lull.
    """

    def __init__(
        self,
        device: Device,
        latency: float,
        notify: Notify,
        echo_of: CardLoudspeaker | None = None,
        *,
        rests: bool = False,
    ) -> None:
        super().__init__(device, latency, notify)
        self._echo_of = echo_of
        self._echo = EchoFilter()
        self._lull = Lull() if rests else None
        self._captured: deque[tuple[float, Samples]] = deque(maxlen=BACKLOG_BLOCKS)
        self._arrived = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._captured_until = 0.0
        self._seconds_of_zeros: float | None = 0.0

    def _transfer(self, block: Samples) -> None:
        self._captured.append((self._loop.time(), block.copy()))
        seconds = len(block) / self.rate
        if not self._may_wait(block, seconds) or len(self._captured) * seconds >= BATCH_SECONDS:
            self._loop.call_soon_threadsafe(self._arrived.set)

    def _may_wait(self, block: Samples, seconds: float) -> bool:
        if self._lull is None or not self._lull.lasts_through(block, seconds):
            return False
        return not (self._echo_of and self._echo_of.queue.is_sounding)  # a barge-in must not wait

    async def listen(self) -> AsyncGenerator[Audio, None]:
        self._captured_until = self._loop.time()
        stream = asyncio.create_task(self.run())
        stream.add_done_callback(lambda _: self._arrived.set())
        try:
            while not stream.done():
                await self._arrived.wait()
                self._arrived.clear()
                while self._captured:
                    yield self._without_echo(self._next_audio())
            stream.result()
        finally:
            stream.cancel()
            await asyncio.wait([stream])

    def _next_audio(self) -> Audio:
        if len(self._captured) == BACKLOG_BLOCKS:
            for _ in range(BACKLOG_BLOCKS // 2):
                self._captured.popleft()
            self._discontinuity = True
            self._notify("the machine cannot keep up with the microphone, so its oldest audio was dropped")
        captured_at, block = self._captured.popleft()
        audio = Audio(block.mean(axis=1), self.rate)
        self._warn_if_muted(audio)
        if self._discontinuity and captured_at >= self._reopened_at:
            # Fill lost audio with silence, to keep the timeline. A block that is merely late is not a gap.
            self._discontinuity = False
            gap = max(0.0, captured_at - audio.seconds - self._captured_until)
            # In whole blocks, or the end of each later block would wait for the next to complete a frame.
            lost = silence(round(gap / audio.seconds) * len(block))
            audio = Audio(np.concatenate([lost, audio.samples]), self.rate)
        self._captured_until += audio.seconds
        return audio

    def _warn_if_muted(self, audio: Audio) -> None:
        if self._seconds_of_zeros is None or audio.samples.any():
            self._seconds_of_zeros = None
            return
        self._seconds_of_zeros += audio.seconds
        if self._seconds_of_zeros >= MUTE_SECONDS:
            self._seconds_of_zeros = None
            self._notify(
                f"{self._device} gives nothing but zeros. It may be muted, or permission may be missing: "
                "on macOS, allow your terminal under System Settings > Privacy & Security > Microphone. "
                f"{self._device.remedy}"
            )

    def _without_echo(self, audio: Audio) -> Audio:
        if self.tap:
            self.tap(audio)
        if self._echo_of is None:
            return audio
        while self._echo_of.played:
            self._echo.played(Audio(self._echo_of.played.popleft(), self._echo_of.rate))
        return self._echo.clean(audio)
