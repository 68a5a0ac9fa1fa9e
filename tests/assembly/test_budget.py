"""The memory budget, and the llama.cpp settings that it works with."""

import itertools
import re
import sys
from contextlib import closing
from dataclasses import replace

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backchat import InputError, Llm, load_settings
from backchat.assembly.budget import OverBudget, fit
from backchat.assembly.loader import open_loader
from backchat.assembly.requirements import estimate, specs_for
from backchat.config.settings import LlmSettings
from backchat.engines import free_memory, placement
from backchat.engines.llm.llama import library
from backchat.engines.llm.llama.footprint import footprints
from backchat.engines.llm.llama.header import read_header
from backchat.engines.llm.llama.native import Context, Model, Run
from backchat.engines.spec import LoadContext
from benchmarks import memory
from tests.support import tiny_gguf


@pytest.fixture(scope="module")
def plan_for(smol_gguf, store):
    def plan_for(overrides):
        chosen = load_settings({"llm.model": smol_gguf, "llm.device": "cpu"} | overrides)
        specs, context = specs_for(chosen, ["llm"]), LoadContext(chosen, store)
        return fit(chosen, lambda tried: estimate(specs, replace(context, settings=tried)))

    return plan_for


def test_the_header_is_read_as_the_gguf_package_reads_it(tmp_path):
    path = tiny_gguf.write_gemma(tmp_path / "gemma.gguf", "gemma4")
    header, theirs = read_header(path), gguf.GGUFReader(path)
    assert header.tensors == {tensor.name: tensor.n_bytes for tensor in theirs.tensors}
    assert header.tokens == len(theirs.fields["tokenizer.ggml.tokens"].contents())
    assert header.numbers["attention.sliding_window_pattern"] == [1, 1, 1, 1, 1, 0]
    assert header.attention() == [(1, 32, 32)] * 6


@pytest.mark.parametrize("flash", ["auto", "on", "off"])
def test_every_cache_type_runs_at_the_size_estimated_or_is_refused_first(tmp_path, flash):
    tokens, logits = list(range(10, 74)), {}
    with closing(Model(tiny_gguf.write_gemma(tmp_path / "gemma.gguf", "gemma3"))) as model:
        for keys, values in itertools.product(["f32", "f16", "bf16", "q8_0", "q4_0"], repeat=2):
            given = {
                "cache_type_k": keys,
                "cache_type_v": values,
                "flash_attention": flash,
                "prefill_chunk": 64,
            }
            if flash == "off" and values.startswith("q"):
                with pytest.raises(InputError, match=r"llm\.cache_type_v .* llm\.flash_attention"):
                    load_settings({"llm": given})
                continue
            chosen = LlmSettings(context=256, slots=1, **given)
            with closing(Context(model, chosen, 1)) as context:
                logits[keys, values] = context.logits(context.decode([Run(0, 0, tokens, True)])[0]).copy()
                # Of the sliding layers, a saved state holds only the window.
                held = (len(tokens) + 5 * tiny_gguf.SLIDING_WINDOW) / (6 * 256)
                cache = footprints(model.header, chosen, on_gpu=False)[0].cache
                assert context.state_size(0) == pytest.approx(cache * held, abs=2000)
    assert all(np.corrcoef(found, logits["f32", "f32"])[0, 1] > 0.7 for found in logits.values())


def test_heads_that_a_cache_type_cannot_divide_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tiny_gguf, "HEAD_SIZE", 16)
    chosen = LlmSettings(cache_type_k="q8_0", flash_attention="off")
    with (
        closing(Model(tiny_gguf.write_gemma(tmp_path / "narrow.gguf", "gemma3"))) as model,
        pytest.raises(InputError, match=r"llm\.cache_type_k cannot be q8_0.*narrow\.gguf have 16"),
    ):
        Context(model, chosen, 1)
    with pytest.raises(InputError, match=r"tts\.gpu_layers is 4, but tts\.device is cpu"):
        load_settings({"tts.gpu_layers": 4, "tts.device": "cpu"})


