"""Uses a recorded conversation as a regression test."""

import asyncio
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from backchat.config.loading import load_settings
from backchat.config.settings import Settings
from backchat.recording.comparison import Thresholds
from backchat.recording.reader import Recording
from backchat.recording.regression import compare_with_rerun

__all__ = ["assert_rerun"]


def assert_rerun(
    recording: str | os.PathLike[str],
    settings: Settings | None = None,
    *,
    max_word_error: float | None = None,
    max_delay: float | None = None,
    max_slowdown: float | None = None,
    same_turns: bool = False,
    same_replies: bool = False,
    trust: bool = False,
) -> None:
    """`backchat replay --rerun` for pytest. On failure, `AssertionError` shows the old and new turns."""
    __tracebackhide__ = True
    notify = logging.getLogger("backchat").warning
    work = compare_with_rerun(Recording(Path(recording)), settings or load_settings(), notify, trust=trust)
    with ThreadPoolExecutor(1) as thread:  # the test may have an event loop of its own
        comparison = thread.submit(asyncio.run, work).result()
    limits = Thresholds(max_word_error, max_delay, max_slowdown, same_turns, same_replies)
    if failures := list(comparison.failures(limits)):
        raise AssertionError("\n".join([*failures, "", str(comparison)]))
