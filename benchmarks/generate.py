"""One stream of `backchat.Llm` against `llama_cpp.Llama`: the same file, threads, prompt and greedy tokens.

Usage: python -m benchmarks.generate [MODEL]
"""

import asyncio
import statistics
import sys
import time

import llama_cpp

from backchat import Llm, load_settings
from backchat.engines.llm.llama import files
from backchat.engines.store import ModelStore

PROMPT = "Once upon a time, in a tavern by the sea,"
TOKENS, ROUNDS, TARGET = 96, 9, 0.95


async def compare(model, flash):
    """Compare speed and text. Flash attention changes rounding, so both sides use the same setting."""
    greedy = {"llm.temperature": 0, "llm.repetition_penalty": 1, "llm.max_tokens": TOKENS}
    settings = load_settings({"llm.model": model, "llm.device": "cpu", "llm.flash_attention": flash} | greedy)
    path, threads = files.fetch(ModelStore(None, print), settings.llm), settings.runtime.threads
    llama = llama_cpp.Llama(
        str(path), n_ctx=2048, n_threads=threads, n_threads_batch=threads, flash_attn=flash, verbose=False
    )
    ours, theirs, same = [], [], True
    async with Llm(settings) as llm:
        # Alternate the two, so that other load on the machine slows both alike.
        for _ in range(ROUNDS):
            began = time.perf_counter()
            text = (await llm.generate(PROMPT, raw=True)).text
            between = time.perf_counter()
            same &= text == llama(PROMPT, max_tokens=TOKENS, temperature=0)["choices"][0]["text"]
            ours.append(between - began)
            theirs.append(time.perf_counter() - between)
    ratio = statistics.median(other / own for other, own in zip(theirs, ours, strict=True))
    print(
        f"flash attention {'on' if flash else 'off'}: backchat {TOKENS / statistics.median(ours):.1f} tokens/s, "
        f"Llama {TOKENS / statistics.median(theirs):.1f}; ratio {ratio:.2f} (target {TARGET}); "
        f"{'the same' if same else 'OTHER'} greedy text"
    )
    return same and ratio >= TARGET


async def main(model):
    return 0 if all([await compare(model, flash) for flash in (True, False)]) else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main(sys.argv[1] if sys.argv[1:] else files.FALLBACK_REPO)))
