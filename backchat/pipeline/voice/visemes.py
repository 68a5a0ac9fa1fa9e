"""Mouth shapes for lip-sync: the 15 Oculus visemes, from phonemes or else from the audio alone."""

from collections.abc import Iterable, Sequence

import numpy as np

from backchat.audio_io.audio import Audio
from backchat.pipeline.voice.speech import Viseme

_PHONEMES_BY_VISEME = {
    "sil": ".,;:!?—…",
    "PP": "pbmɓʙɱʘ",
    "FF": "fvʋɸβⱱ",
    "TH": "θð",
    "DD": "tdʈɖɗɾɽǀǁǂǃ",
    "kk": "kgɡcqɟɢɠʄʛxɣχħʕʡʢʜɰŋɴX",
    "CH": "ʃʒɕʑʂʐçʝɧʧʤʨʥ",
    "SS": "szʦʣ",
    "nn": "nlɲɳɫɬɭɮʎʟɺ",
    "RR": "rɹɻʀʁɚɝ",
    "aa": "aɑæɐʌɶ",
    "E": "eɛəɜɘɤε",
    "ih": "iɪɨᵻjɯ",
    "oh": "oɔɒøœɵɞ",
    "ou": "uʊʉyʏwʍɥᵿ",
}
VISEMES = tuple(_PHONEMES_BY_VISEME)
VOWELS = "aɑæɐʌɶeɛəɜɘɤεɚɝiɪɨᵻɯoɔɒøœɵɞuʊʉyʏᵿ"
_VISEME_BY_PHONEME = {sound: name for name, sounds in _PHONEMES_BY_VISEME.items() for sound in sounds}
# These have no shape of their own, and the mouth is already forming the next sound.
_ANTICIPATING = " ˈˌhɦʔ"

FRAME_SECONDS = 0.04
SILENT_RMS = 0.01
QUIET_RMS = 0.04


def visemes_of(phonemes: Sequence[str], edges: Sequence[float]) -> tuple[Viseme, ...]:
    """Map IPA `phonemes`, each lasting from one of `edges` to the next. Other symbols prolong a shape."""
    names: list[str | None] = []
    following, after = "sil", ""
    for phoneme in reversed(phonemes):
        name = following if phoneme in _ANTICIPATING else _VISEME_BY_PHONEME.get(phoneme[0])
        if name == "DD" and _VISEME_BY_PHONEME.get(after) in ("CH", "SS"):
            name = following  # tʃ, dʒ and ts are one movement each
        names.append(name)
        following, after = name or following, phoneme
    spans = zip(reversed(names), edges, edges[1:], strict=False)
    cues = [(start, name) for name, start, end in spans if name and end > start]
    if not cues or cues[0][0] > 0:
        cues.insert(0, (0.0, "sil"))
    return _changes([*cues, (edges[-1], "sil")])


def guess_visemes(audio: Audio) -> tuple[Viseme, ...]:
    """Estimate a viseme for every 40 ms, from loudness and the energy in four frequency bands.

    It distinguishes an open mouth from a closed one, but seldom finds the right consonant. The last shape
    holds until the next piece.
    """
    count = max(1, round(audio.seconds / FRAME_SECONDS))
    length = len(audio.samples) // count
    if not length:
        return ()
    frames = audio.samples[: count * length].reshape(count, length)
    levels = np.sqrt(np.square(frames).mean(axis=1))
    size = 1 << (length - 1).bit_length()
    power = np.square(np.abs(np.fft.rfft(frames, size)))
    band_of_bin = np.searchsorted((550, 1400, 3500), np.fft.rfftfreq(size, 1 / audio.rate))
    bands = power @ np.eye(4, dtype=power.dtype)[band_of_bin]
    shares = bands / (bands.sum(axis=1, keepdims=True) + 1e-12)
    names = (_guess(level, *share) for level, share in zip(levels.tolist(), shares.tolist(), strict=True))
    return _changes((index * length / audio.rate, name) for index, name in enumerate(names))


def _guess(level: float, low: float, middle: float, high: float, hiss: float) -> str:
    if level < SILENT_RMS:
        return "sil"
    if hiss > 0.4:
        return "SS"
    if high + hiss > 0.7:
        return "CH"
    if level < QUIET_RMS:
        return "nn" if low > 0.9 else "DD"
    if middle > 0.4:
        return "aa" if high < 0.15 else "E"
    if high > middle:
        return "ih"
    return "oh" if middle > 0.1 else "ou"


def _changes(cues: Iterable[tuple[float, str]]) -> tuple[Viseme, ...]:
    changes: list[Viseme] = []
    for at, name in cues:
        if not changes or changes[-1].name != name:
            changes.append(Viseme(at, name))
    return tuple(changes)
