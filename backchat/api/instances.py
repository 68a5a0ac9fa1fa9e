"""The engines that a user passes to `Agent`."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass

from backchat.api.llm import Llm
from backchat.config.settings import Settings
from backchat.engines.custom.spec import InstanceSpec
from backchat.engines.spec import EngineKind
from backchat.errors import InputError


@dataclass(frozen=True)
class SharedLlm:
    """A `backchat.Llm` as a custom LLM. Its own `generate` returns a whole text, so `stream` is used."""

    llm: Llm

    def generate(self, messages: Sequence[Mapping[str, str]], max_tokens: int) -> AsyncGenerator[str, None]:
        return self.llm.stream(messages, max_tokens=min(max_tokens, self.llm._settings.llm.max_tokens))


def instance_specs(
    settings: Settings, *, voice: object, recogniser: object, llm: object
) -> dict[EngineKind, InstanceSpec]:
    """A spec for each engine that is not None. A wrong one raises `InputError`."""
    given: dict[EngineKind, object] = {
        "tts": voice,
        "asr": recogniser,
        "llm": SharedLlm(llm) if isinstance(llm, Llm) else llm,
    }
    specs = {kind: InstanceSpec(kind, own, settings) for kind, own in given.items() if own is not None}
    if specs and settings.duplex.mode == "alone":
        raise InputError("Moshi alone uses no voice, recogniser or LLM: use the chain preset")
    return specs
