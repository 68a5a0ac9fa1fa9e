"""Sounds that are not speech, at 16 kHz."""

import numpy as np

RATE = 16_000


def _band(samples, low, high):
    frequencies = np.fft.rfftfreq(len(samples), 1 / RATE)
    shaped = np.fft.irfft(np.fft.rfft(samples) * ((frequencies > low) & (frequencies < high)), len(samples))
    return shaped / shaped.std()


def noises(seconds, seed=0):
    random = np.random.default_rng(seed)
    t = np.arange(round(seconds * RATE)) / RATE
    white = random.normal(size=len(t))
    sounds = {
        "silence": 0 * t,
        "hiss": 0.1 * white,
        "rumble": 0.2 * _band(white, 20, 250),
        "hum": 0.1 * sum(np.sin(2 * np.pi * 50 * n * t) / n for n in range(1, 12)),
        "beeps": 0.3 * np.sin(2 * np.pi * 880 * t) * (t % 0.5 < 0.25),
        "snaps": 0.4 * _band(white, 1200, 5000) * np.exp(-(t % 0.4) * 90),
        "knocks": 0.4 * _band(white, 80, 700) * np.exp(-(t % 0.3) * 35),
        "breathing": 0.1 * _band(white, 300, 3000) * np.sin(np.pi * t / 1.2) ** 4,
    }
    return {name: sound.clip(-1, 1).astype(np.float32) for name, sound in sounds.items()}
