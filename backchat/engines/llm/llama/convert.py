"""Converts a Llama-family safetensors checkpoint to GGUF, without torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from backchat.engines.checkpoint import Checkpoint
from backchat.engines.store import name_of
from backchat.errors import InputError

Weights = NDArray[np.float32]

_TYPES = {
    "q8_0": (gguf.GGMLQuantizationType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
    "f16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "f32": (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
}
_LAYER_TENSORS = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def write_gguf(checkpoint: Checkpoint, path: Path, precision: str) -> None:
    config = checkpoint.config
    if config.get("model_type") != "llama":
        raise _unsupported(checkpoint, f"it is a {config.get('model_type')} model")
    if config.get("attention_bias") or config.get("mlp_bias") or config.get("quantization_config"):
        raise _unsupported(checkpoint, "it has biases or is already quantised")
    matrix_type, file_type = _TYPES[precision]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(name_of(checkpoint.folder))
    writer.add_file_type(file_type)
    _add_shape(writer, config)
    _add_tokenizer(writer, checkpoint)
    for name, weights in _tensors(checkpoint):
        fits = weights.ndim == 2 and weights.shape[1] % gguf.GGML_QUANT_SIZES[matrix_type][0] == 0
        kind = matrix_type if fits else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quantize(weights, kind), raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _unsupported(checkpoint: Checkpoint, reason: str) -> InputError:
    return InputError(
        f"cannot convert {checkpoint.folder}: {reason}. "
        "Only Llama 3 and SmolLM2 checkpoints are converted; name a GGUF of this model instead."
    )


def _head_size(config: dict[str, Any]) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return {"rope_theta": config.get("rope_theta", 10_000), "rope_type": given.get("type", "default")} | given


def _add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(float(_rope(config)["rope_theta"]))
    writer.add_rope_dimension_count(_head_size(config))


def _tensors(checkpoint: Checkpoint) -> Iterator[tuple[str, Weights]]:
    config = checkpoint.config
    rope = _rope(config)
    if rope["rope_type"] == "llama3":
        yield "rope_freqs.weight", llama3_divisors(rope, _head_size(config))
    elif rope["rope_type"] != "default":
        raise _unsupported(checkpoint, f"it uses {rope['rope_type']} rope scaling")
    yield "token_embd.weight", checkpoint["model.embed_tokens.weight"]
    yield "output_norm.weight", checkpoint["model.norm.weight"]
    if not config.get("tie_word_embeddings"):
        yield "output.weight", checkpoint["lm_head.weight"]
    for layer in range(config["num_hidden_layers"]):
        for source, target in _LAYER_TENSORS.items():
            weights = checkpoint[f"model.layers.{layer}.{source}.weight"]
            if target in ("attn_q", "attn_k"):
                weights = interleave_halves(weights, _head_size(config))
            yield f"blk.{layer}.{target}.weight", weights


def interleave_halves(weights: Weights, head_size: int) -> Weights:
    """transformers rotates row i of a head with row i + half; llama.cpp rotates neighbours."""
    return weights.reshape(-1, 2, head_size // 2, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)


def llama3_divisors(rope: dict[str, Any], head_size: int) -> Weights:
    """How much each rotary frequency is slowed: not at all for short waves, by `factor` for long ones."""
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, head_size, 2) / head_size)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((rope["original_max_position_embeddings"] / wavelengths - low) / (high - low)).clip(0, 1)
    return np.asarray(1 / ((1 - kept) / rope["factor"] + kept), np.float32)


def _add_tokenizer(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    tokenizer = checkpoint.json("tokenizer.json")
    size = checkpoint.config["vocab_size"]
    tokens, types = [f"[PAD{index}]" for index in range(size)], [gguf.TokenType.UNUSED] * size
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer(checkpoint, tokenizer))
    for text, index in tokenizer["model"]["vocab"].items():
        tokens[index], types[index] = text, gguf.TokenType.NORMAL
    for added in tokenizer.get("added_tokens", []):
        tokens[added["id"]] = added["content"]
        types[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    # Merges, special ids and the chat template.
    gguf.SpecialVocab(checkpoint.folder, load_merges=True, n_vocab=size).add_to_gguf(writer, quiet=True)


def _pre_tokenizer(checkpoint: Checkpoint, tokenizer: dict[str, Any]) -> str:
    """llama.cpp's name for the way this tokenizer splits text before merging."""
    match (tokenizer.get("pre_tokenizer") or {}).get("pretokenizers"):
        case [{"type": "Digits"}, {"type": "ByteLevel"}]:
            return "smollm"
        case [{"type": "Split", "pattern": {"Regex": str(pattern)}}, {"type": "ByteLevel"}] if (
            r"\p{N}{1,3}" in pattern
        ):
            return "llama-bpe"
    raise _unsupported(checkpoint, "its tokenizer is of another kind")
