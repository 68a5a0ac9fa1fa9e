"""`backchat bench`."""

import json

import pytest


@pytest.mark.slow
def test_it_calls_a_server_of_its_own_and_prints_the_figures(backchat):
    result = backchat(
        "bench", "--turns", "1", "--json", "--set", "llm.max_tokens=6", "--set", "server.token=mine"
    )
    figures = json.loads(result.stdout)
    assert (result.returncode, figures["turns"], figures["unanswered"]) == (0, 1, 0)
    assert figures["gap_p50_ms"] > 0


@pytest.mark.parametrize(("script", "names"), [("", "[[turn]]"), ('[[turn]]\nclip = "gone.wav"', "gone.wav")])
def test_a_script_that_cannot_be_used_is_refused_before_any_model_loads(
    backchat_in_process, tmp_path, script, names
):
    (tmp_path / "turns.toml").write_text(script)
    result = backchat_in_process("bench", "--script", "turns.toml")
    assert (result.returncode, names in result.stderr) == (2, True)
