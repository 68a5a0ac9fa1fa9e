"""`backchat models pull` and `backchat models list`."""

from functools import partial
from typing import Literal

from rich.filesize import decimal

from backchat.assembly.needs import check, fetchers, size_of, with_voices
from backchat.cli.display import notify
from backchat.config.settings import Settings
from backchat.engines.store import HubError, ModelStore, NotFetched
from backchat.errors import BackchatError
from backchat.server.npc.sheets import CharacterFile
from backchat.threads import in_thread


async def show_models(settings: Settings, mode: Literal["pull", "look"]) -> None:
    if settings.server.characters:
        settings = with_voices(settings, CharacterFile.read(settings.server.characters).voices)
    store = ModelStore(settings.runtime.model_dir, notify, mode)
    if mode == "pull":
        try:
            await in_thread(partial(check, settings, store, voice=True, duplex=True))
        except HubError:
            raise
        except BackchatError as error:
            # They may be wanted for another machine.
            notify(f"these models will not run here as it is: {error}")
    for stage, fetch in fetchers(settings, store).items():
        try:
            path = await in_thread(fetch)
        except NotFetched as missing:
            print(f"{stage:<6} {'missing':>9}  {missing}")
        else:
            print(f"{stage:<6} {decimal(size_of(path)):>9}  {path}" if path else f"{stage:<6} {'none':>9}")
    if mode == "pull":
        await in_thread(store.make_portable)
