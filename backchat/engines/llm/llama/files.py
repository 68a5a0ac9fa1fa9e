"""Finds the GGUF file for `llm.model`, converting a safetensors checkpoint if need be."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from backchat.config.settings import LlmSettings
from backchat.engines.checkpoint import Checkpoint, choose_checkpoint
from backchat.engines.store import Layout, ModelStore, name_of, with_shards
from backchat.errors import InputError

DEFAULT_REPO = "ggml-org/gemma-3-1b-it-GGUF"
FALLBACK_REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"

_PREFERRED = ["q4_k_m", "q4_0", "q8_0", ""]
_QUANTISED_REPO = re.compile(r"([\w.-]+/[\w.-]+):(\w+)")


def _choose(quantisation: str | None, listing: Sequence[str]) -> list[str]:
    """Publishers rename and withdraw files, so they are matched by quantisation and not by name."""
    models = [name for name in listing if name.endswith(".gguf") and not re.search("mmproj|imatrix", name)]
    for wanted in [quantisation.lower()] if quantisation else _PREFERRED:
        for name in sorted(models, key=len):
            if wanted in name.lower() and (parts := with_shards(name, listing)):
                return parts
    return [] if quantisation else choose_checkpoint(listing)


def locate(name: str) -> tuple[str, Layout]:
    """Splits `owner/repo:Q8_0` into the repo and a layout that picks that quantisation."""
    match = _QUANTISED_REPO.fullmatch(name)
    return (match[1], _layout(match[2])) if match else (name, _layout())


def _layout(quantisation: str | None = None) -> Layout:
    anything = "a .gguf file, or model.safetensors with config.json and tokenizer.json"
    return Layout(
        f"a {quantisation} .gguf file" if quantisation else anything, partial(_choose, quantisation)
    )


def _checkpoint_beside(weights: Path, *, with_config: bool) -> list[Path]:
    """A file of weights stands for its checkpoint: all its shards, and the files in its folder."""
    listing = [path.name for path in weights.parent.iterdir()]
    names = choose_checkpoint(listing, with_config=with_config, weights=weights.name)
    if not names:
        needed = "tokenizer.json" + " and config.json (llm.config names one elsewhere)" * with_config
        raise InputError(f"llm.model: {weights} needs its other shards, if any, beside it, with {needed}")
    return [weights.with_name(name) for name in names]


def fetch(store: ModelStore, settings: LlmSettings) -> Path:
    config = settings.config
    if config and not config.is_file():
        raise InputError(f"llm.config: there is no file {config}")
    if config:
        layout = Layout("model.safetensors and tokenizer.json", partial(choose_checkpoint, with_config=False))
        files = store.files("llm.model", settings.model, layout) if settings.model else []
        if not files or files[-1].suffix != ".safetensors":
            raise InputError("llm.config goes with an llm.model in safetensors; a GGUF holds its own")
    elif settings.model:
        files = store.files("llm.model", *locate(settings.model))
    else:
        fallback = partial(store.files, "llm.model", FALLBACK_REPO, _layout())
        consequence = f"the much weaker {FALLBACK_REPO} answers instead (llm.model names another)"
        files = store.default_or(DEFAULT_REPO, _layout(), fallback, consequence)
    if files[-1].suffix != ".safetensors":
        return files[-1]
    if len(files) == 1:
        files = _checkpoint_beside(files[0], with_config=config is None)

    def convert(folder: Path) -> None:
        from backchat.engines.llm.llama.convert import write_gguf

        write_gguf(Checkpoint(files, config), folder / "model.gguf", settings.precision)

    label = f"{name_of(files[-1].parent)}-{settings.precision}"
    return store.converted(label, [config, *files] if config else files, convert) / "model.gguf"
