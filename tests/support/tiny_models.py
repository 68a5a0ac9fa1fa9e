"""Writes a tiny Orpheus, SNAC and Moshi, in their real formats and architectures, with random weights.

Usage: python tests/support/tiny_models.py DIR

Only Mimi's weights are real: `kyutai/mimi` (CC-BY 4.0, Kyutai), renamed for the `moshi` package.
"""

import io
import json
import re
import sys
from pathlib import Path

import gguf
import numpy as np
import sentencepiece
import torch
from huggingface_hub import hf_hub_download
from moshi.models import loaders
from safetensors.torch import load_file, save_file
from snac import SNAC

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.support import public_files, tiny_gguf

ORPHEUS_TOKENS = 156_940
ORPHEUS_LAYERS = 2
ROPE_BASE = 500_000
SNAC_CONFIG = {
    "sampling_rate": 24_000,
    "encoder_dim": 48,
    "encoder_rates": [2, 4, 8, 8],
    "decoder_dim": 1024,
    "decoder_rates": [8, 8, 4, 2],
    "attn_window_size": None,
    "codebook_size": 4096,
    "codebook_dim": 8,
    "vq_strides": [4, 2, 1],
    "noise": True,
    "depthwise": True,
}
TINY_SNAC = SNAC_CONFIG | {"encoder_dim": 2, "decoder_dim": 32, "noise": False}
TINY_MOSHI = loaders._lm_kwargs | {
    "dim": 32,
    "num_heads": 2,
    "num_layers": 2,
    "text_card": 64,
    "depformer_dim": 16,
    "depformer_dim_feedforward": 64,
    "depformer_num_heads": 2,
    "depformer_num_layers": 1,
    "context": 50,
}
WORDS = "The capital of France is Paris. A quick brown fox jumps over the lazy dog, and waves: hello!"


def add_orpheus_vocabulary(writer):
    """Llama 3's real tokens, then Orpheus's own."""
    fields = gguf.GGUFReader(public_files.vocabulary("llama-bpe")).fields
    tokens, types, merges = (
        fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type", "merges")
    )
    added = [f"<custom_token_{n}>" for n in range(ORPHEUS_TOKENS - len(tokens) - 1)] + ["<|audio|>"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    writer.add_token_list(tokens + added)
    writer.add_token_types(types + [gguf.TokenType.USER_DEFINED.value] * len(added))
    writer.add_token_merges(merges)
    writer.add_bos_token_id(128_000)
    writer.add_eos_token_id(128_009)
    writer.add_vocab_size(ORPHEUS_TOKENS)


def orpheus_weights():
    weights = tiny_gguf.random_weights(ORPHEUS_TOKENS, ORPHEUS_LAYERS)
    return weights | {"output": np.random.default_rng(1).normal(0, 0.5, weights["token_embd"].shape)}


def write_orpheus(path):
    writer = gguf.GGUFWriter(path, "llama")
    tiny_gguf.add_shape(writer, ORPHEUS_LAYERS, context=131_072)
    writer.add_rope_freq_base(ROPE_BASE)
    add_orpheus_vocabulary(writer)
    tiny_gguf.finish(writer, orpheus_weights())


def write_snac(folder, config=TINY_SNAC):
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    (folder / "config.json").write_text(json.dumps(config))
    torch.save(SNAC(**config).state_dict(), folder / "pytorch_model.bin")
    return folder


def real_mimi():
    """The weights of `kyutai/mimi`, which is in transformers' layout, under moshi's names."""
    theirs = load_file(hf_hub_download("kyutai/mimi", "model.safetensors"))
    renames = [
        (r"^(..coder)\.model\.", r"\1.layers."),
        (r"(convtr|conv)(\.\1)+\.", "conv."),
        (r"_transformer\.transformer\.", "_transformer."),
        ("norm1", "input_layernorm"),
        ("norm2", "post_attention_layernorm"),
        (r"linear(\d)", r"mlp.fc\1"),
        ("layer_scale_1", "self_attn_layer_scale"),
        ("layer_scale_2", "mlp_layer_scale"),
        (r"out_projs\.0", "o_proj"),
        ("rvq_first", "semantic_residual_vector_quantizer"),
        ("rvq_rest", "acoustic_residual_vector_quantizer"),
        (r"\.vq\.", "."),
        (r"_codebook\._?", "codebook."),
        ("embedding_sum", "embed_sum"),
    ]
    ours = {}
    for key in loaders.get_mimi(None).state_dict():
        name = key
        for pattern, replacement in renames:
            name = re.sub(pattern, replacement, name)
        if "in_projs.0" in name:
            q, k, v = (theirs[name.replace("in_projs.0", f"{part}_proj")] for part in "qkv")
            paired = [part.view(8, 2, 32, -1).transpose(1, 2).reshape(part.shape) for part in (q, k)]
            ours[key] = torch.cat([*paired, v])
        else:
            ours[key] = theirs[name]
    return ours


def write_text_tokenizer(folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([WORDS] * 9),
        model_writer=model,
        model_type="bpe",
        vocab_size=64,
        pad_id=3,
        minloglevel=2,
    )
    (folder / loaders.TEXT_TOKENIZER_NAME).write_bytes(model.getvalue())


def write_moshi(folder):
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    save_file(
        loaders.get_moshi_lm(None, TINY_MOSHI, dtype=torch.float32).state_dict(), folder / loaders.MOSHI_NAME
    )
    save_file(real_mimi(), folder / loaders.MIMI_NAME)
    (folder / "config.json").write_text(json.dumps(TINY_MOSHI | {"model_type": "moshi"}))
    write_text_tokenizer(folder)


def write_all(folder):
    folder.mkdir(parents=True, exist_ok=True)
    write_orpheus(folder / "orpheus.gguf")
    write_snac(folder / "snac")
    write_moshi(folder / "moshi")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_all(Path(sys.argv[1]))
