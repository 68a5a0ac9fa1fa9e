"""`--record` and `backchat replay`, on real models and in a real browser."""

import json
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import soundfile

from backchat import load_settings
from backchat.testing import assert_rerun
from tests.support.paths import FIRST_RELEASE

NO_MODELS = (
    "import sys; sys.modules.update(dict.fromkeys(['llama_cpp', 'ctranslate2', 'onnxruntime', 'piper']))"
)


@pytest.mark.slow
def test_a_talk_that_is_killed_replays_to_its_last_second_and_reruns(
    backchat, environment, real_models, question, tmp_path
):
    folder, spoken = tmp_path / "call", soundfile.read(question)[0]
    soundfile.write(tmp_path / "long.wav", np.pad(spoken, (0, 16_000 * 60)), 16_000)
    command = [sys.executable, "-m", "backchat", "talk", "--json", "--record", folder, "--input", "long.wav"]
    live = []
    with subprocess.Popen(
        [*command, "--output", "out.wav"], stdout=subprocess.PIPE, env=environment, cwd=tmp_path
    ) as talk:
        while not live or live[-1]["type"] != "reply.done":
            live.append(json.loads(talk.stdout.readline()))
        time.sleep(1)
        talk.kill()

    replay = backchat("replay", folder, "--json", "--output", "both.wav", before=NO_MODELS)
    assert ([json.loads(line) for line in replay.stdout.splitlines()], replay.returncode) == (live, 0)
    assert "ends early" in replay.stderr
    for name in ("microphone.wav", "microphone-raw.wav", "loudspeaker.wav", "../both.wav"):
        assert soundfile.info(folder / name).duration > live[-1]["t"]
    assert np.allclose(soundfile.read(folder / "microphone.wav")[0][: len(spoken)], spoken, atol=1e-4)

    again = backchat("talk", "--input", question, "--record", folder)
    assert (again.returncode, "overwrites nothing" in again.stderr) == (2, True)
    with pytest.raises(AssertionError) as failed:
        assert_rerun(
            folder,
            load_settings(real_models),
            max_word_error=0,
            same_turns=True,
            same_replies=True,
            max_delay=0,
        )
    failures, table = str(failed.value).split("\n\n")
    assert failures.startswith("turn 1 was answered after") and "\n" not in failures
    assert "same  What is the capital of France?" in table


def test_parts_and_changed_settings(backchat_in_process):
    logged = [json.loads(line) for line in (FIRST_RELEASE / "events.jsonl").read_text().splitlines()]
    part = backchat_in_process("replay", FIRST_RELEASE, "--json", "--from", "3", "--to", "0:05")
    assert [json.loads(line)["t"] for line in part.stdout.splitlines()] == [
        e["t"] for e in logged if 3 <= e["t"] <= 5
    ]
    changed = backchat_in_process("replay", FIRST_RELEASE, "--json", "--set", "turn.min_wait=1.2")
    assert changed.returncode == 1 and "recorded: " in changed.stderr and "replayed: " in changed.stderr
    nothing = backchat_in_process("replay", FIRST_RELEASE.parent)
    assert (nothing.returncode, "recording-v1" in nothing.stderr) == (2, True)


def test_the_report_plays_and_keeps_spoken_text_as_text(backchat, browser, tmp_path):
    folder, markup = (
        shutil.copytree(FIRST_RELEASE, tmp_path / "<i>call"),
        "<img src=x onerror=alert(1)></script>",
    )
    for name in ("inbox.jsonl", "events.jsonl"):
        (folder / name).write_text((folder / name).read_text().replace("France", f"France {markup}"))
    assert backchat("replay", folder, "--report", "report.html").returncode == 0
    page, trouble = browser.new_page(), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on(
        "request", lambda request: request.url.startswith(("file:", "data:")) or trouble.append(request.url)
    )
    page.goto((tmp_path / "report.html").as_uri())
    assert markup in page.inner_text("main") and page.locator("img").count() == 0
    assert page.locator("svg polygon").count() == 2 and page.locator("main del").first.inner_text()
    assert "recogniser" in page.locator("figcaption").first.inner_text()
    page.locator("article button").last.click()
    page.wait_for_selector("article:last-child.playing")
    duration = page.evaluate("document.querySelector('audio').duration")
    assert (duration, trouble) == (
        pytest.approx(soundfile.info(folder / "loudspeaker.wav").duration, abs=0.1),
        [],
    )
