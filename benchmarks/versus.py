"""backchat against an earlier release and its peers, in turn on the same models, timed from outside.

Run it on an idle machine. It prints a table and then JSON, and exits with 1 if a target is missed.
After Ctrl-C it prints what it has measured, and exits with 130.
"""

import argparse
import json
import signal
import sys
from contextlib import ExitStack, nullcontext
from dataclasses import asdict
from pathlib import Path

from backchat.cli.caller import read_script
from backchat.engines.llm.llama.files import FALLBACK_REPO
from backchat.errors import BackchatError
from benchmarks import contenders, processes, release, targets, turn_set
from benchmarks.contenders import NAMES, OURS, TUNED_PEERS
from benchmarks.parts import Bench

PARTS = ("turns", "crowd", "long", "typed", "costs")
CROWD_TURNS = 21
INTERRUPTED = 130


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def sample(text: str) -> tuple[str, int]:
    name, equals, turns = text.partition("=")
    if name not in NAMES or not equals:
        raise argparse.ArgumentTypeError(f"must be NAME=TURNS, with one of {', '.join(NAMES)}")
    return name, positive(turns)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--script", default="held_out", help="held_out (the default), tune, or a turns.toml")
    add("--turns", type=positive, help="only this many of its turns")
    add("--only", nargs="+", choices=NAMES, default=NAMES, help="these contenders")
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help="these measurements")
    add("--no-crowd", action="store_true", help=f"leave out the run with {targets.CROWD} callers")
    add(
        "--sample",
        nargs="+",
        type=sample,
        default=[],
        metavar="NAME=TURNS",
        help="give it about so many turns",
    )
    add("--block", type=positive, default=7, help="turns before the next contender's go (default: 7)")
    add("--crowd-turns", type=positive, help=f"for each caller (default: {CROWD_TURNS}, or --turns if fewer)")
    add("--repeats", type=positive, default=3, help="of the long turn, and of ten typed lines (default: 3)")
    add("--release", default=release.DEFAULT_COMMIT, metavar="COMMIT", help="default: %(default)s")
    add("--llm", default=FALLBACK_REPO, help="default: %(default)s")
    add("--busy", action="store_true", help="keep one core busy during the spoken turns")
    add("--each", action="store_true", help="also print every turn")
    args = parser.parse_args()
    args.parts = set(args.parts) - ({"crowd"} if args.no_crowd else set())
    args.script = turn_set.script(args.script) if args.script in turn_set.HALVES else Path(args.script)
    if not args.script.is_file():
        parser.error(f"there is no file {args.script}")
    return args


def measure(bench: Bench, args: argparse.Namespace) -> None:
    needed = NAMES if "turns" in args.parts else OURS if args.parts - {"costs"} else ()
    with ExitStack() as servers:
        for name in (name for name in needed if name in args.only):
            print(f"starting {name}", file=sys.stderr)
            bench.contenders[name] = servers.enter_context(contenders.start(name, bench.models, args.release))
            if name in TUNED_PEERS:
                bench.warm_up(name)
            processes.suspend(bench.contenders[name].processes)
        with processes.busy_core() if args.busy else nullcontext():
            if "turns" in args.parts:
                bench.one_caller(args.turns, dict(args.sample))
            if "crowd" in args.parts:
                bench.crowd(args.crowd_turns or min(CROWD_TURNS, args.turns or len(bench.turns)))
            if "long" in args.parts:
                bench.long_turns(args.repeats)
        if "typed" in args.parts:
            bench.typed_lines(args.repeats)
    if "costs" in args.parts and "backchat" in args.only:
        bench.costs()
    bench.score_words()


def report(bench: Bench, args: argparse.Namespace) -> bool:
    """Print the results, and return whether a target was missed."""
    results = bench.results
    for run, turns in results.runs.items() if args.each else ():
        for result in turns.values():
            print(json.dumps({"run": run} | asdict(result)))
    print(f"{args.llm}; release {args.release}{'; one core busy' * args.busy}")
    for run in results.runs:
        print(targets.summary(results, run))
    table = targets.rows(results)
    print(targets.HEADING, *table, sep="\n")
    print(json.dumps({"llm": args.llm, "busy": args.busy} | results.figures()))
    return any(row.missed for row in table)


def main() -> int:
    args = parse_arguments()
    try:
        models = contenders.Models.fetch(args.llm)
    except BackchatError as error:
        raise SystemExit(str(error)) from None
    bench = Bench(args.script, read_script(args.script), models, args.block)
    # A suspended contender cannot notice that this process has gone, so it must be ended from here.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.default_int_handler)
    try:
        measure(bench, args)
    except KeyboardInterrupt:
        report(bench, args)
        return INTERRUPTED
    return report(bench, args)


if __name__ == "__main__":
    sys.exit(main())
