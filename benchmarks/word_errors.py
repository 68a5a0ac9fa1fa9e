"""Word error rates, and the transcripts of Whisper on its whole 30 s window to compare with."""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import platformdirs
import soxr

from backchat.audio_io.audio import LISTENING_RATE
from backchat.cli.caller import RATE, load_clip
from backchat.pipeline.text.word_errors import word_errors, words_of

# Whisper leaves these out, and is not wrong to.
_FILLERS = {"um", "uh", "hmm"}


def error_rate(said: Sequence[str], heard: Sequence[str]) -> float:
    """Return the word error rate, in percent."""
    errors = sum(
        word_errors(" ".join(_words(a)), " ".join(_words(b))) for a, b in zip(said, heard, strict=True)
    )
    return round(100 * errors / sum(len(_words(text)) for text in said), 1)


def whole_window(model: Path, clips: Sequence[Path]) -> list[str]:
    """Return each clip's transcript. They take a second each, so they are kept in the user's cache."""
    sources = [str(model).encode(), *(path.read_bytes() for path in (Path(__file__), *clips))]
    kept = (
        platformdirs.user_cache_path("backchat") / "transcripts" / f"{zlib.crc32(b''.join(sources)):08x}.json"
    )
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(_transcribe(model, clips)), encoding="utf-8")
    return json.loads(kept.read_text(encoding="utf-8"))


def _transcribe(model: Path, clips: Sequence[Path]) -> list[str]:
    from faster_whisper import WhisperModel

    whisper = WhisperModel(str(model), device="cpu", compute_type="int8")
    texts = []
    for clip in clips:
        samples = np.pad(soxr.resample(load_clip(clip), RATE, LISTENING_RATE), LISTENING_RATE // 4)
        segments, _ = whisper.transcribe(samples, beam_size=1, temperature=0, without_timestamps=True)
        texts.append("".join(segment.text for segment in segments).strip())
    return texts


def _words(text: str) -> list[str]:
    return [word for word in words_of(text) if word not in _FILLERS]
