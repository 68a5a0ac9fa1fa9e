"""A tiny checkpoint in Llama 3.2's shape: sharded, bfloat16, untied, with llama3 rope scaling."""

import json
from contextlib import closing

import gguf
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from backchat import InputError, Llm, load_settings
from backchat.config.settings import LlmSettings
from backchat.engines.llm.llama import files
from backchat.engines.llm.llama.chat import LlamaChat
from backchat.engines.llm.llama.convert import _LAYER_TENSORS
from backchat.engines.store import ModelStore
from backchat.pipeline.chat import Message
from backchat.pipeline.scheduling.deadline import Deadline
from backchat.pipeline.scheduling.scheduler import ComputeScheduler
from tests.support import public_files, tiny_gguf
from tests.support.plain_llama import logits_of

ROPE = {"rope_type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64}  # fmt: skip
MARKUP = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
SIZE, LAYERS = 288, 2


@pytest.fixture
def checkpoint(tmp_path):
    folder = tmp_path / "Llama à moi"
    folder.mkdir()
    weights = tiny_gguf.random_weights(SIZE, LAYERS)
    weights["output"] = np.random.default_rng(1).normal(0, 0.2, (SIZE, tiny_gguf.WIDTH))
    weights = {name: values.astype(ml_dtypes.bfloat16) for name, values in weights.items()}
    names = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
    names |= {
        f"blk.{n}.{ours}": f"model.layers.{n}.{hf}"
        for n in range(LAYERS)
        for hf, ours in _LAYER_TENSORS.items()
    }
    for shard in (1, 2):
        part = {f"{names[name]}.weight": weights[name] for name in list(weights)[shard - 1 :: 2]}
        save_file(part, folder / f"model-0000{shard}-of-00002.safetensors")

    vocabulary = {symbol: n for n, symbol in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "Hi"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("H", "i")]))
    split = pre_tokenizers.Split(Regex(r"\p{L}+|\p{N}{1,3}|\s+"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(MARKUP)
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{MARKUP[0]} $A", special_tokens=[(MARKUP[0], 257)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    chat = {
        "bos_token": MARKUP[0],
        "eos_token": MARKUP[3],
        "chat_template": public_files.chat_template("llama3_2"),
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(chat))
    config = {
        "model_type": "llama",
        "vocab_size": SIZE,
        "hidden_size": tiny_gguf.WIDTH,
        "intermediate_size": tiny_gguf.FEED_FORWARD,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": tiny_gguf.HEADS,
        "num_key_value_heads": 1,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000,
        "rope_scaling": ROPE,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder, {name: values.astype(np.float64) for name, values in weights.items()}


def convert(folder):
    return files.fetch(
        ModelStore(folder.parent / "cache", print), LlmSettings(model=str(folder), precision="f32")
    )


def scaled_frequencies():
    """Llama 3's rule, spelled out case by case."""
    for frequency in 500_000 ** -(np.arange(0, tiny_gguf.HEAD_SIZE, 2) / tiny_gguf.HEAD_SIZE):
        turns = 64 * frequency / (2 * np.pi)
        blend = (turns - 1) / 3
        yield (
            frequency
            if turns > 4
            else frequency / 32
            if turns < 1
            else frequency * (blend + (1 - blend) / 32)
        )


async def test_it_gives_the_logits_of_a_plain_computation(checkpoint):
    folder, weights = checkpoint
    tokens, seen = np.random.default_rng(0).integers(0, 256, 300).tolist(), []
    with closing(LlamaChat(convert(folder), LlmSettings(), 2, ComputeScheduler())) as llm:
        await anext(
            llm.scheduler.generate(tokens, lambda c, row: seen.append(c.logits(row).copy()), 1, Deadline(0)),
            None,
        )
        prompt = llm.template.prompt([Message("user", "Hi")])
    assert seen[0] == pytest.approx(
        logits_of(tokens, weights, np.array([*scaled_frequencies()]))[-1], abs=0.03
    )
    assert prompt.count(257) == 1 and prompt[0] == 257 and 256 in prompt
    assert gguf.GGUFReader(convert(folder)).fields["tokenizer.ggml.pre"].contents() == "llama-bpe"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "qwen3"}, "it is a qwen3 model"),
        ({"rope_scaling": {"type": "yarn"}}, "yarn rope scaling"),
    ],
)
def test_a_checkpoint_of_another_kind_is_refused(checkpoint, change, message):
    config = checkpoint[0] / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=message):
        convert(checkpoint[0])


def test_a_missing_or_truncated_shard_is_reported(checkpoint):
    shard = checkpoint[0] / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:2000])
    with pytest.raises(InputError, match="cannot convert"):
        convert(checkpoint[0])
    shard.unlink()
    with pytest.raises(InputError, match="does not hold"):
        convert(checkpoint[0])


def test_a_weights_file_and_a_config_elsewhere_can_be_named(checkpoint, tmp_path):
    folder, store = checkpoint[0], ModelStore(tmp_path / "cache", print)
    expected = convert(folder).read_bytes()
    config = (folder / "config.json").rename(tmp_path / "shape.json")
    for model in (folder, folder / "model-00002-of-00002.safetensors"):
        named = LlmSettings(model=str(model), config=config, precision="f32")
        assert files.fetch(store, named).read_bytes() == expected
    config.write_text("{")
    with pytest.raises(InputError, match=r"shape\.json is not a JSON object"):
        files.fetch(store, named)


@pytest.mark.slow
async def test_it_gives_transformers_logits_past_position_2000(checkpoint):
    import torch
    from transformers import AutoTokenizer, LlamaForCausalLM

    folder = checkpoint[0]
    shards = {name: path.name for path in folder.glob("*.safetensors") for name in load_file(path)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    config = json.loads((folder / "config.json").read_text())
    published = config | {
        "max_position_embeddings": 131_072,
        "rope_scaling": ROPE | {"original_max_position_embeddings": 8192},
    }
    text = "".join(np.random.default_rng(0).choice(list("abcdefghij"), 2600))
    tokens = torch.tensor([AutoTokenizer.from_pretrained(folder)(text).input_ids])

    def reference(config):
        (folder / "config.json").write_text(json.dumps(config))
        with torch.no_grad():
            return LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)(tokens).logits[0].numpy()

    unscaled, expected = reference(published | {"rope_scaling": None}), reference(published)
    named = {
        "llm.model": folder,
        "llm.precision": "f32",
        "llm.context": 4096,
        "runtime.model_dir": folder.parent / "cache",
    }
    async with Llm(load_settings(named)) as llm:
        for position in (2001, 2300, 2600):
            logits = await llm.logits(text[:position], raw=True)
            print(position, abs(logits - expected[position]).max(), abs(logits - unscaled[position]).max())
            assert logits == pytest.approx(expected[position], abs=0.03)
            assert logits != pytest.approx(unscaled[position], abs=0.15)
