"""Whisper on audio that grows, on its real weights."""

import itertools
from contextlib import closing

import numpy as np
import onnxruntime
import pytest

from backchat.config.settings import AsrSettings
from backchat.engines.asr.whisper import encoder, files, graph_cache, graphs, runtimes
from backchat.engines.asr.whisper.decoder import Decoded
from backchat.engines.asr.whisper.recogniser import Whisper
from backchat.engines.asr.whisper.stream import WhisperStream
from backchat.pipeline.scheduling.deadline import Deadline
from backchat.pipeline.scheduling.scheduler import ComputeScheduler
from backchat.pipeline.scheduling.worker import Preempted
from backchat.pipeline.text.word_errors import word_errors, words_of
from tests.engines.test_listening_models import TRANSFORMERS
from tests.support.noises import noises

RATE = 16_000


async def follow(whisper, samples, hop=0.4, hints=()):
    """The partial transcripts, and the final one."""
    stream, ends = WhisperStream(whisper), range(RATE // 2, len(samples), round(hop * RATE))
    partials = [await stream.partial(samples[:end], hints, Deadline(0)) for end in ends]
    return partials, await stream.transcribe(samples, hints, Deadline(0))


@pytest.mark.parametrize(("clip", "hop", "gain"), [("0880", 0.2, 1), ("0920", 1.3, 1), ("0930", 0.4, 0.03)])
async def test_it_ends_with_the_words_of_the_whole_window(whisper, recording, clip, hop, gain):
    partials, final = await follow(whisper, recording(clip) * np.float32(gain), hop)
    words = words_of(TRANSFORMERS[clip])
    assert words_of(final) == words
    halfway = words_of(partials[len(partials) // 2])
    assert 2 <= len(halfway) < len(words) and halfway[:2] == words[:2]


async def test_a_turn_of_several_windows_loses_no_words_and_its_end_is_a_small_update(
    whisper, recording, monkeypatch
):
    clips, encoded, run = [*TRANSFORMERS][:4] * 2, [], encoder.RollingEncoder._run
    monkeypatch.setattr(
        encoder.RollingEncoder,
        "_run",
        lambda self, features, start, positions, *rest: (
            encoded.append(len(positions)) or run(self, features, start, positions, *rest)
        ),
    )
    turn = np.concatenate([recording(clip) for clip in clips])
    _, final = await follow(whisper, turn, hop=1)
    expected = " ".join(TRANSFORMERS[clip] for clip in clips)
    assert len(turn) > 38 * RATE and encoded[-1] <= encoder.REVISED + 50 + encoder.AHEAD + 1
    assert word_errors(expected, final) <= 0.05 * len(words_of(expected))


@pytest.mark.parametrize("hints", [(), ("Yrsolde",)])
async def test_noise_gives_no_words_at_any_time(whisper, hints):
    for name, sound in noises(1.5, seed=2).items():
        partials, final = await follow(whisper, sound, hints=hints)
        assert {*partials, final} == {""}, name


def test_a_draft_changes_nothing_but_the_speed(whisper, recording):
    samples, earlier = recording("0930"), runtimes.EarlierWork()
    plain = whisper.runtime.decode(samples, whisper._task, 40, False, earlier).tokens
    drafts = [plain, plain[:3], plain[2:], [*plain[:4], 1000, *plain[4:]], plain * 2, plain[::-1]]
    for draft, limit in itertools.product(drafts, (40, 5)):
        earlier.decoded = Decoded(draft, 0, 0)
        assert whisper.runtime.decode(samples, whisper._task, limit, False, earlier).tokens == plain[:limit]


def test_audio_that_is_cut_short_loses_the_words_after_the_cut(whisper, recording):
    samples, earlier = np.concatenate([recording("0880"), recording("0870")]), runtimes.EarlierWork()
    for end in (-RATE, -RATE // 2, None):
        whisper.read(samples[:end], (), earlier)
    assert len(earlier.decoded.fixed) > 12
    assert words_of(whisper.read(recording("0880"), (), earlier)) == words_of(TRANSFORMERS["0880"])


def test_a_stopped_call_leaves_the_earlier_work_usable(whisper, recording):
    samples, earlier, stopped = recording("0930"), runtimes.EarlierWork(), onnxruntime.RunOptions()
    stopped.terminate, stopped.log_severity_level = True, 4
    whisper.guess(samples[: 2 * RATE], (), earlier, None)
    for end in (2 * RATE, 3 * RATE):  # in the decoder, and in the encoder
        with pytest.raises(Preempted):
            whisper.guess(samples[:end], (), earlier, stopped)
    assert words_of(whisper.read(samples, (), earlier)) == words_of(TRANSFORMERS["0930"])


async def test_the_multilingual_model_streams_too(store, recording):
    folder = files.fetch(store, AsrSettings(model="openai/whisper-base"))
    with closing(Whisper(folder, "en", 2, ComputeScheduler())) as multilingual:
        _, final = await follow(multilingual, recording("0920"))
    assert word_errors(TRANSFORMERS["0920"], final) <= 1


async def test_ctranslate2_streams_as_it_would_on_a_gpu(store, recording, monkeypatch):
    monkeypatch.setattr(runtimes, "LARGEST_FOR_ONNX", 0)
    with closing(Whisper(files.fetch(store, AsrSettings()), "en", 2, ComputeScheduler())) as whisper:
        partials, final = await follow(whisper, recording("0880"), hop=1)
    assert whisper.runtime.truncates and partials[-1].startswith("He was not")
    assert words_of(final) == words_of(TRANSFORMERS["0880"])


def test_cached_graphs_are_used_unless_they_are_for_another_processor(store, recording, monkeypatch):
    folder, built, build = files.fetch(store, AsrSettings()), [], graphs.encoder
    cache, overflows = graph_cache.cached(store, folder), graphs.signed_products_overflow()
    monkeypatch.setattr(graphs, "encoder", lambda weights: built.append(weights) or build(weights))
    for is_other in (False, True):
        monkeypatch.setattr(graph_cache, "products_overflow", lambda _, other=is_other: overflows != other)
        with closing(Whisper(folder, "en", 2, ComputeScheduler(), None, cache)) as whisper:
            assert (whisper.read(recording("0930")), len(built)) == (TRANSFORMERS["0930"], is_other)
