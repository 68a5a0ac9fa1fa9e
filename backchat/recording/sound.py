"""Reads a recording's microphone and loudspeaker audio side by side."""

from collections.abc import Iterator

import numpy as np

from backchat.audio_io.audio import LISTENING_RATE, Audio, Resampler, Samples, silence
from backchat.recording.manifest import LOUDSPEAKER_RATE
from backchat.recording.reader import Recording

RATE = LOUDSPEAKER_RATE
BLOCKS_PER_SECOND = 5


def read_audio(recording: Recording, start: float, end: float) -> Iterator[tuple[Samples, Samples]]:
    """Yield pairs of blocks at the loudspeaker's rate: all microphones mixed, and the loudspeaker."""
    with recording.tracks() as (loudspeaker, microphones):
        end = min(end, max(track.length / track.rate for track in (loudspeaker, *microphones.values())))
        resampler, heard = Resampler(RATE), silence(0)
        position, step = round(start * LISTENING_RATE), LISTENING_RATE // BLOCKS_PER_SECOND
        last = round(end * RATE)
        for first in range(round(start * RATE), last, RATE // BLOCKS_PER_SECOND):
            count = min(RATE // BLOCKS_PER_SECOND, last - first)
            while len(heard) < count:
                mixed = sum((track.read(position, step) for track in microphones.values()), silence(step))
                heard = np.concatenate([heard, resampler.convert(Audio(mixed, LISTENING_RATE))])
                position += step
            yield heard[:count], loudspeaker.read(first, count)
            heard = heard[count:]
