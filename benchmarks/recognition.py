"""Word errors of Whisper as it follows speech, against the same model on its whole 30 s window.

It exits with 1 if the rolling errors of any set are more than a point higher.
"""

import argparse
import asyncio
import io
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
import soundfile
from faster_whisper import WhisperModel

from backchat.audio_io.audio import LISTENING_RATE, Audio, Samples
from backchat.cli.caller import ROOM_NOISE_RMS, read_script
from backchat.config.settings import AsrSettings, RuntimeSettings
from backchat.engines.asr.whisper import files
from backchat.engines.asr.whisper.recogniser import Whisper
from backchat.engines.asr.whisper.stream import WhisperStream
from backchat.engines.store import ModelStore
from backchat.pipeline.scheduling.deadline import Deadline
from backchat.pipeline.scheduling.scheduler import ComputeScheduler
from benchmarks import turn_set
from benchmarks.word_errors import error_rate

Clip = tuple[str, Samples]

HOP = LISTENING_RATE // 5
BEFORE, AFTER = round(0.4 * LISTENING_RATE), round(0.05 * LISTENING_RATE)
SENTENCES = {
    "de": [
        "Wie weit ist es bis zur nächsten Stadt?",
        "Ich möchte ein Zimmer für diese Nacht.",
        "Kannst du mir bitte eine Geschichte erzählen?",
        "Morgen wird es wahrscheinlich den ganzen Tag regnen.",
        "Mein Bruder arbeitet seit vielen Jahren im Krankenhaus.",
        "Was kostet das Brot?",
    ],
    "es": [
        "¿Dónde está la estación de tren?",
        "Quiero una habitación para esta noche.",
        "¿Puedes contarme una historia, por favor?",
        "Mañana va a llover durante todo el día.",
        "Mi hermano trabaja en el hospital desde hace muchos años.",
        "¿Cuánto cuesta el pan?",
    ],
}


def scripted(script: Path) -> Iterator[tuple[str, list[Clip]]]:
    sets: dict[str, list[Clip]] = {}
    for turn in read_script(script):
        audio = Audio(*soundfile.read(script.parent / turn["clip"], dtype="float32"))
        is_lone = len(turn["text"].split()) == 1
        name = "lone words" if is_lone else "recorded" if turn.get("voice") == "recorded" else "sentences"
        sets.setdefault(name, []).append((turn["text"], audio.resampled(LISTENING_RATE).samples))
    yield from sets.items()


def by_espeak(language: str) -> Iterator[Clip]:
    for text in SENTENCES[language]:
        for voice in (language, f"{language}+f3"):
            command = ["espeak-ng", "-v", voice, "-s", "150", "--stdout", text]
            wav = subprocess.run(command, capture_output=True, check=True).stdout
            yield (
                text,
                Audio(*soundfile.read(io.BytesIO(wav), dtype="float32")).resampled(LISTENING_RATE).samples,
            )


async def rolling(whisper: Whisper, samples: Samples) -> str:
    stream = WhisperStream(whisper)
    for end in range(BEFORE + HOP, len(samples), HOP):
        await stream.partial(samples[:end], (), Deadline.now())
    return await stream.transcribe(samples, (), Deadline.now())


async def compare(name: str, language: str, clips: Sequence[Clip]) -> bool:
    folder = files.fetch(ModelStore(None, print), AsrSettings(language=language))
    threads, random = RuntimeSettings().threads, np.random.default_rng(0)
    reference = WhisperModel(str(folder), device="cpu", compute_type="int8", cpu_threads=threads)
    ours, whole = [], []
    with closing(Whisper(folder, language, threads, ComputeScheduler())) as whisper:
        for _, clip in clips:
            samples = np.pad(clip, (BEFORE, AFTER))
            samples += random.normal(0, ROOM_NOISE_RMS, len(samples)).astype(np.float32)
            ours.append(await rolling(whisper, samples))
            segments, _ = reference.transcribe(
                samples, language, beam_size=1, temperature=0, without_timestamps=True
            )
            whole.append("".join(segment.text for segment in segments))
    said = [text for text, _ in clips]
    errors, limit = error_rate(said, ours), error_rate(said, whole)
    is_met = errors <= limit + 1
    words = sum(len(text.split()) for text in said)
    print(f"{name:<14}{words:>8}{errors:>10}{limit:>14}   {'ok' if is_met else 'MISSED'}", flush=True)
    return is_met


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--script", type=Path, help="English [[turn]] tables, each with a `clip` and its `text`"
    )
    script = parser.parse_args().script
    sets = [(name, "en", clips) for name, clips in scripted(script or turn_set.script("held_out"))]
    if not script:
        sets += [(f"espeak-ng {language}", language, list(by_espeak(language))) for language in SENTENCES]
    print(f"{'errors, %':<14}{'words':>8}{'rolling':>10}{'whole window':>14}")
    return not all([await compare(*each) for each in sets])


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
