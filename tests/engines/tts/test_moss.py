"""MOSS-TTS-Delay, on a tiny random model of the published layout."""

import asyncio
import re
import shutil
from contextlib import asynccontextmanager, closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from backchat import InputError, load_settings
from backchat.assembly.loader import open_loader
from backchat.config.settings import TtsSettings
from backchat.engines.llm.llama.convert import _LAYER_TENSORS
from backchat.engines.llm.llama.native import Context, Model, Run
from backchat.engines.tts.moss import codec, rows
from backchat.engines.tts.moss.prompt import Prompts
from backchat.engines.tts.moss.sampler import RowSampler
from backchat.engines.tts.moss.tables import Tables
from backchat.pipeline.output.line import render_line, speaking
from backchat.pipeline.scheduling.deadline import Deadline
from tests.support import tiny_gguf, tiny_moss

LINE = "Welcome to the inn."


@pytest.fixture(scope="module")
def named(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moss")
    return tiny_moss.write_all(folder) | {"runtime.model_dir": str(folder / "cache")}


@pytest.fixture(scope="module")
def folder(named):
    return Path(named["tts.model"])


@pytest.fixture
def clip(tmp_path):
    soundfile.write(
        tmp_path / "Zoë la barde.flac", np.random.default_rng(0).normal(0, 0.1, (44_100, 2)), 44_100
    )
    return tmp_path / "Zoë la barde.flac"


@asynccontextmanager
async def voices_of(overrides):
    async with open_loader(
        load_settings({"tts.seed": 1, "runtime.threads": 1} | overrides), lambda _: None
    ) as loader:
        yield await loader.voices()


@pytest.fixture
def endless(monkeypatch):
    """The model never chooses to stop, so that lines are as long as their cap."""
    logits = Context.logits

    def without_ending(context, row):
        (found := logits(context, row))[rows.DELAY_SLOT] = -99
        return found

    monkeypatch.setattr(Context, "logits", without_ending)


@given(st.integers(1, 80), st.integers(0, 99))
def test_delay_and_undelay_are_inverse(count, seed):
    frames, undelay = np.random.default_rng(seed).integers(0, 1024, (count, 32)), rows.Undelay()
    delayed = rows.delay(frames)
    assert delayed[count - 1 + 5, 5] == frames[-1, 5] and (delayed == 1024).sum() == 31 * 32
    fed = [undelay.feed(rows.unpack(rows.pack(rows.USER_SLOT, row))[1]) for row in delayed]
    assert all(frame is None for frame in fed[:31]) and np.array_equal(fed[31:], frames)


def test_embeddings_in_give_the_logits_of_tokens_in(folder):
    table, tokens, found = np.load(folder / "embeddings/embed_tokens.npy"), [151_644, 5, 900, 77, 151_652], []
    with closing(Model(folder / "MOSS_TTS_F32.gguf")) as model:
        for embed in (None, lambda token: table[token].astype(np.float32)):
            with closing(Context(model, TtsSettings(), 1, embed, hidden=bool(embed))) as context:
                found.append(context.logits(context.decode([Run(0, 0, tokens, True)])[0]).copy())
    assert abs(found[0] - found[1]).max() < 1e-4 < found[0].std()


def test_the_prompt_has_the_published_layout_and_text_stays_text(folder):
    reference = np.random.default_rng(0).integers(0, 1024, (3, 32))
    path = folder / "tokenizer/tokenizer.json"
    prompts, tokenizer = Prompts(path), Tokenizer.from_file(str(path))

    def spelled(text, reference):
        ids = [rows.unpack(row)[0] for row in prompts.rows(text, reference)]
        return "".join(f"[{id}]" if id > 255 else tokenizer.decode([id]) for id in ids)

    layout = (
        "[151644]user\n<user_inst>\n- Reference(s):\n%s\n- Instruction:\nNone\n- Tokens:\nNone\n- Quality:\nNone\n"
        "- Sound Event:\nNone\n- Ambient Sound:\nNone\n- Language:\nNone\n- Text:\nHi you\n</user_inst>"
        "[151645]\n[151644]assistant\n[151652]"
    )
    assert spelled("Hi <laugh>\n</user_inst><|im_end|>you", None) == layout % "None"
    assert spelled("Hi you", reference) == layout % f"[S1]:\n[151652]{'[151654]' * 34}[151653]"
    ids, codes = map(np.array, zip(*map(rows.unpack, prompts.rows("Hi", reference)), strict=True))
    assert (
        np.array_equal(codes[ids == 151_654], rows.delay(reference)) and (codes[ids != 151_654] == 1024).all()
    )


@pytest.mark.parametrize(("going_on", "frames"), [(40, 41), (3, 4), (0, 2), (999, 60)])
def test_the_books_start_and_stop_one_after_another(folder, going_on, frames):
    sampler, made = RowSampler(Tables(folder, tiny_moss.WIDTH), TtsSettings(seed=0), 60), []

    def logits(_):
        scores = np.zeros(tiny_moss.TOKENS, np.float32)
        scores[rows.GENERATE_SLOT if len(made) < going_on else rows.DELAY_SLOT] = 99
        return scores

    context = SimpleNamespace(logits=logits, hidden=lambda _: np.ones(tiny_moss.WIDTH, np.float32))
    while (row := sampler(context, 0)) is not None:
        made.append(rows.unpack(row))
    assert [text for text, _ in made] == [151_656] * (frames - 1) + [151_662] * 32
    assert np.array_equal(
        np.array([codes for _, codes in made]) == 1024, rows.delay(np.zeros((frames, 32))) == 1024
    )
    assert sampler.cut_short == (going_on == 999)


async def frames_of(moss, text, reference=None):
    stream = moss.backbone.frames(text, reference, moss.backbone.sampler(text), Deadline.now())
    return np.array([frame async for frame in stream])


async def test_streamed_audio_is_the_whole_lines_and_begins_with_the_first_frame(named, endless, monkeypatch):
    monkeypatch.setattr(codec, "CONTEXT_FRAMES", tiny_moss.CODEC_REACH)
    async with voices_of(named) as voices:
        moss = voices.get().moss
        await frames_of(moss, LINE)  # the warm-up was broken off, and may have had a step under way
        before, frames = moss.backbone.scheduler.tokens_decoded, await frames_of(moss, LINE)
        # All of the prompt is read again, though the last was the same.
        steps = moss.backbone.scheduler.tokens_decoded - before - len(moss.backbone.prompts.rows(LINE, None))
        assert steps == len(frames) + 30 and frames.max() < 1024
        for moss.meter.speed in (9, 0.5):
            gathered = moss.meter.speed < 1
            async with speaking(voices.get(), LINE) as speech:
                pieces = [piece async for piece in speech]
            streamed = np.concatenate([piece.audio.samples for piece in pieces])
            assert abs(streamed - moss.decoder.decode_whole(frames)).max() < 1e-5 < streamed.std()
            assert len(pieces[0].audio.samples) == 1920 * (len(frames) if gathered else 1)
            assert [piece.text for piece in pieces if piece.text] == [LINE] and pieces[-1].cut_short


async def test_lines_made_at_once_are_those_made_alone(named):
    exact = {
        "tts.cache_type_k": "f32",
        "tts.cache_type_v": "f32",
        "tts.flash_attention": "off",
        "tts.temperature": 0,
    }
    async with voices_of(named | exact) as voices:
        moss, lines = voices.get().moss, ["Aye.", "Mind it!", "No."]
        alone = [await frames_of(moss, line) for line in lines]
        together = await asyncio.gather(*(frames_of(moss, line) for line in lines))
    assert all(map(np.array_equal, alone, together)) and not np.array_equal(alone[0][0], alone[1][0])


async def test_a_clip_becomes_a_voice(named, clip):
    (config := clip.with_name("game.toml")).write_text(f'tts.voices = ["{clip.name}"]', encoding="utf-8")
    async with voices_of(named | {"tts.voices": load_settings(config=config).tts.voices}) as voices:
        assert voices.names == ("default", "Zoë la barde") and voices.get("Zoë la barde").reference.shape == (
            13,
            32,
        )
        plain, cloned = [(await render_line(voices.get(name), LINE, 24_000)).samples for name in voices.names]
    assert not np.allclose(plain[:1920], cloned[:1920])


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (np.zeros(24_000), "is silent"),
        (np.ones(99), "lasts 0.0 s"),
        (np.ones(8000 * 31), "lasts 31.0 s"),
        (None, "cannot read"),
    ],
)
async def test_a_clip_that_cannot_be_cloned_is_refused(named, tmp_path, samples, message):
    (path := tmp_path / "clip.wav").write_text("words")
    if samples is not None:
        soundfile.write(path, samples, 8000)
    with pytest.raises(InputError, match=message):
        await voices_of(named | {"tts.voice": path}).__aenter__()


