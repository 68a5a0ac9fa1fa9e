"""Starting and stopping through the public API, on real models."""

import asyncio
import gc
import subprocess
import sys
import threading

import psutil
import pytest

import backchat
from backchat.engines.asr.whisper import spec


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("backchat-")}


async def until_threads_are(expected):
    async with asyncio.timeout(30):
        while not our_threads() <= expected:
            await asyncio.sleep(0.02)


def test_the_public_api_is_what_it_says():
    assert all(getattr(backchat, name) for name in backchat.__all__)
    with pytest.raises(backchat.BackchatError, match="not loaded"):
        backchat.Agent().talk()


def test_onnxruntime_keeps_no_device_id_and_no_events_to_upload(tmp_path):
    program = "from backchat.engines.turn.silero import Silero; Silero().close()"
    subprocess.run([sys.executable, "-c", program], env={"HOME": str(tmp_path)}, check=True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux builds use GNU OpenMP")
@pytest.mark.parametrize(("given", "spins"), [({}, 1000), ({"GOMP_SPINCOUNT": "7"}, 7)])
def test_llama_cpps_threads_do_not_spin_for_long_on_a_core_that_a_game_needs(given, spins):
    program = "import backchat.engines.llm.llama.library"
    environment = {"OMP_DISPLAY_ENV": "verbose"} | given
    run = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert f"GOMP_SPINCOUNT = '{spins}'" in run.stderr


async def test_cancelling_while_a_model_loads_closes_it_and_the_others(real_models, monkeypatch):
    loading, release, whisper = threading.Event(), threading.Event(), spec.Whisper

    def slow_whisper(*arguments):
        loading.set()
        release.wait()
        return whisper(*arguments)

    monkeypatch.setattr(spec, "Whisper", slow_whisper)
    before = our_threads()
    starting = asyncio.create_task(backchat.Agent(backchat.load_settings(real_models)).__aenter__())
    await asyncio.to_thread(loading.wait)
    try:
        async with asyncio.timeout(60):
            while not {"backchat-llama", "backchat-piper"} <= {t.name for t in our_threads() - before}:
                await asyncio.sleep(0.02)
        starting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await starting
    finally:
        release.set()
    await until_threads_are(before)


@pytest.mark.slow
async def test_fifty_conversations_ended_in_mid_reply_leave_nothing_behind(real_models, question, tmp_path):
    process, before, usage = psutil.Process(), our_threads(), []
    async with backchat.Agent(backchat.load_settings(real_models)) as agent:
        for _ in range(50):
            async with agent.talk(input=question, output=tmp_path / "out.wav") as conversation:
                conversation.say("Tell me a story.")
                async for event in conversation:
                    if event.type == "reply.started":
                        break
            gc.collect()
            files = process.num_handles() if sys.platform == "win32" else process.num_fds()
            usage.append((len(asyncio.all_tasks()), process.num_threads(), files, process.memory_info().rss))
    await until_threads_are(before)
    assert all(last <= early for last, early in zip(usage[-1][:3], usage[9][:3], strict=True))
    assert usage[-1][0] == 1
    assert usage[-1][3] - usage[24][3] < 60e6
