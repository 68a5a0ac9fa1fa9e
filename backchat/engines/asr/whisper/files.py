"""Finds a Whisper model, and converts a transformers checkpoint to CTranslate2's layout without torch."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from backchat.config.settings import AsrSettings
from backchat.engines.checkpoint import Checkpoint, choose_checkpoint
from backchat.engines.store import Layout, ModelStore, name_of
from backchat.errors import InputError


def _choose(listing: Sequence[str]) -> list[str]:
    vocabulary = "vocabulary.json" if "vocabulary.json" in listing else "vocabulary.txt"
    converted = ["config.json", "tokenizer.json", vocabulary, "model.bin"]
    return converted if set(converted) <= set(listing) else choose_checkpoint(listing)


LAYOUT = Layout("config.json and tokenizer.json, with model.safetensors or CTranslate2's model.bin", _choose)


def fetch(store: ModelStore, settings: AsrSettings) -> Path:
    """The folder of a CTranslate2 model."""
    default = "openai/whisper-base.en" if settings.language == "en" else "openai/whisper-base"
    files = store.files("asr.model", settings.model or default, LAYOUT)
    if len(files) == 1:
        raise InputError(f"asr.model: {files[0]} is a file; name a folder that holds {LAYOUT.wanted}")
    if files[-1].name == "model.bin":
        return files[-1].parent
    return store.converted(
        f"{name_of(files[-1].parent)}-int8", files, lambda folder: convert(Checkpoint(files), folder)
    )


def convert(checkpoint: Checkpoint, folder: Path) -> None:
    from ctranslate2.specs import WhisperSpec  # imports torch if that is installed, which is slow

    config = checkpoint.config
    if config.get("model_type") != "whisper":
        raise InputError(
            f"asr.model: {checkpoint.folder} holds a {config.get('model_type')} model, not Whisper"
        )
    spec = WhisperSpec(
        config["encoder_layers"],
        config["encoder_attention_heads"],
        config["decoder_layers"],
        config["decoder_attention_heads"],
    )
    _fill_encoder(spec.encoder, checkpoint)
    _fill_decoder(spec.decoder, checkpoint)

    tokenizer = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json"))
    tokens = [tokenizer.id_to_token(index) for index in range(tokenizer.get_vocab_size())]
    timestamps = [f"<|{step / 50:.2f}|>" for step in range(config["vocab_size"] - len(tokens))]
    spec.register_vocabulary(tokens + timestamps)
    generation = config | checkpoint.json("generation_config.json")
    spec.config.suppress_ids = generation.get("suppress_tokens") or []
    spec.config.suppress_ids_begin = generation.get("begin_suppress_tokens") or []
    spec.config.lang_ids = sorted(generation.get("lang_to_id", {}).values())
    spec.config.alignment_heads = generation.get("alignment_heads", [])

    spec.validate()
    spec.optimize("int8")
    spec.save(str(folder))
    shutil.copyfile(checkpoint.folder / "tokenizer.json", folder / "tokenizer.json")


def _fill_encoder(encoder: Any, weights: Checkpoint) -> None:
    _fill_linear(encoder.conv1, weights, "model.encoder.conv1")
    _fill_linear(encoder.conv2, weights, "model.encoder.conv2")
    _fill_stack(encoder, weights, "model.encoder")


def _fill_decoder(decoder: Any, weights: Checkpoint) -> None:
    decoder.embeddings.weight = weights["model.decoder.embed_tokens.weight"]
    decoder.projection.weight = weights["model.decoder.embed_tokens.weight"]
    _fill_stack(decoder, weights, "model.decoder")
    for index, layer in enumerate(decoder.layer):
        name = f"model.decoder.layers.{index}.encoder_attn"
        _fill_attention(layer.attention, weights, name, fused=["q", "kv"])


def _fill_stack(stack: Any, weights: Checkpoint, name: str) -> None:
    stack.position_encodings.encodings = weights[f"{name}.embed_positions.weight"]
    _fill_norm(stack.layer_norm, weights, f"{name}.layer_norm")
    for index, layer in enumerate(stack.layer):
        prefix = f"{name}.layers.{index}"
        _fill_attention(layer.self_attention, weights, f"{prefix}.self_attn", fused=["qkv"])
        _fill_norm(layer.ffn.layer_norm, weights, f"{prefix}.final_layer_norm")
        _fill_linear(layer.ffn.linear_0, weights, f"{prefix}.fc1")
        _fill_linear(layer.ffn.linear_1, weights, f"{prefix}.fc2")


def _fill_attention(attention: Any, weights: Checkpoint, name: str, fused: list[str]) -> None:
    _fill_norm(attention.layer_norm, weights, f"{name}_layer_norm")
    for linear, parts in zip(attention.linear, [*fused, ["out"]], strict=True):
        _fill_linear(linear, weights, *(f"{name}.{part}_proj" for part in parts))


def _fill_linear(linear: Any, weights: Checkpoint, *names: str) -> None:
    """Stacks the named layers into one. A key projection has no bias, so it gets zeros."""
    matrices = [weights[f"{name}.weight"] for name in names]
    biases = [
        weights[f"{name}.bias"] if f"{name}.bias" in weights else np.zeros(len(matrix), np.float32)
        for name, matrix in zip(names, matrices, strict=True)
    ]
    linear.weight, linear.bias = np.concatenate(matrices), np.concatenate(biases)


def _fill_norm(norm: Any, weights: Checkpoint, name: str) -> None:
    norm.gamma, norm.beta = weights[f"{name}.weight"], weights[f"{name}.bias"]
