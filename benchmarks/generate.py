"""One stream of `backchat.Llm` against `llama_cpp.Llama`: the same file, threads, prompt and greedy tokens.

Usage: python -m benchmarks.generate [MODEL]
"""

import asyncio
import statistics
import sys
import time

import llama_cpp

from backchat import Llm, load_settings
from backchat.engines.llama import files
from backchat.engines.store import ModelStore

PROMPT = "Once upon a time, in a tavern by the sea,"
TOKENS, ROUNDS, TARGET = 96, 9, 0.95


async def main(model):
    greedy = {"llm.temperature": 0, "llm.repetition_penalty": 1, "llm.max_tokens": TOKENS}
    settings = load_settings({"llm.model": model, "llm.device": "cpu"} | greedy)
    path, threads = files.fetch(ModelStore(None, print), settings.llm), settings.runtime.threads
    rivals = {
        f"Llama(flash_attn={flash})": llama_cpp.Llama(
            str(path), n_ctx=2048, n_threads=threads, n_threads_batch=threads, flash_attn=flash, verbose=False
        )
        for flash in (False, True)
    }
    times, texts = {name: [] for name in ["backchat", *rivals]}, {}
    async with Llm(settings) as llm:
        # In turns, so that whatever else the machine does slows all alike.
        for _ in range(ROUNDS):
            for name, spent in times.items():
                began = time.perf_counter()
                if name in rivals:
                    text = rivals[name](PROMPT, max_tokens=TOKENS, temperature=0)["choices"][0]["text"]
                else:
                    text = (await llm.generate(PROMPT, raw=True)).text
                spent.append(time.perf_counter() - began)
                texts.setdefault(name, text)
    passed = texts["backchat"] == texts["Llama(flash_attn=True)"]
    for name, spent in times.items():
        ratio = statistics.median(
            theirs / ours for theirs, ours in zip(spent, times["backchat"], strict=True)
        )
        passed &= ratio >= TARGET
        same = "same" if texts[name] == texts["backchat"] else "other"
        speed = TOKENS / statistics.median(spent)
        print(
            f"{name:<24}{speed:6.1f} tokens/s; backchat at {ratio:.2f} of it (target {TARGET}); {same} text"
        )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main(sys.argv[1] if sys.argv[1:] else files.FALLBACK_REPO)))
