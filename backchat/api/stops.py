"""Ends streamed text at the first stop string, however the text is cut into pieces."""

from collections.abc import Sequence


class Stops:
    def __init__(self, strings: Sequence[str]) -> None:
        self.met = False
        self._strings = strings
        self._held = ""

    def feed(self, piece: str) -> str:
        """What may be shown now. An ending that could become a stop string is held back."""
        text = self._held + piece
        found = [(at + len(string), at) for string in self._strings if (at := text.find(string)) >= 0]
        if found:
            self.met, self._held = True, ""
            return text[: min(found)[1]]
        unsure = (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._strings))
        cut = next(unsure, len(text))
        self._held = text[cut:]
        return text[:cut]

    def rest(self) -> str:
        return self._held
