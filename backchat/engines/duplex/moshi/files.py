"""Finds a Moshi checkpoint, and tells PyTorch's from those for Moshi's other runtimes."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from backchat.config.settings import DuplexSettings
from backchat.engines.store import Layout, ModelStore
from backchat.errors import InputError

DEFAULT_REPO = "kyutai/moshiko-pytorch-bf16"
CACHE_BYTES_PER_SLOT = 1.57e9


@dataclass(frozen=True)
class MoshiFiles:
    lm: Path
    mimi: Path
    tokenizer: Path
    config: dict[str, Any] | None
    """None for the original 7B model, whose repos have no config."""
    is_quantised: bool
    is_float32: bool


def _for_another_runtime(name: str, runtime: str) -> InputError:
    speaker = "moshika" if "moshika" in name else "moshiko"
    return InputError(
        f"duplex.model: {name} is a checkpoint for {runtime}, and backchat runs Moshi on PyTorch. "
        f"Use kyutai/{speaker}-pytorch-bf16 or kyutai/{speaker}-pytorch-q8."
    )


def _locate(settings: DuplexSettings) -> tuple[str, Layout]:
    name = settings.model or DEFAULT_REPO
    if match := re.fullmatch(r"[\w.-]+/[\w.-]*-(candle|mlx)\b[\w.-]*", name):
        raise _for_another_runtime(name, match[1].replace("mlx", "MLX"))
    if name.endswith(".gguf"):
        raise _for_another_runtime(name, "candle")

    def choose(listing: Sequence[str]) -> list[str]:
        def first(pattern: str) -> list[str]:
            return [file for file in listing if re.fullmatch(pattern, file)][:1]

        lm = first(r"model\.safetensors") or first(r"model\.q\d\.safetensors")
        if not lm and first(r".*\.gguf"):
            raise _for_another_runtime(name, "candle")
        needed = first(r"tokenizer.*\.model") + first(r"(tokenizer|mimi).*\.safetensors") + lm
        return first(r"config\.json") + needed if len(needed) == 3 else []

    return name, Layout("model.safetensors, Mimi's tokenizer-*.safetensors and a tokenizer*.model", choose)


def memory_needed(store: ModelStore, settings: DuplexSettings) -> int:
    weights = store.size("duplex.model", *_locate(settings))
    # The cache is the 7B model's, scaled down for a smaller file.
    return weights + round(settings.slots * CACHE_BYTES_PER_SLOT * min(1, weights / 8e9))


def fetch(store: ModelStore, settings: DuplexSettings) -> MoshiFiles:
    name, layout = _locate(settings)
    files = store.files("duplex.model", name, layout)
    if len(files) == 1:
        raise InputError(f"duplex.model: {name} is a file; name a folder that holds {layout.wanted}")
    *config, tokenizer, mimi, lm = files
    try:
        with safe_open(lm, "numpy") as weights:
            types = {key: weights.get_slice(key).get_dtype() for key in weights.keys()}  # noqa: SIM118
        options = json.loads(config[0].read_text(encoding="utf-8-sig")) if config else None
    except (SafetensorError, ValueError) as error:
        raise InputError(f"duplex.model: cannot read {lm} or its config: {error}") from error
    if any(key.startswith("depformer.slices.") or key.endswith(".scales") for key in types):
        raise _for_another_runtime(name, "MLX")
    if any(key.startswith("depformer.0.") for key in types):
        raise _for_another_runtime(name, "candle")
    if "text_emb.weight" not in types:
        raise InputError(f"duplex.model: {lm} is not a Moshi model")
    is_quantised = any(key.endswith("_scb") for key in types)
    return MoshiFiles(lm, mimi, tokenizer, options, is_quantised, types["text_emb.weight"] == "F32")
