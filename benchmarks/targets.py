"""The targets of `make bench`, as a table beside what was measured."""

from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks import long_turn
from benchmarks.contenders import NAMES, OURS, PEERS
from benchmarks.results import Results, crowd_run

CROWD = 4
CUT_INS_PER_PAUSE = 4 / 50
HEADING = f"{'':<58}{'measured':>9}{'against':>9}{'ratio':>7}   at most"


@dataclass(frozen=True)
class Row:
    name: str
    ours: float | None
    theirs: float | None = None
    target: str = ""
    limit: float | None = None
    """The highest figure that meets the target, if this run can tell."""

    @property
    def missed(self) -> bool:
        return self.ours is not None and self.limit is not None and self.ours > self.limit

    def __str__(self) -> str:
        ratio = f"{self.ours / self.theirs:.3f}" if self.ours is not None and self.theirs else "-"
        cells = "".join(f"{'-' if cell is None else cell:>9}" for cell in (self.ours, self.theirs))
        verdict = (
            "not judged" if self.ours is None or self.limit is None else "MISSED" if self.missed else "ok"
        )
        return (
            f"{self.name:<58}{cells}{ratio:>7}   {self.target:<28}{verdict if self.target else ''}".rstrip()
        )


def _ratio_row(name: str, ours: float | None, theirs: float | None, factor: float | None) -> Row:
    if factor is None:
        return Row(name, ours, theirs)
    return Row(name, ours, theirs, f"{factor:.2f} times", None if theirs is None else theirs * factor)


def _against(results: Results, other: str, label: str, key: str, factor: float | None) -> Row:
    ours, theirs = results.of("backchat", other), results.of(other, "backchat")
    return _ratio_row(
        f"{label}: {other}, {ours.get('turns', 0)} turns", ours.get(key), theirs.get(key), factor
    )


def closest_peer(results: Results) -> str | None:
    """Peers may have taken different turns, so they are ranked by backchat's ratio to each."""
    gaps = {peer: _against(results, peer, "", "gap_p50_ms", None) for peer in PEERS}
    ratios = {peer: row.ours / row.theirs for peer, row in gaps.items() if row.ours and row.theirs}
    return max(ratios, key=ratios.__getitem__, default=None)


def _gaps(results: Results) -> Iterator[Row]:
    yield _against(results, "release", "median gap, ms", "gap_p50_ms", 0.55)
    yield _against(results, "pipecat", "median gap, ms", "gap_p50_ms", 0.14)
    yield _against(results, "pipecat", "90th percentile gap, ms", "gap_p90_ms", 0.20)
    closest = closest_peer(results)
    for peer in PEERS[1:]:
        if peer in results.runs and peer != closest:
            yield _against(results, peer, "median gap, ms", "gap_p50_ms", None)
    yield _against(results, closest or "none", "median gap, ms, closest peer", "gap_p50_ms", 0.14)


def _manners(results: Results) -> Iterator[Row]:
    ours = results.of("backchat")
    earlier = results.of("release") if results.of("release").get("turns") == ours.get("turns") else {}

    def row(name: str, key: str, target: str = "", limit: float | None = None) -> Row:
        return Row(name + ": release" * bool(earlier), ours.get(key), earlier.get(key), target, limit)

    pauses = ours.get("hesitant_turns", 0)
    yield row("stalls, ms in all", "stall_ms", "none", 0)
    yield row("longest silence in a reply, ms", "longest_silence_ms", "700", 700)
    yield row(f"cut-ins on {pauses} pauses", "pause_cut_ins", "4 in 50", pauses * CUT_INS_PER_PAUSE)
    yield row("cut-ins on other turns", "other_cut_ins")
    yield row("turns unanswered", "unanswered", "none", 0)
    yield _against(results, "pipecat", "median time to fall silent, ms", "stop_p50_ms", 1)
    yield Row("the same on a sound card: see make bench-manners", None, None, "100")
    for speech, rates in results.word_errors.items():
        reference = rates["whole_window"]
        name = f"word errors, %, {speech}: whole-window Whisper"
        yield Row(name, rates.get("backchat"), reference, "1 point more", round(reference + 1, 1))


def _crowd(results: Results) -> Iterator[Row]:
    run, earlier_run = map(crowd_run, OURS)
    ours, alone = results.of(run), results.of("pipecat").get("gap_p50_ms")
    stalls = (results.of(*pair).get("stall_ms") for pair in ((run, earlier_run), (earlier_run, run)))
    yield Row(f"{CROWD} callers: turns unanswered", ours.get("unanswered"), None, "none", 0)
    yield _ratio_row(f"{CROWD} callers: stalls, ms: release", *stalls, 0.1)
    name = f"{CROWD} callers: median gap, ms: pipecat with one"
    yield Row(name, ours.get("gap_p50_ms"), alone, "below it", alone and alone - 1)


def _long_and_typed(results: Results) -> Iterator[Row]:
    for name in OURS:
        judged = name == "backchat"
        long, short = results.of(f"{name}-long"), results.of(f"{name}-short")
        if long or judged:
            label = f"{name}: gap after {long_turn.SECONDS} s, ms: a short turn"
            yield _ratio_row(label, long.get("gap_p50_ms"), short.get("gap_p50_ms"), 1.3 if judged else None)
        if long and judged:
            yield Row(f"{name}: long turns unanswered", long["unanswered"], None, "none", 0)
        busy, idle = (results.typed_median_ms(f"{name}-{load}") for load in ("busy", "idle"))
        if busy or judged:
            yield _ratio_row(f"{name}: typed line, a core busy, ms: idle", busy, idle, 2 if judged else None)


def _costs(results: Results) -> Iterator[Row]:
    for name, key, limit in [
        ("warm start, s", "start_s", 4),
        ("idle load, % of a core", "idle_percent", 5),
        ("peak memory, GB", "peak_gb", 1.2),
    ]:
        yield Row(name, results.costs.get(key), None, str(limit), limit)


def rows(results: Results) -> list[Row]:
    return [row for part in (_gaps, _manners, _crowd, _long_and_typed, _costs) for row in part(results)]


def summary(results: Results, run: str) -> str:
    figures = results.of(run)
    line = (
        "{turns} turns, gap {gap_p50_ms} ms (90th {gap_p90_ms}), {cut_ins} cut-ins, "
        "{stall_ms} ms of stalls, {unanswered} unanswered"
    ).format(**figures)
    if run in NAMES[1:]:
        gaps = _against(results, run, "", "gap_p50_ms", None)
        line += (
            f"; backchat's gap is {gaps.ours / gaps.theirs:.3f} of it" if gaps.ours and gaps.theirs else ""
        )
    return f"{run}: {line}"
