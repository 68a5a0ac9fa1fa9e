"""Writes a tiny MOSS-TTS-Delay in its published layout: a real Qwen3 GGUF, its tables, and a causal codec."""

import gguf
import numpy as np
import onnx
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support import tiny_gguf

TOKENS, LAYERS, ROPE_BASE = 155_648, 2, 1e6
WIDTH = tiny_gguf.WIDTH
CODEC_REACH = 4

_DECODER = """
<ir_version: 8, opset_import: ["" : 17]>
decoder (int64[32, 1, F] audio_codes, int64 n_quantizers) => (float[1, 1, T] audio, int64[1] audio_lengths) {
    index = Add(audio_codes, offsets)
    vectors = Gather(books, index)
    summed = ReduceSum<keepdims = 0>(vectors, zero)
    channels = Transpose<perm = [0, 2, 1]>(summed)
    mixed = Conv<pads = [%d, 0]>(channels, past)
    bent = Tanh(mixed)
    audio = ConvTranspose<strides = [1920]>(bent, waves)
    audio_lengths = Shape<start = 2>(audio)
}"""
_ENCODER = """
<ir_version: 8, opset_import: ["" : 17]>
encoder (float[1, 1, T] input_values, int64 n_quantizers) => (int64[32, 1, F] audio_codes, int64[1] audio_codes_lengths) {
    features = Conv<strides = [1920]>(input_values, filters)
    whole = Cast<to = 7>(features)
    codes = Mod(whole, size)
    audio_codes = Transpose<perm = [1, 0, 2]>(codes)
    audio_codes_lengths = Shape<start = 2>(audio_codes)
}"""


def backbone_weights():
    """Rounded as the f16 text table is, so that the two hold the same vectors."""
    weights, random = tiny_gguf.random_weights(TOKENS, LAYERS), np.random.default_rng(1)
    weights["token_embd"] = weights["token_embd"].astype(np.float16)
    weights["output"] = random.standard_normal((TOKENS, WIDTH), np.float32) * 0.1
    weights["output_norm"] = random.uniform(0.5, 1.5, WIDTH)
    for name in (f"blk.{layer}.attn_{part}_norm" for layer in range(LAYERS) for part in "qk"):
        weights[name] = random.uniform(0.5, 1.5, tiny_gguf.HEAD_SIZE)
    return weights


def write_model(folder):
    for part in ("embeddings", "lm_heads", "tokenizer"):
        (folder / part).mkdir(parents=True)
    weights, random = backbone_weights(), np.random.default_rng(2)
    writer = gguf.GGUFWriter(folder / "MOSS_TTS_F32.gguf", "qwen3")
    tiny_gguf.add_shape(writer, LAYERS, context=40_960)
    writer.add_rope_freq_base(ROPE_BASE)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(TOKENS)
    tiny_gguf.finish(writer, weights)
    np.save(folder / "embeddings/embed_tokens.npy", weights["token_embd"])
    for book in range(32):
        for name, spread in [("embeddings/emb_ext", 0.02), ("lm_heads/lm_head_audio", 0.5)]:
            np.save(
                folder / f"{name}_{book:02}.npy", random.normal(0, spread, (1025, WIDTH)).astype(np.float16)
            )
    tokenizer = Tokenizer(
        models.BPE({s: n for n, s in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer/tokenizer.json"))


def _write_graph(path, text, **constants):
    model = onnx.parser.parse_model(text)
    for name, value in constants.items():
        typed = value.astype(np.float32 if value.dtype.kind == "f" else np.int64)
        model.graph.initializer.append(onnx.numpy_helper.from_array(typed, name))
    onnx.save(model, path, save_as_external_data=True, location=f"{path.stem}.data")


def write_codec(folder):
    folder.mkdir(parents=True)
    normal = np.random.default_rng(3).normal
    _write_graph(
        folder / "decoder.onnx",
        _DECODER % CODEC_REACH,
        offsets=1024 * np.arange(32).reshape(32, 1, 1),
        zero=np.array([0]),
        books=normal(0, 0.2, (32 * 1024, 8)),
        past=normal(0, 0.2, (8, 8, CODEC_REACH + 1)),
        waves=normal(0, 0.05, (8, 1, 1920)),
    )
    _write_graph(
        folder / "encoder.onnx", _ENCODER, filters=normal(0, 100, (32, 1, 1920)), size=np.array(1024)
    )


def write_all(folder):
    """Returns the overrides that name them."""
    write_model(folder / "model")
    write_codec(folder / "codec")
    return {"tts.engine": "moss", "tts.model": str(folder / "model"), "tts.codec": str(folder / "codec")}
