"""For tests that run the command line: code to run before it, and readers of its output."""

import json

import soundfile

from backchat import Audio

NO_PORTAUDIO = """
import ctypes.util
find = ctypes.util.find_library
ctypes.util.find_library = lambda name: None if "portaudio" in name else find(name)
"""
NO_NETWORK = """
import os, sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(77))
"""


def events_of(result, kind=None):
    assert result.returncode == 0, result.stderr
    return [event for event in map(json.loads, result.stdout.splitlines()) if kind in (None, event["type"])]


def read(path):
    return Audio(*soundfile.read(path, dtype="float32")).resampled(16_000).samples