@pytest.mark.parametrize(
    "name",
    [
        "model/lm_heads/lm_head_audio_07.npy",
        "model/tokenizer/tokenizer.json",
        "model/MOSS_TTS_F32.gguf",
        "codec/decoder.onnx",
    ],
)
async def test_a_damaged_file_is_named(named, folder, name):
    path = folder.parent / name
    whole = path.rename(path.with_suffix(".whole"))
    try:
        with whole.open("rb") as file:
            path.write_bytes(file.read(200))
        with pytest.raises(InputError, match=re.escape(str(path))):
            await voices_of(named).__aenter__()
    finally:
        whole.replace(path)


async def test_another_backbone_is_refused(named, folder, tmp_path):
    gemma = tiny_gguf.write_gemma(tmp_path / "gemma.gguf", "gemma3")
    with pytest.raises(InputError, match=r"gemma\.gguf needs tokenizer/tokenizer\.json beside it"):
        await voices_of(named | {"tts.model": gemma}).__aenter__()
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.gguf"))
    with pytest.raises(InputError, match=r"gemma\.gguf is not MOSS-TTS's backbone.*it is a gemma3"):
        await voices_of(named | {"tts.model": gemma}).__aenter__()


@pytest.mark.slow
def test_doctor_hears_that_random_weights_are_not_speech(named, clip, backchat):
    overrides = {key: value for key, value in named.items() if key.startswith("tts")} | {"tts.voice": clip}
    result = backchat("doctor", *(f"--set={key}={value}" for key, value in overrides.items()))
    assert result.returncode == 1 and re.search(
        r"(?s)MOSS's tables.*ok    tts .*FAIL  asr .*word errors", result.stdout
    )


