"""How much memory a model takes, and on which device."""

from dataclasses import dataclass
from pathlib import Path

MB = 1e6
MAIN = "cpu"
"""The pool of main memory. A GPU's own memory is the pool `gpu:N`."""


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    weights: float = 0
    cache: float = 0
    buffers: float = 0

    @property
    def total(self) -> float:
        return self.weights + self.cache + self.buffers

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(self.weights + other.weights, self.cache + other.cache, self.buffers + other.buffers)


@dataclass(frozen=True)
class MemoryUse:
    """One row of the memory budget."""

    name: str
    pool: str
    size: Footprint


@dataclass(frozen=True)
class MinimumMemory:
    """The least that a model takes on a torch device. It is known before the model is downloaded."""

    name: str
    device: str
    size: int


def gpu_pool(gpu: int | None) -> str:
    return MAIN if gpu is None else f"gpu:{gpu}"


def torch_pool(device: str) -> str:
    return device.replace("cuda", "gpu") if device.startswith("cuda") else MAIN


def size_of(path: Path) -> int:
    """The bytes of a file, or of all the files in a folder."""
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())
