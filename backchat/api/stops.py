"""Ends streamed text at the first stop string, however the text is chunked."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, strings: Sequence[str]) -> None:
        self.matched = False
        self._strings = strings
        self._held = ""

    def feed(self, piece: str) -> str:
        """Return the text that is safe to emit. A suffix that could become a stop string is held back."""
        text = self._held + piece
        found = [(at + len(string), at) for string in self._strings if (at := text.find(string)) >= 0]
        if found:
            self.matched, self._held = True, ""
            return text[: min(found)[1]]
        partial_matches = (
            at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._strings)
        )
        cut = next(partial_matches, len(text))
        self._held = text[cut:]
        return text[:cut]

    def rest(self) -> str:
        return self._held
