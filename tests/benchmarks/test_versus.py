"""How `make bench` shares out the turns and judges the results."""

import pytest

from backchat.cli.caller import TurnResult
from benchmarks import blocks, release, targets
from benchmarks.results import Results


def results_with(gaps):
    results = Results()
    for run, by_turn in gaps.items():
        results.runs[run] = {number: TurnResult("clip", False, False, gap) for number, gap in by_turn.items()}
    return results


def test_a_block_never_begins_with_an_interruption():
    assert blocks.split([{}, {}, {"interrupts": True}, {}, {}, {}], 2) == [[0, 1, 2], [3, 4], [5]]


def test_contenders_alternate_and_a_sample_is_spread_over_the_run():
    order = blocks.interleaved([[0], [1], [2], [3]], ["a", "b"], {"b": 2})
    assert [f"{name}{block[0]}" for name, block in order] == ["a0", "b0", "a1", "a2", "b2", "a3"]


@pytest.mark.parametrize(("gap", "missed"), [(500, False), (600, True)])
def test_a_ratio_counts_only_the_shared_turns(gap, missed):
    rows = targets.rows(results_with({"backchat": {0: gap, 1: 9000}, "release": {0: 1000}}))
    assert (rows[0].ours, any(row.missed for row in rows)) == (gap, missed)


def test_the_closest_peer_is_chosen_by_ratio():
    gaps = {"backchat": {0: 100, 1: 900}, "pipecat-tuned": {0: 1000}, "speech-to-speech": {1: 2000}}
    assert targets.closest_peer(results_with(gaps)) == "speech-to-speech"


def test_a_commit_that_is_not_in_the_clone_is_named():
    with pytest.raises(SystemExit, match="no-such-commit is not in this clone"):
        release.source("no-such-commit")
