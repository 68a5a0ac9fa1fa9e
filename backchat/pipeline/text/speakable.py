"""Turns an LLM's text, as it streams, into words that can be read aloud."""

from collections.abc import AsyncIterator

import regex

from backchat.pipeline.text.directions import is_direction

EMOTION_TAG = regex.compile(r"<(?:laugh|chuckle|sigh|cough|sniffle|groan|yawn|gasp)>")
LOOKBEHIND_CHARS = 40

# The opening and closing delimiters of blocks that are never spoken.
_HIDDEN = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<|channel>": "<channel|>",
    "```": "```",
}
_OPENS_HIDDEN = regex.compile(r"\L<openers>", openers=_HIDDEN)

# Markup that is incomplete at the end of the input so far, so that its meaning depends on what follows.
_INCOMPLETE = regex.compile(
    r"""(?x) (?:
        (?<=\n) [ \t\#>*+\-•=_|:]* (?:\[[ xX]?\]?)?
      | < (?:[/|a-zA-Z][^<>\n]{0,80})?
      | `{1,2} | ~ | !
      | \*+ (?:[ ] | [^\s*][^*\n]{0,200} (?:\*+[ \t]*)?)?
      | _+ (?:[^\s_][^_\n]{0,200} (?:_+[ \t]*)?)?
      | \( [^()\n]{0,200} (?:\)[ \t]*)?
      | !?\[ [^\[\]\n]{0,200} (?:\] (?:[ \t]* | \([^)\s]{0,500}))?
    ) \Z"""
)
_DELIMITED = regex.compile(
    r"""(?x)
        (?<![\d*]) (?P<mark>\*{1,3}) (?P<body>[^\s*][^*\n]{0,200}) (?:(?P=mark)|(?=\n)|\Z)
      | (?<!\w) (?P<mark>_{1,3}) (?P<body>[^\s_][^_\n]{0,200}) (?P=mark)
      | (?P<mark>\() (?P<body>[^()\n]{1,200}) \)
      | (?P<mark>\[) (?P<body>[^\[\]\n]{1,200}) \] (?!\()"""
)
_LINK = regex.compile(r"(?P<image>!)?\[(?P<label>[^\[\]\n]{0,200})\]\([^)\s]{0,500}\)")
_NEXT_VISIBLE = regex.compile(r"[ \t]*(.?)")

# The first pattern that matches is replaced by the text beside it. None keeps the match as it is.
_REWRITES: list[tuple[regex.Pattern[str], str | None]] = [
    (regex.compile(r"(?<=\n)[ \t\-=*_|:]{3,}(?=\n|\Z)"), ""),  # a rule, or the line under a table's head
    (regex.compile(r"(?<=\n)(?:[ \t]*(?:>|\||(?:\#{1,6}|[-*+•])[ \t]+(?:\[[ xX]\])?))+"), ""),
    (EMOTION_TAG, None),
    (regex.compile(r"<br ?/?>"), "\n"),
    (regex.compile(r"<(?:\|[^<>\s]{1,60}|/?[a-zA-Z][\w-]{0,30}(?:\|| ?/| [\w-]+=[^<>\n]{1,40})?)>"), ""),
    (regex.compile(r"(?<=\d ?)\*(?= |\d)"), "×"),
    (regex.compile(r"\|"), ","),
    (regex.compile(r"(?<=[^\W_])_(?=[^\W_])"), " "),
    (regex.compile(r"~~|[*_`\[\]]"), ""),
    (regex.compile(r"[\p{Extended_Pictographic}\p{Regional_Indicator}\p{Emoji_Modifier}]"), " "),
    (regex.compile(r"(?<![\p{L}\p{Mc}\u094d])\u200d|[\ufe0e\ufe0f\u20e3\ufffd\U000e0020-\U000e007f]"), ""),
    (regex.compile(r"(?![\n\t])\p{Cc}|\p{Cs}"), ""),
    (regex.compile(r"(?s)."), None),
]


class SpeakableText:
    """Strips markup from a reply incrementally. The output does not depend on how the input is chunked."""

    def __init__(self) -> None:
        self._text = "\n"
        self._at = 1
        self._spoken = ""
        self._hidden_until: str | None = None

    def feed(self, piece: str, *, last: bool = False) -> str:
        read, unread = self._text[: self._at][-LOOKBEHIND_CHARS:], self._text[self._at :]
        self._text, self._at = read + unread + piece, len(read)
        spoken = []
        while self._skip_hidden() and (last or not _INCOMPLETE.match(self._text, self._at)):
            spoken.append(self._read())
            self._spoken = (self._spoken + spoken[-1])[-LOOKBEHIND_CHARS:]
        return "".join(spoken)

    def _skip_hidden(self) -> bool:
        """Move past a hidden block. False if there is nothing to read yet."""
        if closer := self._hidden_until:
            end = self._text.find(closer, self._at)
            if end < 0:
                self._at = max(self._at, len(self._text) - len(closer))
                return False
            self._hidden_until = None
            self._replace_up_to(end + len(closer), "\n")
        return self._at < len(self._text)

    def _read(self) -> str:
        text, at = self._text, self._at
        if match := _OPENS_HIDDEN.match(text, at):
            self._hidden_until = _HIDDEN[match[0]]
            self._at = match.end()
            return ""
        if match := _LINK.match(text, at):
            self._replace_up_to(match.end(), "" if match["image"] else match["label"])
            return ""
        if match := _DELIMITED.match(text, at):
            return self._read_delimited(match["mark"], match["body"], match.end())
        match, spoken = next((found, said) for rule, said in _REWRITES if (found := rule.match(text, at)))
        self._at = match.end()
        return match[0] if spoken is None else spoken

    def _read_delimited(self, mark: str, body: str, end: int) -> str:
        after = _NEXT_VISIBLE.findall(self._text, pos=end)[0]
        is_footnote = mark == "[" and body.lstrip("^").isdecimal()
        if is_footnote or is_direction(mark, body, self._spoken, after):
            self._at = end
            return " "
        if mark == "(":
            self._at += 1
            return mark
        self._replace_up_to(end, body)
        return ""

    def _replace_up_to(self, end: int, replacement: str) -> None:
        """Replace the input up to `end`. The replacement is read next, so markup inside it is handled too."""
        self._text = self._text[: self._at] + replacement + self._text[end:]


async def make_speakable(pieces: AsyncIterator[str]) -> AsyncIterator[str]:
    text = SpeakableText()
    async for piece in pieces:
        if spoken := text.feed(piece):
            yield spoken
    if spoken := text.feed("", last=True):
        yield spoken
