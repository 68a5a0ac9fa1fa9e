"""Tiny GGUF files with real architectures and random weights."""

import gguf
import numpy as np

from tests.support import public_files

WIDTH, HEADS, HEAD_SIZE, FEED_FORWARD, LAYERS = 64, 2, 32, 128, 6
SLIDING_WINDOW = 16
GEMMA_MARKUP = {
    "gemma2": ["<start_of_turn>", "<end_of_turn>"],
    "gemma3": ["<start_of_turn>", "<end_of_turn>"],
    "gemma4": ["<|turn>", "<turn|>", "<|think|>"],
}
GEMMA_TEMPLATES = {"gemma2": "gemma", "gemma3": "gemma3", "gemma4": "gemma4"}


def add_shape(writer, layers, context):
    writer.add_block_count(layers)
    writer.add_context_length(context)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(FEED_FORWARD)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(1)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-5)


def random_weights(vocabulary_size, layers, seed=0):
    """What Llama and Gemma have in common, by GGUF name."""
    random = np.random.default_rng(seed)
    shapes = {
        "attn_q": (HEADS * HEAD_SIZE, WIDTH),
        "attn_k": (HEAD_SIZE, WIDTH),
        "attn_v": (HEAD_SIZE, WIDTH),
        "attn_output": (WIDTH, HEADS * HEAD_SIZE),
        "ffn_gate": (FEED_FORWARD, WIDTH),
        "ffn_up": (FEED_FORWARD, WIDTH),
        "ffn_down": (WIDTH, FEED_FORWARD),
    }
    weights = {"token_embd": random.normal(0, 0.05, (vocabulary_size, WIDTH)), "output_norm": np.ones(WIDTH)}
    for layer in range(layers):
        weights |= {f"blk.{layer}.{name}": random.normal(0, 0.15, shape) for name, shape in shapes.items()}
        weights |= {f"blk.{layer}.{name}": np.ones(WIDTH) for name in ("attn_norm", "ffn_norm")}
    return weights


def finish(writer, weights):
    for name, values in weights.items():
        writer.add_tensor(f"{name}.weight", values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gemma(path, architecture):
    """A Gemma that spells in bytes and a few words, with its generation's real chat template."""
    kinds = dict.fromkeys(["<pad>", "<eos>", "<bos>", *GEMMA_MARKUP[architecture]], gguf.TokenType.CONTROL)
    kinds |= dict.fromkeys(["<|channel>", "<channel|>"], gguf.TokenType.USER_DEFINED)
    kinds |= {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
    kinds |= dict.fromkeys(["▁", "▁rain", "▁moon", "▁road", "▁gold", "▁horse."], gguf.TokenType.NORMAL)

    writer = gguf.GGUFWriter(path, architecture)
    add_shape(writer, LAYERS, context=4096)
    writer.add_sliding_window(SLIDING_WINDOW)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(kinds))
    writer.add_token_types(list(kinds.values()))
    writer.add_token_scores([0.0] * len(kinds))
    writer.add_eos_token_id(1)
    writer.add_bos_token_id(2)
    writer.add_add_bos_token(True)
    writer.add_add_space_prefix(False)
    writer.add_chat_template(public_files.chat_template(GEMMA_TEMPLATES[architecture]))

    weights = random_weights(len(kinds), LAYERS)
    norms = {"post_attention_norm": WIDTH, "post_ffw_norm": WIDTH}
    if architecture != "gemma2":
        norms |= {"attn_q_norm": HEAD_SIZE, "attn_k_norm": HEAD_SIZE}
    weights |= {f"blk.{n}.{name}": np.ones(size) for n in range(LAYERS) for name, size in norms.items()}
    if architecture == "gemma4":
        writer.add_sliding_window_pattern([layer < LAYERS - 1 for layer in range(LAYERS)])
        writer.add_embedding_length_per_layer_input(0)
        writer.add_key_length_swa(HEAD_SIZE)
        writer.add_value_length_swa(HEAD_SIZE)
        weights["rope_freqs"] = np.ones(HEAD_SIZE // 2)
    finish(writer, weights)
    return path
