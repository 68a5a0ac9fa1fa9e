"""How Piper is fetched, sized and loaded."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from backchat.audio_io.audio import LISTENING_RATE
from backchat.config.settings import TtsSettings
from backchat.engines.memory_use import MAIN, MB, Footprint, MemoryUse, size_of
from backchat.engines.spec import EngineSpec, Fetchers, LoadContext
from backchat.engines.tts.piper.files import fetch, name_of_voice, optimised, settings_for, split_speaker
from backchat.engines.tts.piper.voice import Piper
from backchat.errors import BackchatError, InputError
from backchat.pipeline.interfaces import Voice
from backchat.pipeline.output.line import render_line
from backchat.pipeline.voice.voices import Voices
from backchat.threads import in_thread

BUFFERS = 130 * MB


class PiperSpec(EngineSpec[Voices]):
    def fetchers(self, context: LoadContext) -> Fetchers:
        tts = context.settings.tts
        found: Fetchers = {"tts": partial(_folder, context, tts)}
        for number, voice in enumerate(tts.voices, 2):
            found[f"tts{number}"] = partial(_folder, context, settings_for(voice, tts))
        return found

    def estimate(self, context: LoadContext) -> Iterator[MemoryUse]:
        tts = context.settings.tts
        folders = [_folder(context, tts), *(_folder(context, settings_for(name, tts)) for name in tts.voices)]
        for name in context.optional_voices:
            with suppress(BackchatError, OSError):
                folders.append(_folder(context, settings_for(name, tts)))
        # The voices share their working memory. onnxruntime keeps a second, packed copy of some weights.
        for number, folder in enumerate(dict.fromkeys(folders)):
            size = Footprint(1.3 * size_of(folder), buffers=0 if number else BUFFERS)
            yield MemoryUse(name_of_voice(folder), MAIN, size)

    async def load(self, context: LoadContext) -> Voices:
        tts = context.settings.tts
        named = dict([await _load_voice(context, tts)])
        for wanted in tts.voices:
            name, voice = await _load_voice(context, settings_for(wanted, tts))
            if named.setdefault(name, voice) != voice:
                raise InputError(f"tts.voices: two different voices are called {name}; rename {wanted}")
        for wanted in context.optional_voices:
            try:
                if wanted not in named:
                    named.setdefault(*await _load_voice(context, settings_for(wanted, tts)))
            except (BackchatError, OSError) as error:
                context.notify(f"the voice {wanted} is left out: {error}")
        return Voices(named)


def _folder(context: LoadContext, tts: TtsSettings) -> Path:
    return context.fetch(fetch, tts, key=(fetch, tts.model, tts.voice))


async def _load_voice(context: LoadContext, tts: TtsSettings) -> tuple[str, Voice]:
    """The voice and its name. The speakers of one model share it."""
    folder = await in_thread(partial(_folder, context, tts))
    key = (Piper, folder, tts.speed, tts.seed)
    if key not in context.cache:
        # A seed's noise depends on the order of the graph's nodes, and must be the same in any model folder.
        source = await in_thread(partial(optimised, context.store, folder)) if tts.seed is None else folder
        model = await context.build(
            partial(Piper, source, tts.speed, context.threads, context.compute, tts.seed)
        )
        await render_line(model.speaker(), "Hello.", LISTENING_RATE)
        context.cache[key] = model
    name, speaker = name_of_voice(folder), split_speaker(tts.voice)[1]
    return name if speaker is None else f"{name}:{speaker}", context.cache[key].speaker(speaker)


SPEC = PiperSpec()
