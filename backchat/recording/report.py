"""One self-contained page that shows and plays a recording."""

import base64
import hashlib
import io
from collections.abc import Sequence
from pathlib import Path

import jinja2
import numpy as np
import soundfile
from markupsafe import Markup

from backchat import events
from backchat.recording.exchanges import exchanges_in
from backchat.recording.reader import Recording
from backchat.recording.sound import RATE, read_audio

COLUMNS = 1500
PEAK_SAMPLES = RATE // 100
STAGES = ("recogniser", "llm", "voice", "waiting")
_PAGE = Path(__file__).with_name("page")


def report(
    recording: Recording, history: Sequence[events.Event], start: float, end: float, notes: Sequence[str]
) -> str:
    audio, peaks = io.BytesIO(), [np.zeros((0, 2), np.float32)]
    with soundfile.SoundFile(audio, "w", RATE, channels=1, format="OGG") as file:
        for heard, played in read_audio(recording, start, end):
            file.write((heard + played).clip(-1, 1))
            edges = np.arange(0, len(heard), PEAK_SAMPLES)
            peaks.append(np.maximum.reduceat(np.abs(np.column_stack([heard, played])), edges))
    levels = np.concatenate(peaks)
    exchanges = exchanges_in(history)
    delays = [exchange.delay.total for exchange in exchanges if exchange.delay]
    script = (_PAGE / "report.js").read_text("utf-8")
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(_PAGE), autoescape=True, trim_blocks=True)
    return templates.get_template("report.html").render(
        title=recording.path.absolute().name,
        manifest=recording.manifest,
        start=start,
        seconds=max(len(levels) * PEAK_SAMPLES / RATE, 0.01),
        columns=max(1, min(COLUMNS, len(levels))),
        waveforms={"microphone": _waveform(levels[:, 0]), "loudspeaker": _waveform(levels[:, 1])},
        audio=base64.b64encode(audio.getvalue()).decode(),
        exchanges=exchanges,
        stages=STAGES,
        median_delay=float(np.median(delays)) if delays else None,
        longest_delay=max([*delays, 0.001]),
        notes=[*notes, *recording.faults, *(e.message for e in history if isinstance(e, events.Notice))],
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _waveform(levels: np.ndarray) -> str:
    """Return a waveform as SVG polygon points from -100 to 100. The square root makes quiet sound visible."""
    if not len(levels):
        return ""
    edges = np.linspace(0, len(levels), min(COLUMNS, len(levels)), endpoint=False).astype(int)
    heights = np.maximum(1, np.sqrt(np.maximum.reduceat(levels, edges).clip(0, 1)) * 100).round().astype(int)
    top = [f"{x},{-height}" for x, height in enumerate(heights)]
    bottom = [f"{x},{height}" for x, height in enumerate(heights)]
    return " ".join(top + bottom[::-1])
