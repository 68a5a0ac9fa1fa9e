"""What a run of `make bench` has measured so far, and the figures that follow from it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from backchat.cli.caller import TurnResult, summarise

Figures = dict[str, Any]


def crowd_run(name: str) -> str:
    return "crowd" if name == "backchat" else f"{name}-crowd"


def figures_of(results: Iterable[TurnResult]) -> Figures:
    if not (results := list(results)):
        return {}
    return summarise(results) | {
        "pause_cut_ins": sum(result.cut_in and result.hesitant for result in results),
        "other_cut_ins": sum(result.cut_in and not result.hesitant for result in results),
    }


@dataclass
class Results:
    runs: dict[str, dict[int, TurnResult]] = field(default_factory=lambda: defaultdict(dict))
    """By run, and then by the turn's number in it."""
    typed_ms: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    word_errors: dict[str, dict[str, float]] = field(default_factory=dict)
    """By kind of speech, and then by who heard it."""
    costs: dict[str, float] = field(default_factory=dict)

    def of(self, run: str, shared_with: str | None = None) -> Figures:
        """Return a run's figures, if need be on only the turns that another run took too."""
        turns, others = self.runs.get(run, {}), self.runs.get(shared_with or run, {})
        return figures_of(result for number, result in turns.items() if number in others)

    def typed_median_ms(self, run: str) -> int | None:
        return round(median(delays)) if (delays := self.typed_ms.get(run)) else None

    def figures(self) -> Figures:
        typed = {run: self.typed_median_ms(run) for run in self.typed_ms}
        others = {"typed_p50_ms": typed, "word_errors": self.word_errors, "costs": self.costs}
        return {run: self.of(run) for run in self.runs} | {
            name: each for name, each in others.items() if each
        }