@settings(max_examples=40)
@given(st.floats(0.1, 1.5), st.integers(1, 40), st.integers(256, 8192), st.sampled_from(["auto", "off"]))
def test_a_plan_fits_and_only_lowers_what_it_reports(plan_for, limit, slots, context, flash):
    asked = {"llm.slots": slots, "llm.context": context, "llm.flash_attention": flash}
    roomy = plan_for(asked | {"runtime.max_memory_gb": 1000})
    try:
        plan = plan_for(asked | {"runtime.max_memory_gb": limit})
    except OverBudget as refusal:
        assert limit < 0.35 and "weights" in str(refusal)
        return
    before, after = roomy.settings.llm.model_dump(), plan.settings.llm.model_dump()
    assert plan.totals["cpu"] <= limit * 1e9 and LlmSettings(**after)
    assert {f"llm.{key}" for key in before if before[key] != after[key]} == {
        c.split()[0] for c in plan.changes
    }
    assert bool(plan.changes) == (roomy.totals["cpu"] > limit * 1e9)
    assert after["slots"] <= slots and min(context, 512) <= after["context"] <= context


def test_the_default_limit_is_the_free_memory(plan_for, monkeypatch):
    assert not plan_for({"llm.slots": 8}).changes
    monkeypatch.setattr(free_memory, "free_in", lambda _: 0.6e9)
    assert plan_for({"llm.slots": 8}).changes == ["llm.slots from 8 to 4"]
    monkeypatch.setattr(free_memory, "free_in", lambda _: 0.2e9)
    with pytest.raises(OverBudget, match=r"(?s)memory that is free.*\nllm +cpu +14\d .*allowed +cpu +200"):
        plan_for({})


def test_a_gpu_has_a_budget_of_its_own(plan_for, monkeypatch):
    monkeypatch.setattr(placement, "gpu_backend", lambda: "CUDA")
    monkeypatch.setattr(library, "free_bytes", lambda: [0.55e9])
    monkeypatch.setattr(sys, "platform", "linux")
    whole, half = (plan_for({"llm.device": "gpu", "llm.gpu_layers": layers}) for layers in (None, 10))
    assert whole.totals["gpu:0"] <= 0.55e9 < whole.limits["cpu"]
    assert whole.settings.llm.prefill_chunk < 512 and whole.settings.llm.cache_mb == 64
    assert half.totals["cpu"] > whole.totals["cpu"] + 0.1e9 and not half.changes


def test_ggml_tells_a_devices_memory():
    [main] = library.free_bytes(kind=0)
    assert 1e9 < main < 1e14


@pytest.mark.parametrize(
    ("membership", "group", "files", "prefix"),
    [
        ("0::/game/voice", "game", ("memory.max", "memory.current"), ""),
        (
            "1:cpu:/\n4:memory:/docker/abc",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
            "total_",
        ),
    ],
)
def test_a_control_group_full_of_cached_files_has_room(tmp_path, membership, group, files, prefix):
    contents = {
        "proc/self/cgroup": membership,
        "sys/fs/cgroup/game/voice/memory.max": "max",
        f"sys/fs/cgroup/{group}/{files[0]}": "4000\n",
        f"sys/fs/cgroup/{group}/{files[1]}": "3990\n",
        f"sys/fs/cgroup/{group}/memory.stat": f"{prefix}active_file 1000\n{prefix}inactive_file 2000\n",
    }
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(free_memory.cgroup_room(tmp_path)) == [3010]


async def test_all_stages_share_the_budget_and_load_as_lowered(real_models):
    notices, limited = [], {"llm.slots": 8, "llm.device": "cpu", "runtime.max_memory_gb": 0.6}
    async with open_loader(load_settings(real_models | limited), notices.append) as loader:
        engines = await loader.engines(listen=False, optional_voices=["en_US-john-medium"])
        assert len(engines.llm.scheduler.slots.all) == engines.settings.llm.slots < 4
    assert re.match(r"to fit in runtime\.max_memory_gb \(0\.6\).*llm\.slots from 8 to", notices[0])
    with pytest.raises(InputError, match=r"do not fit in runtime\.max_memory_gb \(0\.2\)"):
        await Llm(load_settings(real_models | {"runtime.max_memory_gb": 0.2})).__aenter__()


async def test_optional_voices_are_left_out_before_a_refusal(real_models):
    notices, limited = [], {"llm.device": "cpu", "runtime.max_memory_gb": 0.54}
    async with open_loader(load_settings(real_models | limited), notices.append) as loader:
        engines = await loader.engines(listen=False, optional_voices=["en_US-john-medium"])
    assert (
        engines.voices.names == ("en_US-ljspeech-medium",) and "no memory for further voices" in notices[-1]
    )


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
@pytest.mark.parametrize("case", memory.CASES)
def test_the_estimate_is_near_the_measured_peak(case):
    estimated, peak = memory.measure(*memory.CASES[case]())
    assert estimated == pytest.approx(peak, rel=memory.TOLERANCE)
