"""Keeps Whisper's ONNX graphs on disk, since building them takes longer than all the rest of its loading."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from backchat.engines.asr.whisper.weights import UnknownLayout, Weights
from backchat.engines.onnx_session import RUNTIME, open_session
from backchat.engines.store import ModelStore

REVISION = 1
"""Raise it when `graphs.py` comes to build other graphs."""
PROBE_SIZE = 64

Graph = Path | bytes


def products_overflow(probe: Graph) -> bool:
    """Whether signed 8-bit products saturate, as on x86 without VNNI. Unsigned ones are slower."""
    [sums] = open_session(probe, threads=1).run(None, {"x": np.full((PROBE_SIZE,) * 2, 255, np.uint8)})
    return bool((sums != PROBE_SIZE * 127 * 255).any())


def cached(store: ModelStore, folder: Path) -> Path | None:
    """The folder with this model's graphs, if the store keeps one."""
    model = (folder / "model.bin").stat()

    def save(target: Path) -> None:
        from backchat.engines.asr.whisper import graphs

        with suppress(UnknownLayout):
            weights, kind = Weights(folder / "model.bin"), _kind(graphs.signed_products_overflow())
            (target / f"encoder-{kind}.onnx").write_bytes(graphs.encoder(weights))
            (target / f"decoder-{kind}.onnx").write_bytes(graphs.decoder(weights))
            (target / "probe.onnx").write_bytes(graphs.probe())

    # A user's own folder may get other weights under the same name.
    found = store.optimised(folder, f"{RUNTIME}/whisper-{REVISION}-{model.st_size}-{model.st_mtime_ns}", save)
    return found if found != folder and (found / "probe.onnx").exists() else None


def encoder_and_decoder(weights: Weights, cache: Path | None) -> Iterator[Graph]:
    """From the cache, unless that was made for another kind of processor. One at a time, to save memory."""
    kind = _kind(products_overflow(cache / "probe.onnx")) if cache else None
    if cache and (cache / f"encoder-{kind}.onnx").exists():
        yield from (cache / f"{side}-{kind}.onnx" for side in ("encoder", "decoder"))
    else:
        from backchat.engines.asr.whisper import graphs

        yield graphs.encoder(weights)
        yield graphs.decoder(weights)


def _kind(unsigned: bool) -> str:
    return "unsigned" if unsigned else "signed"
