"""A private PulseAudio server with a loudspeaker to listen to and a microphone to play into."""

import os
import subprocess
import time
from contextlib import contextmanager

import numpy as np


class VirtualCard:
    def __init__(self, folder, server):
        self.server = server
        self.environment = {
            "PULSE_SERVER": f"unix:{folder}/native",
            "PULSE_SINK": "speaker",
            "PULSE_SOURCE": "mic.monitor",
        }
        self._folder = folder

    def _client(self, *command, **options):
        return subprocess.Popen(command, env=os.environ | self.environment, **options)

    def play(self, samples):
        command = ["paplay", "--raw", "--device=mic", "--format=float32le", "--rate=16000", "--channels=1"]
        self._client(*command, "--latency-msec=100", stdin=subprocess.PIPE).communicate(samples.tobytes())

    def add_echo(self, delay_ms, decibels):
        """Feed the loudspeaker back into the microphone, as a room does."""
        route = ["source=speaker.monitor", "sink=mic", f"latency_msec={delay_ms}", "adjust_time=0"]
        self._client("pactl", "load-module", "module-loopback", *route, stdout=subprocess.DEVNULL).wait()
        listing = self._client("pactl", "list", "short", "sink-inputs", stdout=subprocess.PIPE).communicate()[
            0
        ]
        volume = f"{10 ** (decibels / 20):.4f}"
        assert self._client("pactl", "set-sink-input-volume", listing.split()[0], volume).wait() == 0

    @contextmanager
    def listening(self):
        """Yields a function that returns, at 16 kHz, all that the loudspeaker has played so far."""
        path = self._folder / "speaker.raw"
        command = ["parec", "--device=speaker.monitor", "--format=float32le", "--rate=16000", "--channels=1"]
        with path.open("wb") as file, self._client(*command, "--latency-msec=40", stdout=file) as recorder:
            try:
                yield lambda: np.fromfile(path, np.float32)
            finally:
                recorder.kill()


@contextmanager
def virtual_card(folder):
    modules = [
        f"module-native-protocol-unix socket={folder}/native auth-anonymous=1",
        # Without rewinds a null sink stays 50 ms ahead, and not two seconds.
        "module-null-sink sink_name=speaker norewinds=1",
        "module-null-sink sink_name=mic norewinds=1",
    ]
    command = [
        "pulseaudio",
        "-n",
        "--exit-idle-time=-1",
        "--use-pid-file=no",
        *(f"--load={m}" for m in modules),
    ]
    private = {"HOME": str(folder), "XDG_RUNTIME_DIR": str(folder), "PATH": os.environ["PATH"]}
    with subprocess.Popen(command, env=private, stderr=subprocess.DEVNULL) as server:
        try:
            while not (folder / "native").exists() and server.poll() is None:
                time.sleep(0.05)
            yield VirtualCard(folder, server)
        finally:
            server.kill()
