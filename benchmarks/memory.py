"""The memory budget's estimate against the peak resident memory of a process that uses the models. Linux only.

Usage: python -m benchmarks.memory [CASE...]
"""

import asyncio
import json
import re
import shutil
import subprocess
import sys
from contextlib import aclosing
from pathlib import Path

TOLERANCE = 0.2
SENTENCE = "Please bring me a cup of coffee and some water before we leave the house."
SMOL = {"llm.model": "HuggingFaceTB/SmolLM2-135M-Instruct", "llm.max_tokens": 16}


def _tiny():
    from tests.support import public_files, tiny_models

    folder = public_files.FOLDER / "tiny-benchmark"
    if not (folder / "moshi" / "config.json").exists():
        tiny_models.write_all(folder)
    return {
        "tts.model": str(folder / "orpheus.gguf"),
        "tts.codec": str(folder / "snac"),
        "duplex.model": str(folder / "moshi"),
    }


def _tiny_moss():
    from tests.support import public_files, tiny_moss

    folder = public_files.FOLDER / "tiny-moss-benchmark"
    shutil.rmtree(folder, ignore_errors=True)
    return tiny_moss.write_all(folder)


def _full_shape():
    from benchmarks import full_shape

    return full_shape.orpheus_and_snac()


def _turn_model():
    from tests.support import public_files

    return {"turn.model": str(public_files.smart_turn())}


ORPHEUS = {"tts.engine": "orpheus"}
VOICES = {"tts.voices": ["en_US-john-medium", "en_GB-cori-high"]}
CASES = {
    "llm": lambda: (["llm"], SMOL),
    "llm-8-slots": lambda: (["llm"], SMOL | {"llm.slots": 8}),
    "llm-q8-cache": lambda: (
        ["llm"],
        SMOL | {"llm.context": 8192, "llm.cache_type_k": "q8_0", "llm.cache_type_v": "q8_0"},
    ),
    "piper": lambda: (["tts"], {}),
    "whisper": lambda: (["asr"], _turn_model()),
    "cpu-preset": lambda: (["llm", "tts", "asr"], SMOL | _turn_model()),
    "three-voices": lambda: (["llm", "tts", "asr"], SMOL | _turn_model() | VOICES | {"llm.slots": 8}),
    "tiny-orpheus": lambda: (["tts"], _tiny() | ORPHEUS),
    "tiny-moshi": lambda: (["duplex"], _tiny() | {"duplex.mode": "alone"}),
    "tiny-moss": lambda: (["tts"], _tiny_moss()),
    "full-orpheus": lambda: (["tts"], _full_shape() | ORPHEUS),
    "full-orpheus-untrimmed": lambda: (["backbone"], _full_shape() | ORPHEUS | {"tts.trim_head": False}),
}


async def _use(stages, overrides, estimate_only):
    import numpy as np

    from backchat import load_settings
    from backchat.assembly.loader import open_loader
    from backchat.pipeline.chat import Message
    from backchat.pipeline.interfaces import DUPLEX_FRAME
    from backchat.pipeline.output.line import render_line
    from backchat.pipeline.scheduling.deadline import Deadline

    async with open_loader(load_settings(overrides), lambda _: None) as loader:
        kinds = ["tts" if stage == "backbone" else stage for stage in stages] + ["turn"] * ("asr" in stages)
        if "backbone" in stages:
            from backchat.engines.tts.orpheus.spec import BACKBONE

            loader.use("tts", BACKBONE)
        plan = await loader.budget(*kinds)
        if estimate_only:
            print(sum(plan.totals.values()))
            return
        if "llm" in stages:
            llm = await loader.llm()
            for number in range(plan.settings.llm.slots + 8):
                asked = [Message("system", f"{number}. {SENTENCE * 12}"), Message("user", "Hello")]
                _ = [part async for part in await llm.generate(asked, Deadline.now())]
        if "tts" in stages:
            voices = await loader.voices()  # Orpheus has written and decoded some frames by now
            for name in voices.names if plan.settings.tts.engine != "orpheus" else []:
                await render_line(voices.get(name), SENTENCE, 16_000)
        if "backbone" in stages:
            async with aclosing((await loader.load("tts")).frames(SENTENCE, Deadline.now())) as frames:
                await anext(frames)
        if "asr" in stages:
            input_engines, noise = (
                await loader.input_engines(),
                np.random.default_rng(0).normal(0, 0.05, 16 * 16_000).astype(np.float32),
            )
            recognition = input_engines.recogniser.open_stream()
            for end in range(32_000, len(noise), 32_000):
                await recognition.partial(noise[:end], (), Deadline.now())
            await recognition.transcribe(noise, (), Deadline.now())
            await input_engines.turn_model.finished(noise, Deadline.now())
        if "duplex" in stages:
            stream = (await loader.duplex()).stream()
            for _ in range(5):
                await stream.step(np.zeros(DUPLEX_FRAME, np.float32), None)
        print(int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024)


def measure(stages, overrides):
    """The estimate and the peak, in bytes. The first process also does any converting, which is not counted."""
    command = [sys.executable, "-m", "benchmarks.memory", "--child"]
    return [
        float(
            subprocess.check_output(
                [*command, json.dumps([stages, overrides, only])], cwd=Path(__file__).parents[1]
            )
        )
        for only in (True, False)
    ]


def main(names):
    worst = 0
    for name in names:
        estimate, peak = measure(*CASES[name]())
        worst = max(worst, abs(estimate / peak - 1))
        print(
            f"{name:<24}estimate {estimate / 1e6:5.0f} MB, peak {peak / 1e6:5.0f} MB: {estimate / peak - 1:+.0%}",
            flush=True,
        )
    print(f"worst {worst:.0%} (target {TOLERANCE:.0%})")
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        asyncio.run(_use(*json.loads(sys.argv[2])))
    else:
        sys.exit(main(sys.argv[1:] or CASES))
