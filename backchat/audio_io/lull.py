"""Tells when a room has been still for so long that its audio can be handed on in batches.

Waking a processor costs more than the work on one block. All of the audio is still heard, and in order.
"""

import numpy as np

from backchat.audio_io.audio import Samples

BATCH_SECONDS = 0.2
"""The longest that audio waits in a lull."""
STILL_SECONDS = 3.0
"""Long enough for the last turn to have ended."""
USUAL_SECONDS = 1.0
# A block ends a lull if its power is RISE times the usual, or over LOUD.
RISE, LOUD = 4.0, 0.01**2


class Lull:
    def __init__(self) -> None:
        self._usual_power = 0.0
        self._still_seconds = 0.0

    def lasts_through(self, block: Samples, seconds: float) -> bool:
        """Take the next block, and tell whether it may wait."""
        power = float(np.add.reduce(block * block, axis=None)) / max(1, block.size)
        is_still = power <= min(LOUD, RISE * self._usual_power)
        self._still_seconds = self._still_seconds + seconds if is_still else 0.0
        # Capped, so that a loud sound does not hide a soft one after it.
        self._usual_power += (min(LOUD, power) - self._usual_power) * min(1.0, seconds / USUAL_SECONDS)
        return self._still_seconds > STILL_SECONDS
