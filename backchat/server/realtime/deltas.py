"""Turns a transcript that is still being revised into deltas, which can only append."""

from difflib import SequenceMatcher

import regex

from backchat.pipeline.text.word_errors import words_of
from backchat.pipeline.voice.speech import split_words

_LAST_MARKS = regex.compile(r"[\p{P}\s]+\Z")


class TranscriptDeltas:
    """They add up to the transcript, unless it changes a word that was sent. Then they carry on after it."""

    def __init__(self) -> None:
        self._covered = ""
        """The version of the transcript that the deltas so far stand for."""

    def settle(self, text: str) -> str:
        """The mark after the last word is held back, since the next word often changes it."""
        return self.finish(_LAST_MARKS.sub("", text))

    def finish(self, text: str) -> str:
        delta = text[self._end_of_covered(text) :]
        if delta:
            self._covered = text
        return delta

    def _end_of_covered(self, text: str) -> int:
        if text.startswith(self._covered):
            return len(self._covered)
        words = split_words(text)
        old, new = ([tuple(words_of(word)) for word in each] for each in (split_words(self._covered), words))
        *matches, _ = SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
        shift = matches[-1].b - matches[-1].a if matches else 0
        return len(_LAST_MARKS.sub("", "".join(words[: len(old) + shift])))
