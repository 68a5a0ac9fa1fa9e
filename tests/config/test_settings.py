from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backchat import InputError, load_settings
from backchat.config.loading import FIELDS
from tests.support.paths import ROOT

CLEAN = '[agent]\ninstructions = """\nTu es Zoë.\nSois brève."""\n\n[llm]\ntemperature = 0.2\n'


def test_later_sources_win(tmp_path, monkeypatch):
    config = tmp_path / "my.toml"
    config.write_text("[llm]\ntop_k = 1\nseed = 1\nmax_tokens = 1")
    monkeypatch.setenv("BACKCHAT_LLM_SEED", "2")
    monkeypatch.setenv("BACKCHAT_LLM__MAX_TOKENS", "2")
    llm = load_settings({"llm.seed": "3"}, config=config).llm
    assert (llm.top_k, llm.max_tokens, llm.seed) == (1, 2, 3)


@pytest.mark.parametrize(
    "saved", [CLEAN.encode("utf-8-sig"), CLEAN.replace("\n", "\r\n").encode(), f"\n\n{CLEAN}  \n\n".encode()]
)
def test_a_file_as_editors_save_it_reads_as_a_clean_one(tmp_path, saved):
    (tmp_path / "mes réglages.toml").write_bytes(saved)
    expected = load_settings({"agent": {"instructions": "Tu es Zoë.\nSois brève."}, "llm.temperature": 0.2})
    assert load_settings(config=tmp_path / "mes réglages.toml") == expected


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        (b"[llm\n", "not valid TOML.*line 1"),
        (b"[lmm]\nseed = 1", r"unknown setting lmm\.seed in .*my\.toml\. Did you mean llm\.seed"),
        (b"temperature = 1", r"Did you mean llm\.temperature"),
        (b"[llm]\nseed = {a = 1}", r"for llm\.seed in"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, saved, message):
    (tmp_path / "my.toml").write_bytes(saved)
    with pytest.raises(InputError, match=message):
        load_settings(config=tmp_path / "my.toml")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("llm.temprature", "1", r"unknown setting llm\.temprature\. Did you mean llm\.temperature\?"),
        ("llm.temperature", "hot", r"wrong value 'hot' for llm\.temperature: .*number"),
        ("llm.temperature", "nan", r"llm\.temperature"),
        ("llm.top_p", 2, r"llm\.top_p: .*less than or equal to 1"),
        ("llm.url", "localhost:11434", r"llm\.url"),
        ("tts.engine", "Pyper", r"tts\.engine.*Did you mean piper\?"),
        ("llm.max_tokens", 5000, r"llm\.max_tokens \(5000\) must be below llm\.context"),
        ("asr.hints", "[oops", r"asr\.hints"),
    ],
)
def test_a_mistake_names_the_key(key, value, message):
    with pytest.raises(InputError, match=message):
        load_settings({key: value})


def test_a_misspelt_variable_or_preset_is_refused(monkeypatch):
    with pytest.raises(InputError, match="choose from .*cpu"):
        load_settings(preset="cup")
    monkeypatch.setenv("BACKCHAT_LLM_MODLE", "x")
    with pytest.raises(InputError, match="Did you mean BACKCHAT_LLM_MODEL"):
        load_settings()


@pytest.mark.parametrize(
    "typed", ["Yrsolde, Old Tam", '["Yrsolde", "Old Tam"]', "['Yrsolde', 'Old Tam',]", ["Yrsolde", "Old Tam"]]
)
def test_a_list_can_be_typed_in_the_usual_ways(typed):
    assert load_settings({"asr.hints": typed}).asr.hints == ("Yrsolde", "Old Tam")


def test_paths_in_a_file_are_relative_to_it_and_repos_stay_repos(tmp_path):
    (tmp_path / "m.gguf").touch()
    (tmp_path / "my.toml").write_text('llm.model = "m.gguf"\nasr.model = "a/b"\nruntime.model_dir = "cache"')
    settings = load_settings(config=tmp_path / "my.toml")
    assert (Path(settings.llm.model), settings.asr.model) == (tmp_path / "m.gguf", "a/b")
    assert settings.runtime.model_dir == tmp_path / "cache"


def test_the_api_key_is_not_shown():
    assert "hunter2" not in repr(load_settings({"llm.api_key": "hunter2"}))


@given(st.sampled_from(sorted(FIELDS)), st.text() | st.integers() | st.floats() | st.lists(st.none()))
def test_any_value_is_taken_or_refused_by_name(key, value):
    try:
        load_settings({key: value})
    except InputError as error:
        assert key in str(error)


def test_every_setting_is_documented():
    manual = (ROOT / "docs" / "settings.md").read_text(encoding="utf-8")
    assert [key for key in FIELDS if f"`{key}`" not in manual] == []


@pytest.mark.parametrize(
    ("line", "named"),
    [("instructions =\xa0'Hi'", "no-break space"), ("instructions = “Hi”", "left double quotation mark")],
)
def test_a_pasted_lookalike_that_breaks_a_file_is_named(tmp_path, line, named):
    (tmp_path / "my.toml").write_text(f"[agent]\r\n{line}\r\n", encoding="utf-8", newline="")
    with pytest.raises(InputError, match=rf"line 2, column \d+\), where it has a {named}$"):
        load_settings(config=tmp_path / "my.toml")
