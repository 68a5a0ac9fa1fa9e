"""Finding and opening sound devices. PortAudio is loaded on first use, so files work without it."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from backchat.audio_io.devices import BLOCK_SECONDS
from backchat.errors import BackchatError, InputError
from backchat.threads import in_thread

Direction = Literal["input", "output"]

DRIVER_TIMEOUT = 3.0

_driver_lock = threading.Lock()


@dataclass(frozen=True)
class Device:
    index: int
    name: str
    direction: Direction
    rate: int
    channels: int

    def __str__(self) -> str:
        return f"the {self.direction} device {self.name!r}"

    @property
    def remedy(self) -> str:
        return f"Choose another with --set audio.{self.direction}=NAME; `backchat doctor` lists them."


def _sounddevice() -> Any:
    try:
        import sounddevice
    except OSError as error:
        raise BackchatError(
            "live audio needs PortAudio: run `sudo apt install libportaudio2` (Debian, Ubuntu) or "
            "`sudo dnf install portaudio` (Fedora), or use files with --input and --output"
        ) from error
    return sounddevice


def list_devices(direction: Direction) -> list[Device]:
    return [
        Device(info["index"], info["name"], direction, round(info["default_samplerate"]), channels)
        for info in _sounddevice().query_devices()
        if (channels := info[f"max_{direction}_channels"])
    ]


def find_device(direction: Direction, wanted: str | None) -> Device:
    """The device with that index, name or part of a name, or else the system's default."""
    devices = list_devices(direction)
    known = ", ".join(f"{device.index} {device.name!r}" for device in devices) or "none"
    if wanted is None:
        default = _sounddevice().default.device[direction]
        found = [device for device in devices if device.index == default]
        if not found:
            raise BackchatError(
                f"there is no default {direction} device (found: {known}). "
                f"Plug one in, name one with --set audio.{direction}=NAME, or use a file with --{direction}."
            )
    elif wanted.isdecimal():
        found = [device for device in devices if device.index == int(wanted)]
    else:
        found = [device for device in devices if wanted.casefold() in device.name.casefold()]
        found.sort(key=lambda device: device.name.casefold() != wanted.casefold())
    if not found:
        raise InputError(f"audio.{direction}: no {direction} device matches {wanted!r}. There are: {known}.")
    return found[0]


@contextlib.contextmanager
def _one_call_at_a_time() -> Iterator[None]:
    """PortAudio can crash if two threads open or stop streams at once. A call that hangs is given up on."""
    acquired = _driver_lock.acquire(timeout=DRIVER_TIMEOUT / 2)
    try:
        yield
    finally:
        if acquired:
            _driver_lock.release()


class DeviceStream:
    """One PortAudio stream. Calls into the driver have timeouts, since a lost device can hang them."""

    def __init__(self, device: Device, latency: float, callback: Callable[..., None]) -> None:
        self._device = device
        self._latency = latency
        self._callback = callback
        self._stream: Any = None

    async def open(self) -> None:
        try:
            async with asyncio.timeout(DRIVER_TIMEOUT):
                self._stream = await in_thread(self._open, discard=_close_stream)
        except TimeoutError:
            raise BackchatError(f"{self._device} does not answer. {self._device.remedy}") from None

    async def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._latency + 0.5):
                    await in_thread(lambda: _close_stream(stream))

    @_one_call_at_a_time()
    def _open(self) -> Any:
        sounddevice, device = _sounddevice(), self._device
        kind = sounddevice.InputStream if device.direction == "input" else sounddevice.OutputStream
        # Some hardware opens only with all of its channels.
        for channels in dict.fromkeys([1, min(2, device.channels), device.channels]):
            try:
                stream = kind(
                    device=device.index,
                    samplerate=device.rate,
                    channels=channels,
                    dtype="float32",
                    blocksize=round(device.rate * BLOCK_SECONDS),
                    latency=self._latency,
                    callback=self._callback,
                )
                stream.start()
                return stream
            except sounddevice.PortAudioError as error:
                last_error = error
        raise BackchatError(f"cannot open {device} at {device.rate} Hz: {last_error}. {device.remedy}")


@_one_call_at_a_time()
def _close_stream(stream: Any) -> None:
    stream.stop(ignore_errors=True)  # lets what is buffered play out
    stream.close(ignore_errors=True)
