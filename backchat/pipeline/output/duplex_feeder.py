"""Turns replies into the frames and words that a duplex model is made to say."""

from collections.abc import Callable
from dataclasses import dataclass, field

from backchat.audio_io.audio import Audio
from backchat.audio_io.devices import PlayQueue
from backchat.pipeline.interfaces import DUPLEX_FRAME, DUPLEX_RATE, ForcedFrame
from backchat.pipeline.output.playout import Playout
from backchat.pipeline.text.speakable import EMOTION_TAG
from backchat.pipeline.voice.speech import CHARACTERS_PER_SECOND, Speech, spread_words

FRAME_SECONDS = DUPLEX_FRAME / DUPLEX_RATE


@dataclass
class _Cues:
    """A reply's words with their start times, and how many have been given."""

    words: list[tuple[float, str]] = field(default_factory=list)
    given: int = 0
    seconds: float = 0.0


class _FrameSink:
    """The loudspeaker that replies are played into. It takes a frame when the model steps."""

    rate = DUPLEX_RATE

    def __init__(self) -> None:
        self.queue = PlayQueue()
        self.tap: Callable[[Audio], None] | None = None

    async def run(self) -> None:
        """It has no clock of its own."""


class DuplexFeeder(Playout):
    def __init__(self, buffer_seconds: float) -> None:
        self._sink = _FrameSink()
        super().__init__(self._sink, buffer_seconds)
        self._cues: dict[int, _Cues] = {}
        self._current: int | None = None

    def hold(self, reply: int) -> None:
        super().hold(reply)
        self._cues[reply] = _Cues()

    async def write(self, reply: int, speech: Speech) -> None:
        await super().write(reply, speech)
        cues = self._cues[reply]
        if speech.text:
            # Words of the last clause that were expected later than it ended are due now.
            cues.words = [(min(start, cues.seconds), text) for start, text in cues.words]
        expected = max(speech.audio.seconds, len(speech.text) / CHARACTERS_PER_SECOND)
        for word in speech.words or spread_words(speech.text, expected):
            if text := EMOTION_TAG.sub("", word.text).strip():
                cues.words.append((cues.seconds + word.start, text))
        cues.seconds += speech.audio.seconds

    def play(self, reply: int, at: float) -> None:
        super().play(reply, at)
        self._current = reply
        cues = self._cues[reply]
        cues.given = min(cues.given, sum(start < at for start, _ in cues.words))

    def drop(self, reply: int) -> None:
        super().drop(reply)
        self._cues.pop(reply, None)
        if reply == self._current:
            self._current = None

    def next_frame(self) -> ForcedFrame | None:
        """None between replies. While a reply is paused or has run dry, a frame of silence."""
        if self._current is None:
            return None
        samples = self._sink.queue.take(DUPLEX_FRAME)
        if (reached := self.position) is None:
            return ForcedFrame(samples)
        cues = self._cues[self._current]
        all_taken = self._tracks[self._current].ended and reached >= cues.seconds - FRAME_SECONDS
        ahead = cues.words[cues.given :]
        due = tuple(text for start, text in ahead if start < reached or all_taken)
        cues.given += len(due)
        return ForcedFrame(
            samples, due, any(start < reached + FRAME_SECONDS for start, _ in ahead[len(due) :])
        )
