"""`backchat generate` and `backchat.Llm`, on real SmolLM2 weights and on files that are not models."""

import asyncio
import json
import re

import gguf
import llama_cpp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from backchat import InputError, Llm, load_settings
from backchat.api.stops import StopStrings
from tests.support import public_files, tiny_gguf

STORY = "Once upon a time, in a tavern by the sea,"
QUESTION = "What is the capital of France?"


@pytest.fixture
async def llm(smol_gguf):
    greedy = {"llm.temperature": 0, "llm.repetition_penalty": 1, "llm.max_tokens": 12, "llm.context": 256}
    async with Llm(load_settings({"llm.model": smol_gguf} | greedy)) as llm:
        yield llm


async def test_greedy_text_and_logits_are_those_of_llama_cpps_own_class(llm, smol_gguf):
    theirs = llama_cpp.Llama(str(smol_gguf), n_threads=2, n_threads_batch=2, logits_all=True, verbose=False)
    expected = theirs(STORY, max_tokens=12, temperature=0)
    ours = await llm.generate(STORY, raw=True)
    assert (ours.text, ours.tokens_generated, ours.finish_reason) == (
        expected["choices"][0]["text"],
        12,
        "length",
    )
    assert await llm.logits(STORY, raw=True) == pytest.approx(theirs.scores[ours.prompt_tokens - 1], abs=0.3)


async def test_options_apply_to_one_call(llm):
    pieces = [piece async for piece in llm.stream(QUESTION)]
    assert len(pieces) > 3 and "".join(pieces).startswith("The capital of France is Paris")
    stopped = await llm.generate([{"role": "user", "content": QUESTION}], stop=["never", "ce is P"])
    assert (stopped.text, stopped.finish_reason) == ("The capital of Fran", "stop")
    wild = [(await llm.generate(STORY, raw=True, temperature=1.5, seed=seed)).text for seed in (1, 2, 1)]
    assert wild[0] == wild[2] != wild[1]
    narrow, greedy = await asyncio.gather(
        llm.generate(QUESTION, temperature=3, top_p=1e-6, max_tokens=6), llm.generate(QUESTION, max_tokens=6)
    )
    assert narrow.text == greedy.text and narrow.tokens_generated == 6
    for prompt, options, message in [
        ("word " * 300, {"raw": True}, "needs 301 tokens, but only 244 fit in a context of 256"),
        (" \n", {}, "empty"),
        ("Hi", {"top_p": 2}, "wrong top_p"),
        ("Hi", {"temprature": 1}, "Did you mean temperature"),
        ("Hi", {"stop": ""}, "wrong stop"),
        ([{"role": "bard", "content": "Hi"}], {}, "wrong messages.0.role"),
    ]:
        with pytest.raises(InputError, match=message):
            await llm.generate(prompt, **options)


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_stop_strings_do_not_depend_on_how_the_text_is_cut(pieces, strings):
    stops, text = StopStrings(strings), "".join(pieces)
    shown = "".join(stops.feed(piece) for piece in pieces if not stops.matched) + stops.rest()
    endings = (
        text[: end - len(s)]
        for end in range(len(text) + 1)
        for s in sorted(strings, key=len)[::-1]
        if text[:end].endswith(s)
    )
    assert shown == next(endings, text)
    assert stops.matched == any(string in text for string in strings)


def test_the_command_prints_the_text_with_its_timings(backchat):
    result = backchat("generate", "-", "--json", "--stop", ".", stdin=f"\ufeff{QUESTION}\r\n")
    done = json.loads(result.stdout)
    assert done["text"] == "The capital of France is Paris" and done["tokens_generated"] == 7
    assert done["prefill_time_ms"] > 0
    assert done["tokens_per_sec"] == pytest.approx(7000 / done["generation_time_ms"], rel=0.01)


def _relabelled(path, architecture, layers=1, tokenizer="none"):
    writer = gguf.GGUFWriter(path, architecture)
    tiny_gguf.add_shape(writer, layers, 4096)
    writer.add_tokenizer_model(tokenizer)
    writer.add_vocab_size(64)
    tiny_gguf.finish(writer, tiny_gguf.random_weights(64, 1))


DAMAGE = {
    "empty": lambda path, whole: path.touch(),
    "noise": lambda path, whole: path.write_bytes(np.random.default_rng(0).bytes(5000)),
    "cut in the header": lambda path, whole: path.write_bytes(whole[:300]),
    "cut in the weights": lambda path, whole: path.write_bytes(whole[:-5000]),
    "no weights": lambda path, whole: path.write_bytes(public_files.vocabulary("llama-bpe").read_bytes()),
    "no tokenizer": lambda path, whole: _relabelled(path, "llama"),
    "no layers": lambda path, whole: _relabelled(path, "llama", layers=0),
    "countless layers": lambda path, whole: _relabelled(path, "llama", layers=100_000),
} | {
    name: lambda path, whole, name=name: _relabelled(path, name)
    for name in ("whisper", "clip", "bert", "t5", "mamba", "gemma4", "wavtokenizer-dec")
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_file_that_is_no_text_model_is_refused_by_name(tmp_path, damage, capfd):
    path = tmp_path / "mon modèle.gguf"
    DAMAGE[damage](path, tiny_gguf.write_gemma(tmp_path / "whole.gguf", "gemma3").read_bytes())
    with pytest.raises(InputError, match=re.escape(str(path))):
        async with Llm(load_settings({"llm.model": path})) as llm:
            await llm.generate("Hello", raw=True)
    assert not capfd.readouterr().err
