"""eSpeak NG as a backchat voice. `pyproject.toml` registers it as `tts.engine=espeak`."""

import asyncio
import io
import shutil
import wave
from collections.abc import AsyncIterator
from contextlib import suppress
from subprocess import PIPE

import numpy as np

from backchat import Audio, BackchatError, InputError, Settings

WORDS_PER_MINUTE = 175


class Espeak:
    def __init__(self, settings: Settings) -> None:
        if not shutil.which("espeak-ng"):
            raise InputError("espeak-ng is not installed: run `apt install espeak-ng` or the like")
        self.voices = [settings.tts.voice or "en-us", *settings.tts.voices]

    async def speak(self, text: str, voice: str, speed: float) -> AsyncIterator[Audio]:
        options = ["--stdin", "--stdout", "-b", "1", "-v", voice, "-s", str(round(WORDS_PER_MINUTE * speed))]
        process = await asyncio.create_subprocess_exec(
            "espeak-ng", *options, stdin=PIPE, stdout=PIPE, stderr=PIPE
        )
        try:
            # The text comes from an LLM, so it goes by stdin, where it cannot be taken for an option.
            sound, complaint = await process.communicate(text.encode(errors="replace"))
        finally:  # also reached on barge-in
            if process.returncode is None:
                with suppress(ProcessLookupError):
                    process.kill()
                await process.wait()
        if process.returncode or not sound:
            raise BackchatError(f"espeak-ng -v {voice}: {complaint.decode(errors='replace').strip()}")
        with wave.open(io.BytesIO(sound)) as file:
            samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
            yield Audio(samples.astype(np.float32) / 32768, file.getframerate())
