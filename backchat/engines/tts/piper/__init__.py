"""Piper voices, with the time of each word and mouth shape."""

from backchat.engines.tts.piper.files import (
    DEFAULT_REPO,
    DEFAULT_VOICE,
    fetch,
    name_of_voice,
    settings_for,
    split_speaker,
)
from backchat.engines.tts.piper.voice import Piper

__all__ = [
    "DEFAULT_REPO",
    "DEFAULT_VOICE",
    "Piper",
    "fetch",
    "name_of_voice",
    "settings_for",
    "split_speaker",
]
