"""`backchat say`."""

from pathlib import Path

from backchat.assembly.loader import open_loader
from backchat.audio_io.files import FILE_RATE, AudioWriter
from backchat.audio_io.portaudio import find_device
from backchat.audio_io.sound_card import CardLoudspeaker
from backchat.cli.display import notify
from backchat.config.settings import Settings
from backchat.errors import InputError
from backchat.pipeline.output.line import play_line, render_line, speaking
from backchat.pipeline.text.speakable import SpeakableText


async def say(settings: Settings, text: str, output_file: Path | None) -> None:
    if not any(character.isalnum() for character in SpeakableText().feed(text, last=True)):
        raise InputError("the text has no words to speak")
    sink = AudioWriter(output_file) if output_file else find_device("output", settings.audio.output)
    async with open_loader(settings, notify) as loader:
        voice = await loader.voice()
        if isinstance(sink, AudioWriter):
            audio = await render_line(voice, text, FILE_RATE)
            with sink.open(audio.rate) as write:
                write(audio.samples)
        else:
            async with speaking(voice, text, settings.agent.first_clause_words) as speech:
                loudspeaker = CardLoudspeaker(sink, settings.audio.latency, notify)
                await play_line(speech, loudspeaker, settings.audio.buffer)
