"""Times any voice agent on a websocket from outside. backchat/cli/caller.py says what is measured."""

import argparse
import asyncio
import json
from collections.abc import Awaitable
from dataclasses import asdict
from pathlib import Path

from backchat.cli.caller import TurnResult, read_script, rotated, run_call, summarise


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--wire", choices=["realtime", "pcm"], default="realtime")
    parser.add_argument("--script", type=Path, required=True, help="[[turn]] tables that each name a `clip`")
    parser.add_argument("--callers", type=int, default=1, help="calls at the same time")
    parser.add_argument("--turns", type=int, help="stop each call after this many turns")
    parser.add_argument("--each", action="store_true", help="also print every turn")
    parser.add_argument("--save", type=Path, help="an existing folder for each reply's audio")
    args = parser.parse_args()
    turns = read_script(args.script)

    def call_from(seed: int) -> Awaitable[list[TurnResult]]:
        own = rotated(turns, seed)[: args.turns]
        return run_call(args.url, args.wire, own, args.script.parent, seed, args.save)

    calls = await asyncio.gather(*map(call_from, range(args.callers)))
    results = [result for call in calls for result in call]
    for result in results if args.each else []:
        print(json.dumps(asdict(result)))
    print(json.dumps(summarise(results)))


if __name__ == "__main__":
    asyncio.run(main())
