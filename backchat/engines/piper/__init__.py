"""Piper voices, with the time of each word and mouth shape."""

from backchat.engines.piper.files import (
    DEFAULT_REPO,
    DEFAULT_VOICE,
    fetch,
    name_of_voice,
    settings_for,
    split_speaker,
)
from backchat.engines.piper.voice import Piper

__all__ = [
    "DEFAULT_REPO",
    "DEFAULT_VOICE",
    "Piper",
    "fetch",
    "name_of_voice",
    "settings_for",
    "split_speaker",
]
