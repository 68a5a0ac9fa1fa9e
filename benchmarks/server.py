"""What many characters cost a server, and how well it serves them at once. Run it on an idle machine."""

import asyncio
import os
import subprocess
import sys
import time
from contextlib import closing
from itertools import chain, product
from statistics import median

import psutil

from backchat.config.settings import LlmSettings, RuntimeSettings
from backchat.engines.llm.llama import files
from backchat.engines.llm.llama.files import FALLBACK_REPO
from backchat.engines.llm.llama.native import Context, Model, Run
from backchat.engines.store import ModelStore
from tests.support.serving import game, real_server

ROUNDS = 5
TRADES = ["miller", "smith", "baker", "sailor", "hunter", "weaver", "guard", "priest"]
TALE = "A traveller asks for the whole story of your life. Tell it at length."


def sheet(number):
    trade = TRADES[number % len(TRADES)]
    return f"You are villager {number}, the {trade} of a small town by a river. You love to talk about your work."


async def settled_memory(pid):
    process = psutil.Process(pid)
    while await asyncio.to_thread(process.cpu_percent, 1) > 10:
        pass
    return process.memory_info().rss / 1e6


async def lines(g, together):
    """Seconds per token, for one line from each of eight characters that have just been opened."""
    for number in range(8):
        await g.open(f"n{number}", instructions=sheet(number), text_only=True)
    await asyncio.sleep(2)
    began, done = time.perf_counter(), []
    for number in range(8):
        await g.send("npc.prompt", npc=f"n{number}", text=TALE)
        done += [] if together else [await g.next("reply.done")]
    done += [await g.next("reply.done") for _ in range(8 - len(done))]
    assert all(d["text"] and d["heard"] == d["text"] and not d["interrupted"] for d in done)
    return (time.perf_counter() - began) / sum(d["tokens_generated"] for d in done)


async def first_audio(g, npc, text="What is your work?"):
    await g.send("player.say", npc=npc, text=text)
    started = await g.next("reply.started", npc=npc)
    await g.send("npc.stop", npc=npc)
    await g.next("reply.done", npc=npc)
    await asyncio.sleep(0.5)
    return started["delay"]["total"] * 1000


async def delays_of_a_new_character(g, number):
    """Time ten turns of a new character. A longer history would slow the later measurements."""
    await g.open("new", instructions=sheet(100 + number))
    await asyncio.sleep(1)
    return [await first_audio(g, "new") for _ in range(10)]


async def measure(server):
    async with game(server.url) as g:
        ratios = [await lines(g, together=False) / await lines(g, together=True) for _ in range(ROUNDS)]
    async with game(server.url) as g:
        for number in range(8):
            await g.open(f"n{number}", instructions=sheet(number))
            await g.send(
                "npc.speak", npc=f"n{number}", text=f"I am the {TRADES[number]}, and I work all day."
            )
        spoken = [await g.next("reply.done") for _ in range(8)]
        whole = sum(d["heard"] == d["text"] and len(g.audio[d["reply"]]) > 48_000 for d in spoken)
    async with game(server.url) as g:
        tens = [await delays_of_a_new_character(g, number) for number in range(5)]
        first, tenth = ([delays[line] for delays in tens] for line in (0, 9))
        alone = list(chain(*tens))
        # The busy process gets its own OS session, like a game, and so as much CPU as the whole server.
        with subprocess.Popen([sys.executable, "-c", "while True: pass"], start_new_session=True) as hog:
            try:
                contended = await delays_of_a_new_character(g, 0)
            finally:
                hog.kill()
        for number in range(6):
            await g.open(f"n{number}", instructions=sheet(number), priority="background")
        for scene in range(3):
            await g.send("scene.open", scene=scene, npcs=[f"n{scene}", f"n{scene + 3}"], turns=100)
        beside = list(chain(*[await delays_of_a_new_character(g, number) for number in range(5)]))
    return whole, *map(median, (ratios, first, tenth, alone, contended, beside))


async def crowd(server):
    async with game(server.url) as g:
        await g.open("n0", instructions=sheet(0))
        await g.say("Hello.", "n0")
        one = await settled_memory(server.pid)
        for number in range(1, 200):
            await g.open(f"n{number}", instructions=sheet(number))
        pings = [await (await g.socket.ping()) for _ in range(50)]
        return await settled_memory(server.pid) - one, max(pings) * 1000


def bare_steps():
    """Milliseconds of llama.cpp's own step for one stream and for eight, which bound what batching can give."""
    settings, known = LlmSettings(model=FALLBACK_REPO, slots=8), list(range(100, 132))
    with (
        closing(Model(files.fetch(ModelStore(None, print), settings))) as model,
        closing(Context(model, settings, RuntimeSettings().threads)) as context,
    ):
        for slot, position in product(range(8), (0, 32)):
            context.decode([Run(slot, position, known, False)])

        def step(streams):
            began = time.perf_counter()
            context.decode([Run(slot, 64, known[:1], True) for slot in range(streams)])
            took = time.perf_counter() - began
            for slot in range(streams):
                context.keep_first(slot, 64)
            return took * 1000

        times = [[median(step(streams) for _ in range(10)) for streams in (1, 8)] for _ in range(ROUNDS)]
    return map(median, zip(*times, strict=True))


def main():
    options = [
        "--set",
        f"llm.model={FALLBACK_REPO}",
        "--set",
        "llm.max_tokens=60",
        "--set",
        "llm.temperature=0",
    ]
    with real_server(os.environ, *options) as server:
        extra, ping = asyncio.run(crowd(server))
        whole, ratio, first, tenth, alone, contended, beside = asyncio.run(measure(server))
    one, eight = bare_steps()
    print(f"200 characters over one       {extra:6.0f} MB   target: at most 100")
    print(f"slowest ping meanwhile        {ping:6.1f} ms")
    print(f"8 texts at once, against each {ratio:6.2f} x    target: at least 2.5")
    print(
        f"the same for bare steps       {8 * one / eight:6.2f} x    {one:.0f} ms for one, {eight:.0f} for eight"
    )
    print(f"8 spoken lines at once        {whole:6} whole")
    print(f"first line, tenth line        {first:6.0f} ms, {tenth:.0f} ms")
    print(f"alone, beside three scenes    {alone:6.0f} ms, {beside:.0f} ms")
    print(f"beside a program's busy core  {contended:6.0f} ms")
    return 0 if extra <= 100 and ratio >= 2.5 and whole == 8 else 1


if __name__ == "__main__":
    sys.exit(main())
