"""Builds a long turn with no pause, and a short one that is only its last sentence."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import numpy as np
import soundfile

from backchat.cli.caller import RATE, ScriptedTurn, Signal, audible_hops, load_clip

SECONDS = 40
HOP = RATE // 100
# A quiet stretch keeps this much, as a plosive does. No VAD takes it for a pause.
QUIET_HOPS_KEPT = 5


def without_pauses(speech: Signal) -> Signal:
    kept = np.unique(audible_hops(speech)[:, None] + HOP * np.arange(QUIET_HOPS_KEPT + 1))
    return np.concatenate([speech[start : start + HOP] for start in kept])


def write_pair(
    turns: Sequence[ScriptedTurn], source: Path, repeat: int, folder: Path
) -> dict[str, ScriptedTurn]:
    """Write both clips into `folder`. Each repeat ends in another sentence."""
    plain = [turn for turn in turns if not turn.get("hesitant") and not turn.get("interrupts")] or turns
    clips = [without_pauses(load_clip(source / turn["clip"])) for turn in plain]
    ending = clips[repeat % len(clips)]
    pieces, others = [ending], cycle(reversed(clips))
    while sum(map(len, pieces)) < SECONDS * RATE:
        pieces.insert(0, next(others))
    pair = {"short": ending, "long": np.concatenate(pieces)[-SECONDS * RATE :]}
    for length, samples in pair.items():
        soundfile.write(folder / f"{length}-{repeat}.wav", samples, RATE)
    return {length: {"clip": f"{length}-{repeat}.wav"} for length in pair}
