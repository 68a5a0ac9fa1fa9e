"""Half an hour of rude callers beside a polite one, then one very long conversation. Run it on an idle machine."""

import argparse
import asyncio
import itertools
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import mean, median

import httpx
import numpy as np
import psutil

from backchat.audio_io.audio import LISTENING_RATE, Audio
from backchat.cli.demo import CALLER_VOICE
from backchat.config.settings import TtsSettings
from backchat.engines.llm.llama.files import FALLBACK_REPO
from backchat.engines.store import ModelStore
from backchat.engines.tts import piper
from backchat.pipeline.scheduling.scheduler import ComputeScheduler
from benchmarks import rude_callers
from benchmarks.server import sheet
from tests.support.serving import game, real_server

RUDE_AT_ONCE = 3
USUAL_TURNS = 40
PATIENCE = 10
TOPICS = ["the river", "the harvest", "your family", "the winter", "the king", "your tools", "the market"]


def question():
    folder = piper.fetch(ModelStore(None, print), TtsSettings(voice=CALLER_VOICE))
    voice = piper.Piper(folder, 1.0, 2, ComputeScheduler(), seed=1)
    voice.close()
    speech = voice.synthesise("What do you do for a living?").audio
    # Without its closing pause, in which the server would get most of the reply ready off the clock.
    return Audio(np.trim_zeros(speech.samples), speech.rate).resampled(LISTENING_RATE).samples


async def politely(url, speech, seconds):
    """For each turn, milliseconds from letting go of the talk button to the start of the reply."""
    delays, end = [], time.monotonic() + seconds
    while time.monotonic() < end:
        async with game(url) as g:
            await g.open(instructions=sheet(1), world="polite", memory={"version": 1})
            await g.send("player.listen", npc="smith", stream=0, sample_rate=16000, push_to_talk=True)
            for _ in range(3):
                await g.speak(0, speech)
                began = time.perf_counter()
                await g.ask("player.done", "reply.started", stream=0)
                delays.append((time.perf_counter() - began) * 1000)
                done = await g.next("reply.done")
                assert done["stored"] and not done["interrupted"] and not g.all("error"), g.messages[-3:]
    return delays


async def rudely(url, speech, seed, visits):
    chance = random.Random(seed)
    while True:
        caller = chance.choice(rude_callers.ALL)
        await caller(url, speech, chance)
        visits[caller.__name__] += 1
        await asyncio.sleep(chance.uniform(1, 6))


async def holdings(server):
    process = psutil.Process(server.pid)
    async with httpx.AsyncClient(trust_env=False) as client:
        metrics = (await client.get(f"{server.url.replace('ws', 'http', 1)}/metrics")).text
    return {
        "memory, MB": process.memory_info().rss / 1e6,
        "tasks": float(metrics.partition("\nbackchat_tasks ")[2].split()[0]),
        "threads": process.num_threads(),
        "open files": process.num_fds(),
    }


async def soak(server, speech, minutes):
    """In thirds. After each the callers go home, so that what the server still holds can be counted."""
    visits, delays, held = Counter(), [await politely(server.url, speech, 90)], []
    for third in range(3):
        async with asyncio.TaskGroup() as tasks:
            seeds = range(third * RUDE_AT_ONCE, (third + 1) * RUDE_AT_ONCE)
            crowd = [tasks.create_task(rudely(server.url, speech, seed, visits)) for seed in seeds]
            delays.append(await politely(server.url, speech, minutes * 20))
            for caller in crowd:
                caller.cancel()
        await asyncio.sleep(3 * PATIENCE)
        held.append(await holdings(server))
        print(held[-1], f"{median(delays[-1]):.0f} ms", file=sys.stderr)
    return visits, delays, held


async def long_conversation(server):
    """For each usual length of it, the server's CPU milliseconds and the delay of a turn."""
    process, topics, parts = psutil.Process(server.pid), itertools.cycle(TOPICS), []
    async with game(server.url) as g:
        await g.open(instructions=sheet(2), world="long")
        for _ in range(10):
            before, delays = sum(process.cpu_times()[:2]), []
            for _ in range(USUAL_TURNS):
                await g.send("player.say", npc="smith", text=f"Tell me about {next(topics)}.")
                delays.append((await g.next("reply.started"))["delay"]["total"] * 1000)
                await asyncio.sleep(0.5)
                await g.ask("npc.stop", "reply.done", npc="smith")
                g.forget()
            parts.append(((sum(process.cpu_times()[:2]) - before) / USUAL_TURNS * 1000, median(delays)))
    return parts


def row(name, values, verdict=""):
    print(f"{name:<44}{''.join(f'{value:8.0f}' for value in values)}   {verdict}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    minutes, speech = parser.parse_args().minutes, question()
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "llm.model": FALLBACK_REPO,
            "llm.max_tokens": 30,
            "server.store": Path(folder, "store.db"),
        }
        settings |= {"server.patience": PATIENCE, "server.grace": PATIENCE}
        with real_server(os.environ, *(f"--set={key}={value}" for key, value in settings.items())) as server:
            visits, (alone, *delays), held = asyncio.run(soak(server, speech, minutes))
            cpu, waits = zip(*asyncio.run(long_conversation(server)), strict=True)

    print(f"{dict(visits)}, beside {sum(map(len, delays))} polite turns")
    checks = [
        *((f"{name}, after each third", [each[name] for each in held], 1.05) for name in held[0]),
        ("polite delay in each third, median ms", [median(third) for third in delays], 1.2),
    ]
    met = []
    for name, (*earlier, last), factor in checks:
        met.append(last <= max(earlier) * factor)
        row(name, [*earlier, last], "level" if met[-1] else "RISING")
    met.append(median(itertools.chain(*delays)) <= 1.5 * median(alone))
    row("polite delay alone, median ms", [median(alone)], "kept" if met[-1] else "NOT KEPT")
    for name, values in (("CPU ms a turn", cpu), ("delay, ms", waits)):
        met.append(mean(values[5:]) <= 1.1 * mean(values[:5]))
        row(f"{name}, for each {USUAL_TURNS} turns", values, "level" if met[-1] else "RISING")
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
