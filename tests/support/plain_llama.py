"""Llama's forward pass in plain numpy, as a reference that shares no code with llama.cpp."""

import numpy as np

from tests.support.tiny_gguf import HEAD_SIZE


def _norm(x, gain):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * gain


def logits_of(tokens, weights, frequencies, *, rotate_neighbours=False):
    """[position, token]. transformers pairs a head's two halves for rotation; GGUF pairs neighbours."""
    turn = np.exp(1j * np.outer(np.arange(len(tokens)), frequencies))[:, np.newaxis]
    future = np.triu(np.full((len(tokens),) * 2, -np.inf), 1)

    def rotated(projected):
        heads = projected.reshape(len(tokens), -1, HEAD_SIZE)
        real, imaginary = (heads[..., ::2], heads[..., 1::2]) if rotate_neighbours else np.split(heads, 2, -1)
        return (real + 1j * imaginary) * turn

    x = weights["token_embd"][tokens]
    for layer in range(sum(name.endswith("attn_q") for name in weights)):
        w = {name.split(".")[2]: value for name, value in weights.items() if name.startswith(f"blk.{layer}.")}
        h = _norm(x, w["attn_norm"])
        queries, keys = rotated(h @ w["attn_q"].T), rotated(h @ w["attn_k"].T)[:, 0]
        scores = np.einsum("qhd,kd->hqk", queries, keys.conj()).real / np.sqrt(HEAD_SIZE) + future
        attention = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = (attention / attention.sum(-1, keepdims=True)) @ (h @ w["attn_v"].T)
        x = x + mixed.swapaxes(0, 1).reshape(len(tokens), -1) @ w["attn_output"].T
        h = _norm(x, w["ffn_norm"])
        compute = h @ w["ffn_gate"].T
        x = x + (compute / (1 + np.exp(-compute)) * (h @ w["ffn_up"].T)) @ w["ffn_down"].T
    return _norm(x, weights["output_norm"]) @ weights.get("output", weights["token_embd"]).T
