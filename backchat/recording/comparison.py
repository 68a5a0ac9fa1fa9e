"""Compares a rerun with its recording, turn by turn."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import zip_longest

from backchat.pipeline.text.word_errors import word_errors, words_of
from backchat.recording.exchanges import Exchange

Pair = tuple[Exchange | None, Exchange | None]


@dataclass(frozen=True)
class Thresholds:
    max_word_error: float | None = None
    """The share of all the recorded transcripts' words that may change."""
    max_delay: float | None = None
    """The longest delay allowed for any reply, in seconds."""
    max_slowdown: float | None = None
    """The most seconds by which any reply may be slower than it was in the recording."""
    same_turns: bool = False
    """Require the same number of turns, with the same ones interrupted."""
    same_replies: bool = False


class Comparison:
    def __init__(self, old: Sequence[Exchange], new: Sequence[Exchange]) -> None:
        said = [[" ".join(words_of(exchange.transcript)) for exchange in side] for side in (old, new)]
        blocks = SequenceMatcher(None, said[0], said[1], autojunk=False).get_opcodes()
        self.pairs: list[Pair] = [
            pair for _, a, b, c, d in blocks for pair in zip_longest(old[a:b], new[c:d])
        ]
        # Count errors only in the blocks that differ. The whole of a long conversation would take minutes.
        changed = [
            (" ".join(said[0][a:b]), " ".join(said[1][c:d])) for tag, a, b, c, d in blocks if tag != "equal"
        ]
        errors = sum(word_errors(was, now) for was, now in changed)
        self.word_error = errors / max(1, len(words_of(" ".join(said[0]))))

    def __str__(self) -> str:
        lines = []
        for number, pair in enumerate(self.pairs, 1):
            lines.append(f"turn {number}" + (f", recorded at {pair[0].t:.1f} s" if pair[0] else ", new"))
            for label, (old, new) in zip(_FIELDS, zip(*map(_field_values, pair), strict=True), strict=True):
                lines += [f"  {label:<12}same  {old}"] if old == new else [f"  {label:<12}old   {old}"]
                lines += [] if old == new else [f"  {'':<12}new   {new}"]
        return "\n".join([*lines, f"{self.word_error:.0%} of the transcripts' words changed"])

    def failures(self, limits: Thresholds) -> Iterator[str]:
        if limits.max_word_error is not None and self.word_error > limits.max_word_error:
            yield f"{self.word_error:.0%} of the words changed, and {limits.max_word_error:.0%} may"
        for number, (old, new) in enumerate(self.pairs, 1):
            yield from (f"turn {number} {failure}" for failure in _failures(old, new, limits))


_FIELDS = ("transcript", "reply", "delay", "interrupted")


def _field_values(exchange: Exchange | None) -> tuple[str, ...]:
    if exchange is None:
        return ("-",) * len(_FIELDS)
    delay = f"{exchange.delay.total * 1000:.0f} ms" if exchange.delay else "-"
    reply = " ".join(
        [exchange.reply, *(f"[{action.name} {action.arguments}]" for action in exchange.actions)]
    )
    return exchange.transcript or "-", reply or "-", delay, "yes" if exchange.interrupted else "no"


def _failures(old: Exchange | None, new: Exchange | None, limits: Thresholds) -> Iterator[str]:
    if new and new.error:
        yield f"failed: {new.error}"
    if new and new.delay and limits.max_delay is not None and new.delay.total > limits.max_delay:
        yield f"was answered after {new.delay.total:.2f} s, and {limits.max_delay:g} s is allowed"
    if old is None or new is None:
        timed = limits.max_delay is not None or limits.max_slowdown is not None
        if limits.same_turns or limits.same_replies or (timed and new is None and old and old.heard):
            yield "is new" if new else "is missing"
        return
    slower = new.delay.total - old.delay.total if old.delay and new.delay else 0.0
    if limits.max_slowdown is not None and slower > limits.max_slowdown:
        yield f"was answered {slower:.2f} s later, and {limits.max_slowdown:g} s is allowed"
    if limits.same_turns and old.done and old.interrupted != new.interrupted:
        yield "is now interrupted" if new.interrupted else "is no longer interrupted"
    if limits.same_replies and not _same_reply(old, new):
        yield "has another reply"


def _same_reply(old: Exchange, new: Exchange) -> bool:
    """Compare two replies. A prefix is enough if one was cut off, since its length depends on timing."""
    if old.interrupted or new.interrupted or old.done is None:
        return old.reply.startswith(new.reply) or new.reply.startswith(old.reply)
    return _field_values(old)[1] == _field_values(new)[1]
