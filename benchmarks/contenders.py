"""Starts backchat, an earlier release and the peers on the same models, for the caller to connect to."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from backchat.config.settings import AsrSettings, LlmSettings, RuntimeSettings, TtsSettings
from backchat.engines.asr.whisper import files as whisper_files
from backchat.engines.llm.llama import files as llama_files
from backchat.engines.store import Layout, ModelStore
from backchat.engines.tts import piper
from benchmarks import processes, release
from benchmarks.processes import HOST, ROOT
from tests.support import public_files

OURS = ("backchat", "release")
PEERS = ("pipecat", "pipecat-tuned", "speech-to-speech")
TUNED_PEERS = PEERS[1:]
NAMES = OURS + PEERS
WHISPER = "openai/whisper-base.en"
VOICE = "en_US-ljspeech-medium"


def published_voice() -> Path:
    """Return the Piper voice's original ONNX file. backchat itself runs a converted copy."""
    store, names = ModelStore(None, print), (f"{VOICE}.onnx.json", f"{VOICE}.onnx")
    piper.fetch(store, TtsSettings(voice=VOICE))
    published = Layout(VOICE, lambda listing: sorted(f for f in listing if f.endswith(names)))
    return store.files("tts.model", piper.DEFAULT_REPO, published)[0]


@dataclass(frozen=True)
class Models:
    """The models that every contender uses. Pipecat bundles the same Smart Turn file."""

    whisper: Path
    llm: Path
    voice: Path
    smart_turn: Path

    @classmethod
    def fetch(cls, llm: str) -> "Models":
        store = ModelStore(None, print)
        return cls(
            whisper_files.fetch(store, AsrSettings(model=WHISPER)),
            llama_files.fetch(store, LlmSettings(model=llm, precision="q8_0")),
            published_voice(),
            public_files.smart_turn(),
        )


@dataclass(frozen=True)
class Contender:
    address: str
    wire: str
    processes: list[psutil.Process]

    @property
    def call_url(self) -> str:
        return f"{self.address}/v1/realtime" if self.wire == "realtime" else self.address


def start(name: str, models: Models, release_commit: str) -> AbstractContextManager[Contender]:
    if name in OURS:
        return _backchat(models, ROOT if name == "backchat" else release.source(release_commit))
    if name == "speech-to-speech":
        return _speech_to_speech(models)
    return _pipecat(models, tuned=name in TUNED_PEERS)


def backchat_settings(models: Models) -> dict[str, object]:
    # Whisper goes by name, since each release converts it in its own way.
    return {
        "asr.model": WHISPER,
        "llm.model": models.llm,
        "tts.voice": VOICE,
        "turn.model": models.smart_turn,
    }


@contextmanager
def _backchat(models: Models, source: Path) -> Iterator[Contender]:
    """Start the backchat in `source` with its default settings, ignoring any in the environment."""
    command = [sys.executable, "-m", "backchat", "serve", "--port", "0", "--parent", str(os.getpid())]
    sets = [f"--set={key}={value}" for key, value in backchat_settings(models).items()]
    environment = _plain_environment() | {"PYTHONPATH": str(source)}
    release.check_imported(source, environment)
    with processes.running([*command, *sets], environment, subprocess.PIPE, source) as process:
        if not (line := process.stdout.readline()):
            raise SystemExit(f"backchat serve did not start in {source}")
        yield Contender(line.split()[1], "realtime", [process])


def _pipecat(models: Models, *, tuned: bool) -> AbstractContextManager[Contender]:
    options = {"tuned-threads": RuntimeSettings().threads} if tuned else {}
    return _peer("pipecat", "pcm", models, options, tuned=tuned)


def _speech_to_speech(models: Models) -> AbstractContextManager[Contender]:
    options = {"smart-turn": models.smart_turn, "threads": RuntimeSettings().threads}
    return _peer("speech-to-speech", "realtime", models, options, tuned=True)


@contextmanager
def _peer(
    name: str, wire: str, models: Models, options: dict[str, object], *, tuned: bool
) -> Iterator[Contender]:
    """Start a peer and a llama.cpp server of its own, on as many threads as backchat uses."""
    python = ROOT / ".venvs" / name / "bin" / "python"
    if not python.exists():
        raise SystemExit(f"The environment for {name} is missing: `make bench` creates it")
    environment = _plain_environment() | {"HF_HUB_OFFLINE": "1", "NO_PROXY": HOST}
    if tuned:
        environment["GOMP_SPINCOUNT"] = os.environ["GOMP_SPINCOUNT"]
    threads = RuntimeSettings().threads
    llm = {"model": models.llm, "host": HOST, "n_threads": threads, "n_threads_batch": threads}
    llm |= {"n_ctx": 4096, "logits_all": False, "verbose": False}
    program = [str(python), "-m", f"benchmarks.{name.replace('-', '_')}_peer"]
    with processes.listening([sys.executable, "-m", "llama_cpp.server"], llm, environment) as (
        server,
        llm_port,
    ):
        shared = {"whisper": models.whisper, "voice": models.voice, "llm-url": f"http://{HOST}:{llm_port}/v1"}
        with processes.listening(program, shared | options, environment) as (peer, port):
            yield Contender(f"ws://{HOST}:{port}", wire, [peer, server])


def _plain_environment() -> dict[str, str]:
    """Importing backchat set GOMP_SPINCOUNT here, and each contender runs on its own defaults."""
    return {k: v for k, v in os.environ.items() if not k.startswith("BACKCHAT_") and k != "GOMP_SPINCOUNT"}