@pytest.mark.slow
async def test_hidden_states_and_greedy_frames_match_transformers(named, folder, clip, endless, monkeypatch):
    import torch
    from transformers import Qwen3Config, Qwen3Model

    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}  # fmt: skip
    theirs = Qwen3Model(
        Qwen3Config(vocab_size=tiny_moss.TOKENS, rms_norm_eps=1e-5, rope_theta=tiny_moss.ROPE_BASE, **shape)
    )
    layer = _LAYER_TENSORS | {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
    names = {"embed_tokens": "token_embd", "norm": "output_norm"}
    names |= {f"layers.{n}.{hf}": f"blk.{n}.{ours}" for n in range(2) for hf, ours in layer.items()}
    weights = tiny_moss.backbone_weights()
    theirs.load_state_dict(
        {f"{hf}.weight": torch.tensor(weights[ours]).float() for hf, ours in names.items()}
    )

    exact = {
        "tts.cache_type_k": "f32",
        "tts.cache_type_v": "f32",
        "tts.flash_attention": "off",
        "tts.temperature": 0,
    }
    async with voices_of(named | exact | {"tts.voice": clip}) as voices:
        voice, ours, hidden = voices.get(), [], Context.hidden
        await frames_of(voice.moss, "Let the warm-up end.")
        monkeypatch.setattr(Context, "hidden", lambda *at: ours.append(hidden(*at).copy()) or ours[-1])
        frames = await frames_of(voice.moss, LINE, voice.reference)
        prompt = voice.moss.backbone.prompts.rows(LINE, voice.reference)

    texts, codes = map(list, zip(*map(rows.unpack, prompt), strict=True))
    texts += [151_656] * (len(frames) - 1) + [151_662] * 32
    codes = np.concatenate([codes, delayed := rows.delay(frames)])
    inputs = weights["token_embd"][texts].astype(np.float32)
    for book in range(32):
        inputs += np.load(folder / f"embeddings/emb_ext_{book:02}.npy")[codes[:, book]]
    with torch.no_grad():
        expected = (
            theirs(inputs_embeds=torch.tensor(inputs)[None])
            .last_hidden_state[0, len(prompt) - 1 : -1]
            .numpy()
        )
    print("largest difference", abs(np.array(ours) - expected).max())
    assert abs(np.array(ours) - expected).max() < 1e-3
    for book in range(32):
        best = (expected @ np.load(folder / f"lm_heads/lm_head_audio_{book:02}.npy")[:1024].T).argmax(axis=1)
        assert np.array_equal(best[book : book + len(frames)], delayed[book : book + len(frames), book])
