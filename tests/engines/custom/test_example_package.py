"""examples/espeak_voice, installed by pip and used from the command line."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import soundfile

from backchat import Audio
from tests.support import serving
from tests.support.paths import ROOT


@pytest.fixture(scope="module")
def espeak(tmp_path_factory):
    """The variables that choose the installed voice."""
    if not shutil.which("espeak-ng") and not os.environ.get("CI"):
        pytest.skip("espeak-ng is not installed")
    folder = tmp_path_factory.mktemp("espeak")
    source = shutil.copytree(ROOT / "examples" / "espeak_voice", folder / "source")  # pip builds in place
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder / "site"]
    subprocess.run([*install, source], check=True)
    path = os.pathsep.join([str(folder / "site"), *filter(None, [os.environ.get("PYTHONPATH")])])
    return {"PYTHONPATH": path, "BACKCHAT_TTS_ENGINE": "espeak"}


@pytest.mark.integration
def test_say(espeak, backchat, whisper, tmp_path):
    text = "--help me carry the water to the house."
    assert backchat("say", "--output", "a.wav", "--", text, env=espeak).returncode == 0
    samples = Audio(*soundfile.read(tmp_path / "a.wav", dtype="float32")).resampled(16_000).samples
    assert "house" in whisper.read(samples).lower()
    result = backchat("say", "Hello.", "--output", "a.wav", "--set", "tts.voice=xx-none", env=espeak)
    assert result.returncode == 1 and "the voice espeak failed: espeak-ng -v xx-none" in result.stderr


@pytest.mark.integration
def test_doctor(espeak, backchat):
    result = backchat("doctor", env=espeak)
    assert result.returncode == 0 and "ok    tts    the voice espeak: first audio" in result.stdout


@pytest.mark.integration
def test_talk(espeak, backchat, question):
    result = backchat("talk", "--input", question, "--output", "a.wav", "--json", env=espeak)
    [done] = [event for event in map(json.loads, result.stdout.splitlines()) if event["type"] == "reply.done"]
    assert result.returncode == 0 and "Paris" in done["heard"]


@pytest.mark.integration
async def test_serve(espeak, environment):
    with serving.real_server(environment | espeak, "--set", "tts.voices=en-gb") as server:
        async with serving.game(server.url) as player:
            await player.open(voice="en-gb", speed=1.5, lexicon={"Qx": "Kicks"})
            done = await player.ask("npc.speak", "reply.done", npc="smith", text="Welcome, Qx.")
    words = [word["word"] for message in player.all("reply.words") for word in message["words"]]
    assert done["heard"] == "Welcome, Qx." and words == ["Welcome,", "Qx."]
    assert player.all("reply.visemes") and player.audio[done["reply"]]
