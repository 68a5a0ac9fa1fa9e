"""The measurements of `make bench`. In each, the contenders alternate, and all but one are suspended."""

import asyncio
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import psutil
from websockets.exceptions import WebSocketException

from backchat.cli.caller import ScriptedTurn, TurnResult, run_call
from benchmarks import blocks, long_turn, processes, server, targets, turn_delay, word_errors
from benchmarks.contenders import OURS, Contender, Models, backchat_settings
from benchmarks.results import Results, crowd_run
from tests.support.serving import game

COST_TURNS = 3


async def call(contender: Contender, turns: list[ScriptedTurn], folder: Path, seed: int) -> list[TurnResult]:
    """A call that breaks off counts as unanswered, so that the other contenders' runs go on."""
    results = [TurnResult(turn["clip"], turn.get("hesitant", False), cut_in=False) for turn in turns]
    try:
        results = await run_call(contender.call_url, contender.wire, turns, folder, seed)
    except* (OSError, WebSocketException) as errors:
        print(f"the call to {contender.address} broke off: {errors.exceptions[0]!r}", file=sys.stderr)
        for process in contender.processes:
            with suppress(psutil.TimeoutExpired):
                print(f"its process {process.pid} ended with {process.wait(0)}", file=sys.stderr)
    return results


@dataclass
class Bench:
    script: Path
    turns: list[ScriptedTurn]
    models: Models
    block_size: int
    contenders: dict[str, Contender] = field(default_factory=dict)
    results: Results = field(default_factory=Results)

    @property
    def ours(self) -> list[str]:
        return [name for name in self.contenders if name in OURS]

    def warm_up(self, name: str) -> None:
        """One turn that is not timed, which leaves the prompt cached and every model used once."""
        print(f"warming up {name}", file=sys.stderr)
        asyncio.run(call(self.contenders[name], self.turns[-1:], self.script.parent, seed=0))

    def one_caller(self, count: int | None, samples: Mapping[str, int]) -> None:
        divided = blocks.split(self.turns[:count], self.block_size)
        for name, block in blocks.interleaved(divided, list(self.contenders), samples):
            self._calls(name, name, [{number: self.turns[number] for number in block}], self.script.parent)

    def crowd(self, turns_each: int) -> None:
        numbers = range(targets.CROWD * turns_each)
        turns = [self.turns[number % len(self.turns)] for number in numbers]
        for round_number, first in enumerate(range(0, turns_each, self.block_size)):
            callers = (numbers[start : start + turns_each] for start in numbers[::turns_each])
            calls = [
                {number: turns[number] for number in own[first : first + self.block_size]} for own in callers
            ]
            for name in blocks.in_turn(self.ours, round_number):
                self._calls(name, crowd_run(name), calls, self.script.parent)

    def long_turns(self, repeats: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            for repeat in range(repeats):
                pair = long_turn.write_pair(self.turns, self.script.parent, repeat, Path(folder))
                for name in blocks.in_turn(self.ours, repeat):
                    for length, turn in pair.items():
                        self._calls(name, f"{name}-{length}", [{repeat: turn}], Path(folder))

    def typed_lines(self, repeats: int) -> None:
        async def delays(address: str, character: int) -> list[float]:
            async with game(address) as player:
                return await server.delays_of_a_new_character(player, character)

        for repeat in range(repeats):
            for name in blocks.in_turn(self.ours, repeat):
                contender = self.contenders[name]
                for number, (load, loaded) in enumerate(
                    {"idle": nullcontext, "busy": processes.busy_core}.items()
                ):
                    run = f"{name}-{load}"
                    with processes.resumed(contender.processes), loaded():
                        self.results.typed_ms[run] += asyncio.run(
                            delays(contender.address, 2 * repeat + number)
                        )
                    print(f"{run}: a typed line in {self.results.typed_median_ms(run)} ms", file=sys.stderr)

    def costs(self) -> None:
        clips = list(islice(turn_delay.plain_clips(self.script), COST_TURNS))
        with tempfile.TemporaryDirectory() as folder:
            start, idle, peak, _ = turn_delay.costs(backchat_settings(self.models), clips, Path(folder))
        self.results.costs = {
            "start_s": round(start, 2),
            "idle_percent": idle,
            "peak_gb": round(peak / 1e9, 2),
        }

    def score_words(self) -> None:
        heard = self.results.runs.get("backchat", {})
        if not heard or not all("text" in turn for turn in self.turns):
            return
        clips = [self.script.parent / self.turns[number]["clip"] for number in heard]
        transcripts = {
            "whole_window": dict(
                zip(heard, word_errors.whole_window(self.models.whisper, clips), strict=True)
            ),
            "backchat": {number: result.heard for number, result in heard.items()},
        }
        recorded = [number for number in heard if self.turns[number].get("voice") == "recorded"]
        for speech, numbers in {"all turns": list(heard), "real speech": recorded}.items():
            if said := [self.turns[number]["text"] for number in numbers]:
                self.results.word_errors[speech] = {
                    who: word_errors.error_rate(said, [texts[number] for number in numbers])
                    for who, texts in transcripts.items()
                }

    def _calls(self, name: str, run: str, calls: Sequence[Mapping[int, ScriptedTurn]], folder: Path) -> None:
        """Make the calls at once. Each is a new conversation, with the same room noise for every contender."""
        contender = self.contenders[name]

        async def together() -> list[list[TurnResult]]:
            return await asyncio.gather(
                *(call(contender, list(turns.values()), folder, seed=min(turns)) for turns in calls)
            )

        with processes.resumed(contender.processes):
            for turns, results in zip(calls, asyncio.run(together()), strict=True):
                self.results.runs[run].update(zip(turns, results, strict=True))
        print(targets.summary(self.results, run), file=sys.stderr)
