"""The wheel, in an environment of its own with nothing but its declared dependencies."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.paths import ROOT
from tests.support.requests import get
from tests.support.serving import game, real_server

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT], check=True
    )
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module", params=["wheel", "git"])
def program(request, wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean environment")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    source = wheel if request.param == "wheel" else f"git+{ROOT.as_uri()}"
    subprocess.run([folder / "bin" / "python", "-m", "pip", "install", "--quiet", source], check=True)
    return folder / "bin" / "backchat"


def test_the_wheel_holds_every_file_of_the_package(wheel):
    files = (path for path in (ROOT / "backchat").rglob("*") if path.is_file() and path.suffix != ".pyc")
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert held == {path.relative_to(ROOT).as_posix() for path in files}


async def test_it_talks_replays_and_serves(program, environment, question, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clean = {name: value for name, value in environment.items() if name != "PYTHONPATH"}

    def run(*arguments):
        return subprocess.run([program, *arguments], env=clean, capture_output=True, text=True)

    talk = run(
        "talk", "--preset", "cpu", "--input", question, "--output", "out.wav", "--json", "--record", "take"
    )
    assert "Paris" in json.loads(talk.stdout.splitlines()[-1])["heard"]
    assert run("replay", "take", "--report", "report.html").returncode == 0
    assert "Paris" in Path("report.html").read_text("utf-8")
    assert (
        "`moshi` extra" in run("talk", "--preset", "duplex", "--input", question, "--output", "x.wav").stderr
    )
    assert "extra `ray`" in run("serve", "--ray").stderr
    with real_server(clean, "--store", "worlds.db", program=[program]) as server:
        assert [(await get(server, path)).status_code for path in ("/", "/main.js")] == [200, 200]
        async with game(server.url) as g:
            await g.open(character="smith", world="vale")
            done = await g.ask("npc.speak", "reply.done", npc="smith", text="Well met.")
    assert done["stored"] and g.audio[done["reply"]]
