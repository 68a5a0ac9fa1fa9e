"""Chooses where a conversation's audio comes from and goes to."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from backchat.audio_io.devices import Loudspeaker, Microphone
from backchat.audio_io.files import FILE_RATE, AudioWriter, FileMicrophone, VirtualLoudspeaker
from backchat.audio_io.portaudio import Device, find_device
from backchat.audio_io.sound_card import CardLoudspeaker, CardMicrophone
from backchat.config.settings import AudioSettings
from backchat.errors import BackchatError, InputError, Notify


class Route:
    """Files where they are given, else the sound card. Making one checks them all and opens none."""

    def __init__(
        self, settings: AudioSettings, input_file: Path | None, output_file: Path | None, *, listen: bool
    ) -> None:
        self._settings = settings
        self._source: FileMicrophone | Device | None = None
        self._sink: AudioWriter | Device | BackchatError
        if input_file:
            self._source = FileMicrophone(input_file)
            if output_file and output_file.exists() and output_file.samefile(input_file):
                raise InputError(f"{output_file} is the input too, and would be overwritten")
        elif listen:
            self._source = find_device("input", settings.input)
        try:
            self._sink = AudioWriter(output_file) if output_file else find_device("output", settings.output)
        except BackchatError as error:
            # From a file or a keyboard, the transcript is worth having even with nowhere to play the sound.
            if output_file or settings.output or self.is_live:
                raise
            self._sink = error

    @property
    def is_live(self) -> bool:
        return isinstance(self._source, Device)

    @contextmanager
    def open(self, notify: Notify) -> Iterator[tuple[Microphone | None, Loudspeaker]]:
        latency = self._settings.latency
        with ExitStack() as files:
            loudspeaker: Loudspeaker
            echo_of = None
            if isinstance(self._sink, Device):
                loudspeaker = card = CardLoudspeaker(self._sink, latency, notify)
                echo_of = card if self._settings.echo_cancellation else None
            elif isinstance(self._sink, AudioWriter):
                loudspeaker = VirtualLoudspeaker(files.enter_context(self._sink.open(FILE_RATE)))
            else:
                notify(f"replies will not be heard: {self._sink}")
                loudspeaker = VirtualLoudspeaker()
            if isinstance(self._source, Device):
                yield CardMicrophone(self._source, latency, notify, echo_of), loudspeaker
            else:
                yield self._source, loudspeaker
