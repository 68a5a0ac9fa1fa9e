"""Writes WAV files on a timeline. Each file is valid after every `flush`."""

import errno
import struct
from pathlib import Path

import numpy as np

from backchat.audio_io import pcm
from backchat.audio_io.audio import Audio, Resampler, Samples, silence

_HEADER = struct.Struct("<4sI4s4sIHHIIHH4sI")
_MAX_SAMPLES = 2**31 - _HEADER.size
# A source that is more than GAP_SECONDS late has had a gap. During silence, drift is corrected from
# DRIFT_SECONDS on.
GAP_SECONDS = 0.1
DRIFT_SECONDS = 0.03


class TrackWriter:
    """A WAV file that audio can be mixed into at any position. Libraries only write sequentially."""

    def __init__(self, path: Path, rate: int) -> None:
        self.rate = rate
        self.length = 0
        self._changed = True
        self._file = path.open("x+b")
        # Contiguous pieces are written in one call, which halves the recorder's work.
        self._run: list[Samples] = []
        self._run_end = 0

    def mix(self, first: int, samples: Samples) -> None:
        self.extend(first + len(samples))
        if first != self._run_end:
            self._write_run()
        self._run.append(samples)
        self._run_end = first + len(samples)

    def extend(self, length: int) -> None:
        if length > _MAX_SAMPLES:
            raise OSError(errno.EFBIG, "a WAV file holds no more than 4 GB")
        self._changed |= length > self.length
        self.length = max(self.length, length)

    def flush(self) -> None:
        self._write_run()
        if not self._changed:
            return
        self._changed = False
        size, rate = 2 * self.length, self.rate
        self._file.truncate(_HEADER.size + size)  # which fills gaps with silence
        self._file.seek(0)
        self._file.write(
            _HEADER.pack(b"RIFF", 36 + size, b"WAVE", b"fmt ", 16, 1, 1, rate, 2 * rate, 2, 16, b"data", size)
        )
        self._file.flush()

    def close(self) -> None:
        with self._file:
            self.flush()

    def _write_run(self) -> None:
        samples, self._run = np.concatenate([silence(0), *self._run]), []
        if not samples.any():
            return
        self._changed = True
        place = _HEADER.size + 2 * (self._run_end - len(samples))
        self._file.seek(place)
        existing = pcm.decode(self._file.read(2 * len(samples)), "pcm16")
        samples[: len(existing)] += existing
        self._file.seek(place)
        self._file.write(pcm.encode(samples, "pcm16"))


class TrackSource:
    """Resamples one source of audio, and keeps its write position in a track."""

    def __init__(self, track: TrackWriter) -> None:
        self.track = track
        self._resampler = Resampler(track.rate, live=True)
        self._written = 0
        self._until = 0.0

    def add(self, audio: Audio, ending_at: float | None = None) -> None:
        """Append `audio` to the previous piece, unless `ending_at` shows a gap between them."""
        if ending_at is not None:
            late = ending_at - audio.seconds - self._until
            if late > GAP_SECONDS or (abs(late) > DRIFT_SECONDS and not audio.samples.any()):
                self.finish()
                self._until = max(0.0, self._until + late)
                self._written = round(self._until * self.track.rate)
        self._until += audio.seconds
        self._write(self._resampler.convert(audio))

    def finish(self) -> None:
        self._write(self._resampler.flush())

    def _write(self, samples: Samples) -> None:
        self.track.mix(self._written, samples)
        self._written += len(samples)
