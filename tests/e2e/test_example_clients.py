"""The example clients. Godot is not run: its scripts are linted, and what they name is checked."""

import json
import re
import socket
import subprocess
import sys
from typing import get_args

import pytest
import soundfile

from backchat import events
from backchat.server.npc import answers, requests
from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples"
GODOT = EXAMPLES / "godot"


def run(*arguments, folder):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, encoding="utf-8")


@pytest.mark.slow
def test_the_python_client_buys_something_and_the_character_remembers(served, tmp_path):
    def say(*arguments):
        result = run(EXAMPLES / "npc_client.py", "--url", served, *arguments, folder=tmp_path)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout, json.loads((tmp_path / "memory.json").read_text("utf-8"))["entries"]

    printed, saved = say("One lantern, please.", "--buy")
    assert "[sells: lantern]" in printed
    assert "paid 8 coppers" in [entry.get("result") for entry in saved]
    samples, rate = soundfile.read(tmp_path / "reply.wav")
    assert len(samples) > rate / 2 and 0.01 < samples.std() < 0.4

    printed, later = say("Say goodbye in two words.")
    assert "paid 8 coppers" in [entry.get("result") for entry in later[: len(saved)]]
    lines = [entry["text"] for entry in later if entry["kind"] == "line"]
    assert lines == ["One lantern, please.", "Say goodbye in two words."]
    spoken = [entry["text"] for entry in later[len(saved) :] if entry["kind"] == "reply"]
    assert " ".join(re.findall(r"\d s  (.+)", printed)) == " ".join(spoken) != ""


def test_the_python_client_reports_a_refusal_or_a_missing_server_in_one_line(served, tmp_path):
    (tmp_path / "memory.json").write_text("[]")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for url, message in [
            (served, "bad_memory"),
            (f"ws://127.0.0.1:{deaf.getsockname()[1]}", "cannot talk"),
        ]:
            result = run(EXAMPLES / "npc_client.py", "--url", url, "Hello.", folder=tmp_path)
            [line] = result.stderr.splitlines()
            assert result.returncode == 1 and message in line


@pytest.mark.parametrize("tool", [["linter"], ["formatter", "--check"]], ids=["gdlint", "gdformat"])
def test_the_godot_scripts_are_clean(tool):
    result = run("-m", f"gdtoolkit.{tool[0]}", *tool[1:], *GODOT.rglob("*.gd"), folder=GODOT)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_godot_scripts_name_only_messages_that_exist():
    source = "".join(path.read_text("utf-8") for path in GODOT.rglob("*.gd"))
    named = set(re.findall(r'"((?:session|npc|player|user|reply|action|memory|scene)\.[a-z]+)"', source))
    known = {*requests.KINDS, *(kind.type for kind in get_args(events.Event) + get_args(answers.Answer))}
    assert "npc.open" in named and named <= known


def test_the_godot_demo_refers_only_to_files_and_nodes_that_exist():
    project, scene, script = (
        (GODOT / name).read_text("utf-8") for name in ("project.godot", "demo/tavern.tscn", "demo/tavern.gd")
    )
    files = re.findall(r'"res://(.+?)"', project + scene)
    assert files and [name for name in files if not (GODOT / name).is_file()] == []
    unique = set(re.findall(r'\[node name="(\w+)".*\]\nunique_name_in_owner = true', scene))
    assert unique and set(re.findall(r"= %(\w+)", script)) == unique
