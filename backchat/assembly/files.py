"""Each stage's files, looked up once for both the memory budget and the loading."""

from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from backchat.config.settings import Settings, TtsSettings
from backchat.engines.asr.whisper import files as whisper_files
from backchat.engines.duplex.moshi import files as moshi_files
from backchat.engines.llm.llama import files as llama_files
from backchat.engines.store import ModelStore
from backchat.engines.tts import piper
from backchat.engines.tts.moss import files as moss_files
from backchat.engines.tts.orpheus import files as orpheus_files
from backchat.engines.turn import smart_turn
from backchat.errors import BackchatError

T = TypeVar("T")


class Files:
    """Every call may download or convert. A failure is remembered too, so the hub is not waited for twice."""

    def __init__(self, settings: Settings, store: ModelStore) -> None:
        self._settings = settings
        self._store = store
        self._found: dict[Hashable, Any] = {}

    def llm(self) -> Path:
        return self._once(llama_files.fetch, self._settings.llm)

    def whisper(self) -> Path:
        return self._once(whisper_files.fetch, self._settings.asr)

    def turn(self) -> Path | None:
        return self._once(smart_turn.fetch, self._settings.turn)

    def piper(self, settings: TtsSettings) -> Path:
        return self._once(piper.fetch, settings, (settings.model, settings.voice))

    def orpheus(self) -> orpheus_files.OrpheusFiles:
        return self._once(orpheus_files.fetch, self._settings.tts)

    def snac(self) -> Path:
        return self._once(orpheus_files.fetch_codec, self._settings.tts)

    def moss(self) -> moss_files.MossFiles:
        return self._once(moss_files.fetch, self._settings.tts)

    def moss_codec(self) -> Path:
        return self._once(moss_files.fetch_codec, self._settings.tts)

    def moss_references(self, settings: TtsSettings) -> dict[str, Path | None]:
        """By voice, the file of its clip's codes."""
        return {
            name: clip and self._once(partial(moss_files.fetch_reference, clip=clip), settings, clip)
            for name, clip in moss_files.clips(settings).items()
        }

    def moshi(self) -> moshi_files.MoshiFiles:
        return self._once(moshi_files.fetch, self._settings.duplex)

    def _once(self, fetch: Callable[[ModelStore, Any], T], section: object, key: Hashable = None) -> T:
        if (key := key or fetch) not in self._found:
            try:
                self._found[key] = fetch(self._store, section)
            except BackchatError as error:
                self._found[key] = error
        found: T = self._found[key]
        if isinstance(found, BackchatError):
            raise found
        return found
