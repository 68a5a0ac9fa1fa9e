"""Reads a transformers checkpoint, sharded or not, without torch."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from backchat.engines.store import with_shards

_REQUIRED = ["config.json", "tokenizer.json"]
_OPTIONAL = ["tokenizer_config.json", "generation_config.json", "chat_template.jinja"]


def choose_checkpoint(listing: Sequence[str]) -> list[str]:
    first = next((name for name in listing if re.fullmatch(r"model(-00001-of-\d+)?\.safetensors", name)), "")
    weights = with_shards(first, listing)
    if not weights or not set(_REQUIRED) <= set(listing):
        return []
    return [name for name in _OPTIONAL if name in listing] + _REQUIRED + weights


class Checkpoint:
    def __init__(self, files: Sequence[Path]) -> None:
        # It teaches numpy bfloat16, for safetensors. Imported here, since it would slow every start.
        import ml_dtypes  # noqa: F401

        self.folder = files[-1].parent
        self.config = self.json("config.json")
        self._homes: dict[str, Path] = {}
        for path in files:
            if path.suffix == ".safetensors":
                with safe_open(path, "numpy") as shard:
                    self._homes |= dict.fromkeys(shard.keys(), path)

    def json(self, name: str) -> dict[str, Any]:
        """The contents of a file beside the weights, or nothing if there is none."""
        path = self.folder / name
        return json.loads(path.read_text(encoding="utf-8-sig")) if path.exists() else {}

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        with safe_open(self._homes[name], "numpy") as shard:
            return np.asarray(shard.get_tensor(name), np.float32)
