"""Divides a script into blocks of turns, and decides who takes which block when."""

from collections.abc import Iterator, Mapping, Sequence

from backchat.cli.caller import ScriptedTurn


def split(turns: Sequence[ScriptedTurn], size: int) -> list[list[int]]:
    """Return the turns' numbers by block. An interruption stays with the turn whose reply it interrupts."""
    blocks: list[list[int]] = []
    for number, turn in enumerate(turns):
        if not blocks or (len(blocks[-1]) >= size and not turn.get("interrupts")):
            blocks.append([])
        blocks[-1].append(number)
    return blocks


def sampled(blocks: list[list[int]], turns: int) -> list[list[int]]:
    """Return whole blocks with about that many turns, spread evenly so that they share the host's drift."""
    count = min(len(blocks), max(1, round(turns * len(blocks) / sum(map(len, blocks)))))
    return [blocks[number * len(blocks) // count] for number in range(count)]


def in_turn(names: Sequence[str], round_number: int) -> list[str]:
    """Each round another contender goes first."""
    first = round_number % len(names) if names else 0
    return [*names[first:], *names[:first]]


def interleaved(
    blocks: list[list[int]], names: Sequence[str], samples: Mapping[str, int]
) -> Iterator[tuple[str, list[int]]]:
    for round_number, block in enumerate(blocks):
        for name in in_turn(names, round_number):
            if name not in samples or block in sampled(blocks, samples[name]):
                yield name, block
