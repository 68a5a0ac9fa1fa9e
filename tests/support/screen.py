"""As much of a terminal as a live display uses."""

import io
import re

from rich.cells import cell_len

_TOKEN = re.compile(r"\x1b\[[?\d;]*[A-Za-z]|[\r\n]|[^\x1b\r\n]+")


class Screen(io.StringIO):
    def __init__(self, columns):
        super().__init__()
        self.columns = columns

    def isatty(self):
        return True

    @property
    def lines(self):
        """What is left to see. A line that is too long takes two rows, which erasing one does not clear."""
        rows, at = {}, 0
        for token in _TOKEN.findall(self.getvalue()):
            if token in ("\n", "\x1b[1A"):
                at += 1 if token == "\n" else -1
            elif token == "\x1b[2K":
                rows.pop(at, None)
            elif token[0] not in "\x1b\r":
                for character in token:
                    at += cell_len(rows.get(at, "") + character) > self.columns
                    rows[at] = rows.get(at, "") + character
        return [row.rstrip() for _, row in sorted(rows.items()) if row.strip()]
