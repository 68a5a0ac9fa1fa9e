"""Loads Moshi's language model, Mimi and the text tokenizer."""

from dataclasses import dataclass, field
from typing import Any

import torch
from moshi.models import LMModel, MimiModel, loaders
from safetensors.torch import load_file
from sentencepiece import SentencePieceProcessor

from backchat.engines.duplex.moshi.files import MoshiFiles
from backchat.engines.placement import require_extra
from backchat.errors import InputError, describe

BOOKS = 8
DELAYS = [0, *2 * [0, *7 * [1]]]
"""In steps: the text, then for Moshi and for the user a first book and seven late ones."""

# The keys of config.json that are not arguments of the model.
_ABOUT = {"model_type", "model_id", "lm_gen_config", "tts_config", "stt_config"}


@dataclass(frozen=True)
class Weights:
    lm: LMModel
    mimi: MimiModel
    words: SentencePieceProcessor
    sampling: dict[str, Any] = field(default_factory=dict)
    """What the checkpoint recommends, under the names of `LMGen`'s arguments."""


def load(files: MoshiFiles, device: str) -> Weights:
    if files.is_quantised:
        require_extra("moshi", "bitsandbytes")
    try:
        return Weights(
            _load_lm(files, device),
            loaders.get_mimi(files.mimi, device=device, num_codebooks=BOOKS),
            SentencePieceProcessor(str(files.tokenizer)),
            (files.config or {}).get("lm_gen_config", {}),
        )
    except Exception as error:
        reason = " ".join(describe(error).split())[:300]
        raise InputError(f"duplex.model: cannot load {files.lm.parent} on {device}: {reason}") from error


def _load_lm(files: MoshiFiles, device: str) -> LMModel:
    config = files.config or loaders._lm_kwargs
    shape = {key: value for key, value in config.items() if key not in _ABOUT and not key.endswith("_name")}
    if shape.get("delays") != DELAYS or shape.get("dep_q") != BOOKS or shape.get("conditioners"):
        raise ValueError("it is not a two-speaker model with Moshi's streams")
    dtype = torch.float32 if files.is_float32 else torch.bfloat16
    lm = loaders.get_moshi_lm(None, shape | {"quantize": files.is_quantised}, device="meta", dtype=dtype)
    # moshi's own loader would cast a q8 checkpoint's scales too, and then refuse to run with them.
    state = {
        name: tensor.to(dtype) if tensor.is_floating_point() and not name.endswith("_scb") else tensor
        for name, tensor in load_file(files.lm, device=device).items()
    }
    lm.load_state_dict(state, assign=True)
    return lm
