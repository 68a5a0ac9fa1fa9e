"""The parts of MOSS that llama.cpp does not hold: 33 input tables and 32 audio heads."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backchat.engines.tts.moss.rows import BOOKS, CODES, DELAY_SLOT, unpack
from backchat.errors import InputError

TEXT_TABLE = "embeddings/embed_tokens.npy"
AUDIO_TABLES = [f"embeddings/emb_ext_{book:02}.npy" for book in range(BOOKS)]
HEADS = [f"lm_heads/lm_head_audio_{book:02}.npy" for book in range(BOOKS)]


class Tables:
    def __init__(self, folder: Path, width: int) -> None:
        self._text = _mapped(folder / TEXT_TABLE, DELAY_SLOT + 1, width)
        self._audio = [_mapped(folder / name, CODES + 1, width) for name in AUDIO_TABLES]
        # Widened once, since numpy multiplies f16 very slowly. The pad's row is left out: it is never chosen.
        self._heads = np.empty((BOOKS, CODES, width), np.float32)
        for book, name in enumerate(HEADS):
            self._heads[book] = _mapped(folder / name, CODES + 1, width)[:CODES]

    def embed(self, row: int) -> NDArray[np.float32]:
        """The sum of all 33 lookups. A pad has a vector like any code."""
        text, codes = unpack(row)
        vectors = [self._text[text], *(table[code] for table, code in zip(self._audio, codes, strict=True))]
        return np.asarray(np.sum(vectors, axis=0, dtype=np.float32))

    def audio_logits(self, hidden: NDArray[np.float32], books: slice) -> NDArray[np.float32]:
        heads = self._heads[books]
        return (heads.reshape(-1, len(hidden)) @ hidden).reshape(len(heads), CODES)


def _mapped(path: Path, rows: int, width: int) -> NDArray[Any]:
    try:
        table = np.asarray(np.load(path, mmap_mode="r"))
    except (ValueError, EOFError) as error:
        raise InputError(f"tts.model: cannot load {path}, which is damaged: {error}") from error
    if table.ndim != 2 or len(table) < rows or table.shape[1] != width or table.dtype.kind != "f":
        raise InputError(
            f"tts.model: {path} holds {table.shape} {table.dtype}, but the GGUF needs {(rows, width)} floats"
        )
    return table
