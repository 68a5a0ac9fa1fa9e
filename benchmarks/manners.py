"""Measures echo cancellation, barge-in latency on a sound card, and the intonation of the first clause."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

import numpy as np

from backchat import events
from backchat.audio_io.audio import LISTENING_RATE as RATE
from backchat.config.settings import AsrSettings, TtsSettings
from backchat.engines.asr.whisper import files as whisper_files
from backchat.engines.asr.whisper.recogniser import Whisper
from backchat.engines.llm.llama.files import FALLBACK_REPO
from backchat.engines.store import ModelStore
from backchat.engines.tts import piper
from backchat.pipeline.scheduling.scheduler import ComputeScheduler
from backchat.pipeline.text.word_errors import word_errors, words_of
from tests.support.room import converse_in_room
from tests.support.virtual_card import virtual_card

REPLIES = [
    "The old mill stands beside the river, a mile north of the village. Nobody has worked there for years.",
    "You should leave before dawn. The road is long, and the weather may turn in the afternoon.",
    "Certainly! Boil the water first, add a pinch of salt, and then let it simmer for ten minutes.",
    "Paris is the capital of France. It lies on the Seine, and about two million people live there.",
]
INTERRUPTIONS = [
    "Sorry, can you tell me about the weather instead?",
    "No, I meant the other one.",
    "Hold on, where is the station?",
    "Please speak a little more slowly.",
    "That is not what I asked.",
]
OPENINGS = [
    "The old mill",
    "You should leave",
    "Paris is famous",
    "We can try",
    "My brother keeps",
    "It might rain",
]


def voice_of(name):
    engine = piper.Piper(
        piper.fetch(ModelStore(None, print), TtsSettings(voice=name)), 1.0, 2, ComputeScheduler(), seed=1
    )
    engine.close()
    return engine


def loud(samples):
    return np.flatnonzero(np.abs(samples) > 0.02)


def rooms(agent, talker):
    """Test simulated rooms. Each is a new conversation, so its echo canceller has not yet converged."""
    whisper = Whisper(
        whisper_files.fetch(ModelStore(None, print), AsrSettings()), "en", 2, ComputeScheduler()
    )
    random, paused, heard, whole = np.random.default_rng(0), 0, 0, 0
    corners = [(0.02, -6), (0.25, -6), (0.02, -25), (0.25, -25)]
    others = [(random.uniform(0.02, 0.25), random.uniform(-25, -6)) for _ in range(16)]
    for number, (delay, decibels) in enumerate(corners + others):
        line = INTERRUPTIONS[number % len(INTERRUPTIONS)]
        spoken = talker.synthesise(line).audio.resampled(RATE).samples
        alone, over = converse_in_room(agent, whisper, REPLIES[number % 4], spoken, delay, decibels, number)
        pauses = sum(isinstance(event, events.ReplyPaused | events.UserTurn) for event in alone) - 1
        text = " ".join([event.text for event in over if isinstance(event, events.UserTurn)][1:])
        errors = word_errors(line, text)
        paused, heard, whole = (
            paused + bool(pauses),
            heard + (errors <= len(words_of(line)) / 2),
            whole + (not errors),
        )
        print(
            f"  {delay * 1000:3.0f} ms {decibels:4.0f} dB: {pauses} pauses; heard {text!r}", file=sys.stderr
        )
    print(f"replies that interrupted themselves  {paused} of 20   target: none")
    print(f"people heard over a reply            {heard} of 20   target: 18 ({whole} word for word)")
    return not paused and heard >= 18


def barge_in_latency(talker):
    """Time a barge-in through PulseAudio: first loud microphone sample to last loud loudspeaker sample."""
    command = [sys.executable, "-m", "backchat", "talk", "--json", "--set", f"llm.model={FALLBACK_REPO}"]
    question = talker.synthesise("Tell me a long story about a dragon.").audio.resampled(RATE).samples
    with tempfile.TemporaryDirectory() as folder, virtual_card(Path(folder)) as card:
        environment, sounds, took = os.environ | card.environment, {"mic": [], "speaker": []}, []

        def watch(sink):
            listen = f"parec --device={sink}.monitor --format=float32le --rate={RATE} --channels=1 --latency-msec=5"
            with subprocess.Popen(listen.split(), env=environment, stdout=subprocess.PIPE) as parec:
                while len(data := parec.stdout.read(320)) == 320:
                    sounds[sink] += [time.perf_counter()] * bool(len(loud(np.frombuffer(data, np.float32))))

        for sink in sounds:
            threading.Thread(target=watch, args=[sink], daemon=True).start()
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        ) as talk:
            next(line for line in talk.stderr if line.startswith(b"Ready"))
            card.play(question)
            for line in INTERRUPTIONS * 3:
                spoken = talker.synthesise(line).audio.resampled(RATE).samples
                next(raw for raw in talk.stdout if json.loads(raw)["type"] == "reply.started")
                time.sleep(0.9)
                began = time.perf_counter()
                card.play(spoken)
                onset = next(t for t in sounds["mic"] if t > began)
                # Only an interruption in mid-word says how long the stop took.
                if any(onset < t < onset + 0.03 for t in sounds["speaker"]):
                    took.append(max(t for t in sounds["speaker"] if t < onset + 0.6) - onset)
            talk.kill()
    print(
        f"time to fall silent on a sound card  {median(took) * 1000:.0f} ms, at worst {max(took) * 1000:.0f}, of {len(took)}   target: 100"
    )
    return median(took) <= 0.1


def final_pitch(speech):
    """Return the pitch of the last voiced 120 ms, in semitones above the clause's median."""
    samples, pitches = speech.audio.resampled(RATE).samples, []
    for at in range(0, len(samples) - 640, 160):
        frame = samples[at : at + 640]
        correlation = np.correlate(frame, frame, "full")[639:]
        lag = 40 + correlation[40:160].argmax()
        pitches += [RATE / lag] * bool(len(loud(frame)) and correlation[lag] > 0.5 * correlation[0])
    return 12 * np.log2(median(pitches[-12:]) / median(pitches))


def intonation(agent):
    cut, closed = (
        median(final_pitch(agent.synthesise(text + mark)) for text in OPENINGS * 10) for mark in ("", ".")
    )
    print(f"pitch at the first clause's end      {cut:+.1f} semitones; with a full stop {closed:+.1f}")
    return cut > closed


def main():
    agent, talker = voice_of(piper.DEFAULT_VOICE), voice_of("en_US-john-medium")
    parts = {
        "rooms": lambda: rooms(agent, talker),
        "stop": lambda: barge_in_latency(talker),
        "tune": lambda: intonation(agent),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=" ".join(parts))
    met = [parts[name]() for name in parser.parse_args().parts]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
