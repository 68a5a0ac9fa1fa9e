"""Packages that add engines by entry points, as they lie on disk once installed."""

ENGINES = """
import asyncio, sys, time
import numpy as np
from backchat import Audio, InputError

closed = []

class Hum:
    def __init__(self, settings):
        pass

    async def speak(self, text):
        yield Audio(np.full(80 * len(text), 0.1), 8000)

    async def aclose(self):
        closed.append("voice")

class Stuck(Hum):
    async def speak(self, text):
        yield await asyncio.to_thread(time.sleep, 1000)

class Fixed:
    async def transcribe(self, audio):
        return "Please bring me a cup of coffee and some water before we leave the house."

    def close(self):
        closed.append("recogniser")

async def fixed(settings):
    return Fixed()

def raises(settings):
    raise KeyError("licence")

def refuses(settings):
    raise InputError("tts.model is needed")

def exits(settings):
    sys.exit(3)

def slow(settings):
    time.sleep(2)

def wrong(settings):
    return "a string"
"""


def install(folder, package, voices=None, recognisers=None):
    """`voices` and `recognisers` map each name to an attribute of `ENGINES`, or to `module:attribute`."""
    (folder / f"{package}.py").write_text(ENGINES)
    info = folder / f"{package}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    lines = []
    for group, entries in [("backchat.voices", voices), ("backchat.recognisers", recognisers)]:
        lines.append(f"[{group}]")
        for name, target in (entries or {}).items():
            lines.append(f"{name} = {target if ':' in target else f'{package}:{target}'}")
    (info / "entry_points.txt").write_text("\n".join(lines))
