"""A stand-in for the duplex model."""

import asyncio

from backchat.audio_io.audio import silence
from backchat.pipeline.interfaces import DuplexFrame

CHAIN = {"duplex.mode": "chain"}


class Moshi:
    """Says what it is forced to, a step later. Left free, it hums and says the next of `pieces`."""

    def __init__(self, pieces=(), step_seconds=0.02):
        self.pieces, self.step_seconds = list(pieces), step_seconds
        self.forced, self.resets, self.closed = [], [], False
        self._begun = DuplexFrame(silence(1920))

    def stream(self):
        return self

    async def step(self, heard, forced):
        assert len(heard) == 1920
        await asyncio.sleep(self.step_seconds)
        self.forced.append(forced)
        piece = self.pieces.pop(0) if self.pieces and not forced else ""
        begun = DuplexFrame(forced.samples if forced else silence(1920) + 0.1 * bool(piece), piece)
        done, self._begun = self._begun, begun
        return done

    def reset(self):
        self.resets.append(len(self.forced))

    def close(self):
        self.closed = True

    @property
    def words(self):
        return [(step, word) for step, forced in enumerate(self.forced) if forced for word in forced.words]
