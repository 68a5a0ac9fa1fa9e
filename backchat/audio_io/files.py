"""Audio files as a microphone and a loudspeaker, paced in real time."""

import math
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile

from backchat.audio_io.audio import Audio, Samples
from backchat.audio_io.devices import BLOCKS_PER_SECOND, Pacer, PlayQueue
from backchat.errors import BackchatError, InputError

FILE_RATE = 24_000


class _ForwardOnly(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        """Disable seeking. Otherwise soundfile seeks after every read, which garbles a frame of an MP3."""
        return False


class FileMicrophone:
    """Any file that libsndfile reads, mixed down to mono."""

    def __init__(self, path: Path) -> None:
        self.tap: Callable[[Audio], None] | None = None
        self._path = path
        if not path.is_file():
            raise InputError(f"there is no audio file {path}")
        with self._open():
            pass

    async def listen(self) -> AsyncGenerator[Audio, None]:
        pacer = Pacer()
        with self._open() as file:
            while len(second := file.read(file.samplerate, dtype="float32", always_2d=True)):
                mono = np.nan_to_num(second).clip(-1, 1).mean(axis=1)
                for block in np.array_split(mono, math.ceil(len(mono) / file.samplerate * BLOCKS_PER_SECOND)):
                    audio = Audio(block, file.samplerate)
                    await pacer.let_pass(audio.seconds)
                    if self.tap:
                        self.tap(audio)
                    yield audio

    @contextmanager
    def _open(self) -> Iterator[soundfile.SoundFile]:
        try:
            with _ForwardOnly(self._path) as file:
                yield file
        except (soundfile.LibsndfileError, TypeError) as error:  # TypeError: a .raw file has no header
            reason = getattr(error, "error_string", "It has no header.")
            raise InputError(f"cannot read {self._path}: {reason} Use WAV, FLAC, Ogg or MP3.") from error


class AudioWriter:
    """An output file. Its path is checked at once, but nothing is overwritten before `open`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        kind = path.suffix.lstrip(".").upper()
        if kind not in soundfile.available_formats() or not soundfile.default_subtype(kind):
            raise InputError(f"cannot tell the audio format of {path}: end it in .wav, .flac, .ogg or .mp3")
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no folder {path.parent}")
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")

    @contextmanager
    def open(self, rate: int) -> Iterator[Callable[[Samples], None]]:
        try:
            with soundfile.SoundFile(self._path, "w", rate, channels=1) as file:
                yield lambda samples: file.write(samples.clip(-1, 1))
        except soundfile.LibsndfileError as error:
            raise BackchatError(f"cannot write {self._path}: is it read-only, or the disk full?") from error


class VirtualLoudspeaker:
    """Consumes audio at a sound card's pace, and passes it, silence included, to `hear`."""

    def __init__(self, hear: Callable[[Samples], None] | None = None, rate: int = FILE_RATE) -> None:
        self.rate = rate
        self.queue = PlayQueue()
        self.tap: Callable[[Audio], None] | None = None
        self._hear = hear

    async def run(self) -> None:
        pacer = Pacer()
        count = self.rate // BLOCKS_PER_SECOND
        while True:
            self.advance(count)
            await pacer.let_pass(count / self.rate)

    def advance(self, count: int) -> None:
        block = self.queue.take(count)
        if self._hear:
            self._hear(block)
        if self.tap:
            self.tap(Audio(block, self.rate))
