"""Reads a transformers checkpoint, sharded or not, without torch."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from backchat.engines.store import with_shards
from backchat.errors import InputError

_REQUIRED = ["config.json", "tokenizer.json"]
_OPTIONAL = ["tokenizer_config.json", "generation_config.json", "chat_template.jinja"]


def choose_checkpoint(listing: Sequence[str], *, with_config: bool = True, weights: str = "") -> list[str]:
    required = _REQUIRED if with_config else _REQUIRED[1:]
    first = next((name for name in listing if re.fullmatch(r"model(-00001-of-\d+)?\.safetensors", name)), "")
    shards = with_shards(weights or first, listing)
    if not shards or not set(required) <= set(listing):
        return []
    return [name for name in _OPTIONAL if name in listing] + required + shards


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is not a JSON object: {error}") from error


class Checkpoint:
    def __init__(self, files: Sequence[Path], config: Path | None = None) -> None:
        # This adds bfloat16 to numpy, for safetensors. Imported here, since it would slow every start.
        import ml_dtypes  # noqa: F401

        self.folder = files[-1].parent
        self.config = _read_json(config or self.folder / "config.json")
        self._homes: dict[str, Path] = {}
        for path in files:
            if path.suffix == ".safetensors":
                try:
                    with safe_open(path, "numpy") as shard:
                        self._homes |= dict.fromkeys(shard.keys(), path)
                except SafetensorError as error:
                    raise InputError(f"cannot convert {path}, which is damaged: {error}") from error

    def json(self, name: str) -> dict[str, Any]:
        """The contents of a file beside the weights, or nothing if there is none."""
        path = self.folder / name
        return _read_json(path) if path.exists() else {}

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        with safe_open(self._homes[name], "numpy") as shard:
            return np.asarray(shard.get_tensor(name), np.float32)
