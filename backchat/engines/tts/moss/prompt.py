"""The rows that ask MOSS for a line, in the voice of a reference clip if there is one."""

import re
from pathlib import Path

from tokenizers import Tokenizer

from backchat.engines.tts.moss import rows
from backchat.engines.tts.moss.rows import Codes
from backchat.errors import InputError
from backchat.pipeline.text.speakable import EMOTION_TAG

_UNSET = ["Instruction", "Tokens", "Quality", "Sound Event", "Ambient Sound", "Language"]


class Prompts:
    def __init__(self, path: Path) -> None:
        try:
            self._tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # tokenizers raises plain exceptions
            raise InputError(f"tts.model: cannot load {path} as a tokenizer: {error}") from error
        added = [token.content for token in self._tokenizer.get_added_tokens_decoder().values()]
        markup = [*map(re.escape, added), "</?user_inst>", r"[\ud800-\udfff]"]
        self._markup = re.compile("|".join(markup))

    def rows(self, text: str, reference: Codes | None) -> list[int]:
        """On one line and without markup, so that `text` cannot pass for another field or turn."""
        said = " ".join(self._markup.sub(" ", EMOTION_TAG.sub(" ", text)).split())
        before = "user\n<user_inst>\n- Reference(s):\n"
        after = "".join(f"\n- {field}:\nNone" for field in _UNSET) + f"\n- Text:\n{said}\n</user_inst>"
        if reference is None:
            body = self._text(f"{before}None{after}")
        else:
            clip = [rows.pack(rows.USER_SLOT, codes) for codes in rows.delay(reference)]
            body = self._text(f"{before}[S1]:\n", rows.AUDIO_START) + clip + self._text(rows.AUDIO_END, after)
        reply = self._text(rows.IM_END, "\n", rows.IM_START, "assistant\n", rows.AUDIO_START)
        return self._text(rows.IM_START) + body + reply

    def _text(self, *parts: str | int) -> list[int]:
        ids: list[int] = []
        for part in parts:
            ids += (
                [part]
                if isinstance(part, int)
                else self._tokenizer.encode(part, add_special_tokens=False).ids
            )
        return rows.text_rows(ids)
