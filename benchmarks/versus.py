"""backchat against Pipecat, one after the other on the same models, timed from outside by the caller.

Run it on an idle machine. It prints a table and then JSON, and exits with 1 if a target is missed.
"""

import argparse
import asyncio
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from backchat.cli.caller import ScriptedTurn, TurnResult, read_script, run_call, summarise
from benchmarks import contenders, turn_set, word_errors

# Pipecat never shortens its prompt, so both get a fresh conversation this often.
TURNS_PER_CALL = 21
CROWD = 4

Figures = dict[str, Any]


@dataclass(frozen=True)
class Row:
    name: str
    ours: float | None
    peers: float | None
    target: str
    limit: float | None
    """The highest figure that meets the target, if this run can tell."""

    @property
    def missed(self) -> bool:
        return self.ours is not None and self.limit is not None and self.ours > self.limit

    def __str__(self) -> str:
        ratio = round(self.ours / self.peers, 2) if self.ours is not None and self.peers else None
        cells = "".join(f"{'-' if cell is None else cell:>10}" for cell in (self.ours, self.peers, ratio))
        verdict = "" if self.ours is None or self.limit is None else "MISSED" if self.missed else "ok"
        return f"{self.name:<40}{cells}   {self.target:<36}{verdict}"


def rows(figures: Figures) -> Iterator[Row]:
    ours, peers, crowd = (figures.get(name, {}) for name in ("backchat", "pipecat", "crowd"))

    def row(name: str, key: str, target: str, limit: float | None) -> Row:
        return Row(name, ours.get(key), peers.get(key), target, limit)

    def share(key: str, factor: float) -> float | None:
        return None if peers.get(key) is None else peers[key] * factor

    pauses, reference = (ours or peers)["hesitant_turns"], figures.get("whole_window_word_errors")
    yield row("median gap, ms", "gap_p50_ms", "0.20 of Pipecat's", share("gap_p50_ms", 0.2))
    yield row("90th percentile gap, ms", "gap_p90_ms", "0.25 of Pipecat's", share("gap_p90_ms", 0.25))
    yield row(f"cut-ins on {pauses} pauses", "pause_cut_ins", "1 in 10", pauses / 10)
    yield row("cut-ins on other turns", "other_cut_ins", "", None)
    yield row("turns unanswered", "unanswered", "none", 0)
    yield row("median time to fall silent, ms", "stop_p50_ms", "Pipecat's", share("stop_p50_ms", 1))
    yield row("stalls, ms in all", "stall_ms", "none", 0)
    yield row("longest silence in a reply, ms", "longest_silence_ms", "700", 700)
    if reference is not None:
        yield row(
            "word errors, %", "word_errors", f"whole-window Whisper's {reference}, plus 1", reference + 1
        )
    if crowd:
        alone = peers.get("gap_p50_ms")
        yield Row(f"{CROWD} callers: turns unanswered", crowd["unanswered"], None, "none", 0)
        yield Row(
            f"{CROWD} callers: median gap, ms",
            crowd["gap_p50_ms"],
            alone,
            "below Pipecat's with one",
            alone and alone - 1,
        )


def figures_of(results: Sequence[TurnResult]) -> Figures:
    return summarise(list(results)) | {
        "pause_cut_ins": sum(result.cut_in and result.hesitant for result in results),
        "other_cut_ins": sum(result.cut_in and not result.hesitant for result in results),
    }


def measure(
    script: Path, turns: list[ScriptedTurn], only: str | None, crowd: bool
) -> tuple[Figures, dict[str, list[TurnResult]]]:
    models, folder = contenders.Models.fetch(), script.parent
    calls = [turns[at : at + TURNS_PER_CALL] for at in range(0, len(turns), TURNS_PER_CALL)]
    results: dict[str, list[TurnResult]] = {}

    def run_calls(name: str, url: str, wire: str, seeds: Sequence[int]) -> None:
        async def together() -> list[list[TurnResult]]:
            return await asyncio.gather(
                *(run_call(url, wire, calls[seed % len(calls)], folder, seed) for seed in seeds)
            )

        for call in asyncio.run(together()):
            results.setdefault(name, []).extend(call)
        print(f"{name}: {len(results[name])} turns", file=sys.stderr)

    if only != "pipecat":
        with contenders.backchat(models) as url:
            for seed in range(len(calls)):
                run_calls("backchat", url, "realtime", [seed])
            if crowd:
                run_calls("crowd", url, "realtime", range(CROWD))
    if only != "backchat":
        for seed in range(len(calls)):
            with contenders.pipecat(models) as url:
                run_calls("pipecat", url, "pcm", [seed])

    figures: Figures = {name: figures_of(each) for name, each in results.items()}
    if only != "pipecat" and all("text" in turn for turn in turns):
        said = [turn["text"] for turn in turns]
        reference = word_errors.whole_window(models.whisper, [folder / turn["clip"] for turn in turns])
        figures["whole_window_word_errors"] = word_errors.error_rate(said, reference)
        figures["backchat"]["word_errors"] = word_errors.error_rate(
            said, [r.heard for r in results["backchat"]]
        )
    return figures, results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--script", default="held_out", help="held_out (the default), tune, or a turns.toml")
    parser.add_argument("--turns", type=int, help="only this many of its turns")
    parser.add_argument("--only", choices=["backchat", "pipecat"])
    parser.add_argument("--no-crowd", action="store_true", help=f"leave out the run with {CROWD} callers")
    parser.add_argument("--each", action="store_true", help="also print every turn")
    args = parser.parse_args()
    if args.turns is not None and args.turns < 1:
        parser.error("--turns must be at least 1")
    script = turn_set.script(args.script) if args.script in turn_set.HALVES else Path(args.script)
    if not script.is_file():
        parser.error(f"there is no file {script}")

    figures, results = measure(script, read_script(script)[: args.turns], args.only, not args.no_crowd)
    for name, each in results.items() if args.each else ():
        for result in each:
            print(json.dumps({"run": name} | asdict(result)))
    table = list(rows(figures))
    print(f"{'':<40}{'backchat':>10}{'Pipecat':>10}{'ratio':>10}   at most", *table, sep="\n")
    print(json.dumps(figures))
    return any(row.missed for row in table)


if __name__ == "__main__":
    sys.exit(main())
