"""The Moshi engine: the real `moshi` package, real Mimi weights and a tiny language model."""

import asyncio
import dataclasses
import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from moshi.models import loaders
from moshi.utils.compile import no_compile
from safetensors.torch import load_file, save_file

from backchat import Audio, BackchatError, InputError
from backchat.audio_io.audio import Framer, silence
from backchat.config.settings import DuplexSettings
from backchat.engines.duplex.moshi import files, weights
from backchat.engines.duplex.moshi.engine import Moshi
from backchat.pipeline.interfaces import ForcedFrame
from backchat.pipeline.scheduling.scheduler import ComputeScheduler
from tests.support import tiny_models

GREEDY = {"temperature": 0, "text_temperature": 0}
QUIET = silence(1920)


@pytest.fixture(scope="module")
def loaded(tiny, store):
    return weights.load(files.fetch(store, DuplexSettings(model=tiny["duplex.model"])), "cpu")


@pytest.fixture(scope="module")
def frames(recording):
    return lambda clip, count: Framer(1920).cut(Audio(recording(clip), 16_000).resampled(24_000).samples)[4:][
        :count
    ]


def start(loaded, **options):
    return closing(Moshi(loaded, DuplexSettings(**{"mode": "alone"} | options), 2, ComputeScheduler()))


def watch(moshi):
    """From now on, note row 0's text logits and its output tokens at each step."""
    logits, tokens, generator = [], [], moshi._batch.generator
    step = generator.step
    generator.on_text_logits_hook = lambda given: logits.append(given[0, 0, 0].clone())
    generator.step = lambda *a, **k: (result := step(*a, **k), tokens.append(result[0, :, 0].clone()))[0]
    return logits, tokens


async def run(stream, heard):
    frames = [await stream.step(frame, None) for frame in heard]
    return np.concatenate([frame.samples for frame in frames]), "".join(frame.text for frame in frames)


@pytest.mark.slow
async def test_after_a_release_it_goes_on_as_if_it_had_chosen_the_forced_speech(loaded, frames):
    said, free = frames("0880", 8), 6

    async def converse(heard):
        with start(loaded, mode="chain", **GREEDY) as moshi, closing(moshi.stream()) as stream:
            logits, tokens = watch(moshi)
            for step, frame in enumerate(heard):
                forced = (
                    ForcedFrame(said[step], ("Paris",) if step == 2 else (), step == 1)
                    if step < len(said)
                    else None
                )
                await stream.step(frame, forced)
        return torch.stack(logits), torch.stack(tokens[1:], dim=1)

    heard = frames("0930", len(said) + free)
    logits, tokens = await converse(heard)

    def encode(pieces):
        return loaded.mimi.encode(torch.from_numpy(np.concatenate(pieces))[None, None])[0]

    with torch.no_grad(), no_compile():
        forced_codes, user_codes = encode(said), encode(heard[1:])
        word = loaded.words.encode("Paris")
        assert tokens[0, : len(said)].tolist() == [3, 0, *word, 3, 3, 3, 3, 3, 3][: len(said)]
        assert torch.equal(tokens[1:, : len(said)], forced_codes)
        # In training, all 17 streams are given at once. The user's frame t - 1 arrives at step t.
        streams = torch.cat([tokens, user_codes])[None]
        reference = loaded.lm(streams).text_logits[0, 0]
    assert torch.allclose(logits[len(said) : -1], reference[len(said) :], atol=1e-4)

    other, _ = await converse(heard[: len(said)] + frames("0920", free))
    assert torch.equal(other[: len(said)], logits[: len(said)])
    assert (other[len(said) + 1 :] - logits[len(said) + 1 :]).abs().amax(dim=1).min() > 0.01


