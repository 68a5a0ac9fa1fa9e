"""Custom pronunciations. A clause is respelled for synthesis, and the speech gets the original text back."""

import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np
import regex

from backchat.pipeline.text.speakable import EMOTION_TAG
from backchat.pipeline.voice.speech import UNSPACED, Speech, Word, split_words

FIRST_MARK = 0xF0000
MARK = regex.compile("([\U000f0000-\U0010ffff])")
"""A private-use character that stands for a word given in IPA. Any in the input are removed."""

_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED}]]"
_CLITIC = r"['’](?i:s|d|ll|re|ve)\b"
# "Kel's" contains the token Kel, but "don't" does not contain Don.
_TOKEN = regex.compile(
    rf"(?V1){EMOTION_TAG.pattern}|{_LETTER}+(?:(?!{_CLITIC})['’]{_LETTER}+)*|(?<={_LETTER}){_CLITIC}|\S"
)
_IPA = regex.compile(r"/([^/]+)/")

Phrase = tuple[str, ...]


@dataclass(frozen=True)
class Respelling:
    written: str
    said: str
    sounds: tuple[str, ...]
    """The IPA for each `MARK` in `said`, which count up from `FIRST_MARK`."""
    anchors: tuple[tuple[int, int], ...]
    """Pairs of corresponding offsets in `written` and in `said`."""

    def restore(self, speech: Speech) -> Speech:
        """Return the speech of `said` with the text and the word timings of `written`."""
        if self.said == self.written:
            return speech
        return replace(speech, text=self.written, words=tuple(self._retime(speech.words)))

    def _retime(self, said: Sequence[Word]) -> Iterator[Word]:
        if not said:
            return
        edges = list(accumulate((len(word.text) for word in said), initial=0))

        def time_at(offset: float, index: int) -> float:
            word = said[index - 1]
            return float(np.interp(offset, edges[index - 1 : index + 1], (word.start, word.end)))

        words = split_words(self.written)
        anchors = np.array(self.anchors)
        offsets = np.interp(list(accumulate(map(len, words), initial=0)), anchors[:, 0], anchors[:, 1])
        for word, (first, last) in zip(words, pairwise(offsets), strict=True):
            start = time_at(first, bisect_right(edges, first, 1, len(said)))
            yield Word(word, start, time_at(last, bisect_left(edges, last, 1, len(said))))


class Lexicon:
    """Words or phrases, each with a respelling, or with IPA between slashes. The longest match wins."""

    def __init__(self, entries: Iterable[tuple[str, str]] = ()) -> None:
        self._entries: dict[Phrase, str] = {}
        self._lengths: dict[str, set[int]] = {}
        for written, said in entries:
            phrase, said = _folded(_TOKEN.findall(written)), " ".join(MARK.sub(" ", said).split())
            if phrase and said.strip("/ "):
                self._entries[phrase] = said
                self._lengths.setdefault(phrase[0], set()).add(len(phrase))

    def __len__(self) -> int:
        return len(self._entries)

    def respell(self, clause: str, *, ipa: bool) -> Respelling:
        """Without `ipa`, a word that is given in IPA stays as it is written."""
        text = MARK.sub(" ", clause)
        said, copied, anchors = "", 0, [(0, 0)]
        sounds: dict[str, int] = {}
        for start, end, entry in self._matches(text):
            if sound := _IPA.fullmatch(entry):
                if not ipa:
                    continue
                entry = chr(FIRST_MARK + sounds.setdefault(sound[1].strip(), len(sounds)))
            said += text[copied:start]
            anchors += [(start, len(said)), (end, len(said) + len(entry))]
            said, copied = said + entry, end
        said += text[copied:]
        return Respelling(clause, said, tuple(sounds), (*anchors, (len(clause), len(said))))

    def _matches(self, text: str) -> Iterator[tuple[int, int, str]]:
        tokens = list(_TOKEN.finditer(text)) if self._entries else []
        folded, at = _folded(token[0] for token in tokens), 0
        while at < len(tokens):
            phrases = (folded[at : at + length] for length in self._lengths.get(folded[at], ()))
            if phrase := max(filter(self._entries.__contains__, phrases), key=len, default=()):
                yield tokens[at].start(), tokens[at + len(phrase) - 1].end(), self._entries[phrase]
            at += len(phrase) or 1


NO_LEXICON = Lexicon()


def _folded(tokens: Iterable[str]) -> Phrase:
    return tuple(unicodedata.normalize("NFC", token.casefold()).replace("’", "'") for token in tokens)
