"""Starts backchat and Pipecat on the same models, for the benchmark's caller to connect to."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from backchat.config.settings import AsrSettings, LlmSettings, RuntimeSettings, TtsSettings
from backchat.engines.asr.whisper import files as whisper_files
from backchat.engines.llm.llama import files as llama_files
from backchat.engines.store import Layout, ModelStore
from backchat.engines.tts import piper
from tests.support import public_files

ROOT = Path(__file__).parents[1]
PIPECAT_PYTHON = ROOT / ".venvs" / "pipecat" / "bin" / "python"
WHISPER = "openai/whisper-base.en"
VOICE = "en_US-ljspeech-medium"
HOST = "127.0.0.1"
START_SECONDS = 180


def published_voice() -> Path:
    """Return the Piper voice's original ONNX file. backchat itself runs a converted copy."""
    store, names = ModelStore(None, print), (f"{VOICE}.onnx.json", f"{VOICE}.onnx")
    piper.fetch(store, TtsSettings(voice=VOICE))
    published = Layout(VOICE, lambda listing: sorted(f for f in listing if f.endswith(names)))
    return store.files("tts.model", piper.DEFAULT_REPO, published)[0]


@dataclass(frozen=True)
class Models:
    """The models that both sides use. Pipecat bundles the same Smart Turn file."""

    whisper: Path
    llm: Path
    voice: Path
    smart_turn: Path

    @classmethod
    def fetch(cls) -> "Models":
        store = ModelStore(None, print)
        return cls(
            whisper_files.fetch(store, AsrSettings(model=WHISPER)),
            llama_files.fetch(store, LlmSettings(model=llama_files.FALLBACK_REPO, precision="q8_0")),
            published_voice(),
            public_files.smart_turn(),
        )


@contextmanager
def backchat(models: Models) -> Iterator[str]:
    """Start backchat with its default settings, ignoring any in the environment, and yield its URL."""
    named = {
        "asr.model": models.whisper,
        "llm.model": models.llm,
        "tts.voice": VOICE,
        "turn.model": models.smart_turn,
    }
    command = [sys.executable, "-m", "backchat", "serve", "--port", "0", "--parent", str(os.getpid())]
    plain = {name: value for name, value in os.environ.items() if not name.startswith("BACKCHAT_")}
    sets = [f"--set={key}={value}" for key, value in named.items()]
    with _running([*command, *sets], plain, subprocess.PIPE) as process:
        assert process.stdout
        if not (line := process.stdout.readline()):
            raise SystemExit("backchat serve did not start")
        yield f"{line.split()[1]}/v1/realtime"


@contextmanager
def pipecat(models: Models) -> Iterator[str]:
    """Start Pipecat and llama.cpp's server, on as many threads as backchat uses, and yield the URL.

    Pipecat never clears its history, so use it for one call.
    """
    if not PIPECAT_PYTHON.exists():
        raise SystemExit("Pipecat's environment is missing: `make bench` creates it")
    threads = RuntimeSettings().threads
    llm = {"model": models.llm, "host": HOST, "n_threads": threads, "n_threads_batch": threads}
    llm |= {"n_ctx": 4096, "logits_all": False, "verbose": False}
    with _listening([sys.executable, "-m", "llama_cpp.server"], llm) as llm_port:
        peer = {"whisper": models.whisper, "voice": models.voice, "llm-url": f"http://{HOST}:{llm_port}/v1"}
        with _listening([str(PIPECAT_PYTHON), "-m", "benchmarks.pipecat_peer"], peer) as port:
            yield f"ws://{HOST}:{port}"


@contextmanager
def _listening(program: list[str], options: Mapping[str, object]) -> Iterator[int]:
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    flags = [f"--{name}={value}" for name, value in {**options, "port": port}.items()]
    # llama.cpp's server lets HOST and PORT override its flags.
    environment = os.environ | {"HOST": HOST, "PORT": str(port), "HF_HUB_OFFLINE": "1", "NO_PROXY": HOST}
    del environment["GOMP_SPINCOUNT"]  # importing backchat set it, and the peer runs on its own defaults
    with _running([*program, *flags], environment, subprocess.DEVNULL) as process:
        deadline = time.monotonic() + START_SECONDS
        while not _listens(process.pid, port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{program[-1]} did not start")
            time.sleep(0.1)
        yield port


def _listens(pid: int, port: int) -> bool:
    """Check the port without connecting, since Pipecat would treat a probe as its one client."""
    with suppress(psutil.Error):
        sockets = psutil.Process(pid).net_connections()
        return any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in sockets)
    return False


@contextmanager
def _running(
    command: list[str], environment: Mapping[str, str], stdout: int
) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=stdout, text=True) as process:
        try:
            yield process
        finally:
            process.kill()