@pytest.mark.slow
async def test_conversations_join_and_leave_a_batch_without_disturbing_each_other(loaded, frames):
    heard, other = frames("0930", 10), frames("0920", 3)
    with start(loaded, slots=2, **GREEDY) as moshi:
        with closing(moshi.stream()) as stream:
            alone = await run(stream, heard)
        with closing(moshi.stream()) as stream:
            guest_alone = await run(stream, other)

        async def guests():
            for _ in range(2):
                with closing(moshi.stream()) as guest:
                    with pytest.raises(BackchatError, match="raise duplex.slots"):
                        moshi.stream()
                    visits.append(await run(guest, other))

        visits, widths, step = [], [], moshi._batch.step
        moshi._batch.step = lambda rows: widths.append(len(rows)) or step(rows)
        with closing(moshi.stream()) as stream:
            beginning = await run(stream, heard[:2])
            rest, _ = await asyncio.gather(run(stream, heard[2:]), guests())
    assert 2 in widths and beginning[1] + rest[1] == alone[1] != ""
    np.testing.assert_allclose(np.concatenate([beginning[0], rest[0]]), alone[0], atol=1e-3)
    for samples, _ in visits:
        np.testing.assert_allclose(samples, guest_alone[0], atol=1e-3)


async def test_a_seed_repeats_a_conversation_after_a_reset(loaded):
    with start(loaded, seed=1) as moshi, closing(moshi.stream()) as stream:
        first, second = await run(stream, [QUIET] * 5), await run(stream, [QUIET] * 5)
        stream.reset()
        again = await run(stream, [QUIET] * 5)
    assert len(first[0]) == 5 * 1920 and first[1] == again[1] != second[1]
    np.testing.assert_allclose(first[0], again[0], atol=1e-5)


def test_the_users_sampling_settings_win_over_the_checkpoints(loaded):
    with start(dataclasses.replace(loaded, sampling={"temp": 0.5, "top_k": 9}), top_k=7) as moshi:
        generator = moshi._batch.generator
    assert (generator.temp, generator.top_k, generator.temp_text, generator.top_k_text) == (0.5, 7, 0.7, 25)


def variant(tiny, folder, name, state, **config):
    for file in Path(tiny["duplex.model"]).glob("tokenizer*"):
        (folder / file.name).symlink_to(file)
    (folder / "config.json").write_text(json.dumps(tiny_models.TINY_MOSHI | {"moshi_name": name} | config))
    save_file(state, folder / name)
    return DuplexSettings(model=str(folder))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bf16", "q8"])
async def test_smaller_checkpoints_give_nearly_the_same_logits(tiny, store, loaded, tmp_path, kind):
    state = {k: v.bfloat16() for k, v in load_file(Path(tiny["duplex.model"], "model.safetensors")).items()}
    if kind == "q8":
        from moshi.utils.quantize import replace_linear_with_qlinear

        lm = loaders.get_moshi_lm(None, tiny_models.TINY_MOSHI)
        lm.load_state_dict(state)
        replace_linear_with_qlinear(lm)
        chosen = variant(tiny, tmp_path, "model.q8.safetensors", lm.state_dict(), quantize=True)
    else:
        chosen = variant(tiny, tmp_path, "model.safetensors", state)

    async def first_logits(given):
        with start(given) as moshi, closing(moshi.stream()) as stream:
            logits, _ = watch(moshi)
            await run(stream, [QUIET] * 2)
        return logits[0].float()

    smaller = weights.load(files.fetch(store, chosen), "cpu")
    assert (smaller.lm.text_linear.weight.dtype == torch.int8) == (kind == "q8")
    assert torch.corrcoef(torch.stack([await first_logits(smaller), await first_logits(loaded)]))[0, 1] > 0.99


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("kyutai/moshika-mlx-q4", "MLX.*kyutai/moshika-pytorch-bf16"),
        ("kyutai/moshiko-candle-q8", "candle.*moshiko-pytorch-q8"),
    ],
)
def test_a_repo_for_another_runtime_is_refused_by_name(store, name, advice):
    with pytest.raises(InputError, match=advice):
        files.fetch(store, DuplexSettings(model=name))


@pytest.mark.parametrize(
    ("name", "key", "problem"),
    [
        ("model.q8.gguf", "any", "for candle"),
        ("model.safetensors", "depformer.0.emb.weight", "for candle"),
        ("model.q4.safetensors", "text_emb.scales", "for MLX"),
        ("model.safetensors", "other.weight", "not a Moshi model"),
    ],
)
def test_a_folder_for_another_runtime_is_refused_by_its_contents(tiny, store, tmp_path, name, key, problem):
    with pytest.raises(InputError, match=problem):
        files.fetch(store, variant(tiny, tmp_path, name, {key: torch.zeros(1)}))
