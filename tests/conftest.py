import os
import shutil
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import soundfile

from backchat.audio_io.audio import LISTENING_RATE
from backchat.cli import app
from backchat.config.settings import AsrSettings, LlmSettings, TtsSettings
from backchat.engines.asr.whisper import files as whisper_files
from backchat.engines.asr.whisper.recogniser import Whisper
from backchat.engines.llm.llama import files as llama_files
from backchat.engines.store import ModelStore
from backchat.engines.tts import piper
from backchat.pipeline.scheduling.scheduler import ComputeScheduler
from tests.support import postgres, public_files, serving

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

for variable in [name for name in os.environ if name.startswith("BACKCHAT_")]:
    del os.environ[variable]

# A shell's background job ignores Ctrl-C, and so would the programs that the tests press it on.
signal.signal(signal.SIGINT, signal.default_int_handler)

SMOL = llama_files.FALLBACK_REPO
RECORDINGS = Path("/usr/share/pocketsphinx/test/data")


@pytest.fixture(scope="session")
def store():
    return ModelStore(None, print)


@pytest.fixture(scope="session")
def smol_gguf(store):
    return llama_files.fetch(store, LlmSettings(model=SMOL))


@pytest.fixture(scope="session")
def whisper(store):
    engine = Whisper(whisper_files.fetch(store, AsrSettings()), "en", 2, ComputeScheduler())
    yield engine
    engine.close()


@pytest.fixture(scope="session")
def speak(store):
    """Text to 16 kHz speech in a voice other than the agent's, the same each time."""
    folder = piper.fetch(store, TtsSettings(voice="en_US-john-medium"))

    def speak(text):
        voice = piper.Piper(folder, 1.0, 2, ComputeScheduler(), seed=1)
        voice.close()
        return voice.synthesise(text).audio.resampled(LISTENING_RATE).samples

    return speak


@pytest.fixture(scope="session")
def question(speak, tmp_path_factory):
    path = tmp_path_factory.mktemp("speech") / "question.wav"
    soundfile.write(path, np.pad(speak("What is the capital of France?"), (8000, 0)), LISTENING_RATE)
    return path


@pytest.fixture(scope="session")
def recording():
    """Real speech, from Debian's pocketsphinx-testdata (BSD-2, Carnegie Mellon University; LibriVox)."""
    if not RECORDINGS.exists() and not os.environ.get("CI"):
        pytest.skip("pocketsphinx-testdata is not installed")
    return lambda ending: soundfile.read(next(RECORDINGS.glob(f"*/*{ending}.wav")), dtype="float32")[0]


@pytest.fixture(scope="session")
def real_models(smol_gguf, whisper, store):
    """Overrides that make replies repeatable, whichever models the hub lets through."""
    piper.fetch(store, TtsSettings())
    return {
        "llm.model": SMOL,
        "llm.temperature": 0,
        "tts.seed": 1,
        "turn.model": str(public_files.smart_turn()),
    }


@pytest.fixture(scope="session")
def environment(real_models):
    settings = {f"BACKCHAT_{key.replace('.', '_').upper()}": str(value) for key, value in real_models.items()}
    return os.environ | settings


@pytest.fixture(scope="session")
def served(environment):
    """The URL of one `backchat serve` on real models, which tests share."""
    with serving.real_server(environment, "--set", "llm.max_tokens=60") as process:
        yield process.url


@pytest.fixture(scope="session")
def postgresql():
    if not postgres.PROGRAMS and not os.environ.get("CI"):
        pytest.skip("PostgreSQL is not installed")
    with postgres.running() as server:
        yield server


@pytest.fixture(scope="module")
def browser(question):
    """Headless Chromium, whose microphone plays `question`."""
    from playwright.sync_api import sync_playwright

    executable = shutil.which("chromium")
    if not executable:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not installed")
    arguments = [
        "--disable-background-networking",
        "--disable-component-update",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={question}%noloop",
        "--deny-permission-prompts",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=arguments)


@pytest.fixture
def backchat(environment, tmp_path):
    """Runs the command line in an empty folder."""

    def run(*arguments, stdin="", env=None, before="pass"):
        program = f"{before}\nfrom backchat.__main__ import main\nmain()"
        return subprocess.run(
            [sys.executable, "-c", program, *map(str, arguments)],
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            cwd=tmp_path,
            env=environment | (env or {}),
        )

    return run


@pytest.fixture
def backchat_in_process(tmp_path, tmp_path_factory, monkeypatch, capfd):
    """Like `backchat`, without the seconds that a process takes to start, and with no model to be had."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BACKCHAT_RUNTIME_MODEL_DIR", str(tmp_path_factory.mktemp("no-models")))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["backchat", *map(str, arguments)])
        capfd.readouterr()
        try:
            status = app.run()
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        return subprocess.CompletedProcess(sys.argv, status, *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def tiny():
    """Overrides that name a tiny Orpheus, SNAC and Moshi."""
    from tests.support import tiny_models

    # Kept between runs, so that the model cache holds one converted copy and not one for each run.
    folder = public_files.FOLDER / f"tiny-{zlib.crc32(Path(tiny_models.__file__).read_bytes())}"
    if not (folder / "done").exists():
        tiny_models.write_all(folder)
        (folder / "done").touch()
    return {
        "tts.model": str(folder / "orpheus.gguf"),
        "tts.codec": str(folder / "snac"),
        "duplex.model": str(folder / "moshi"),
    }
