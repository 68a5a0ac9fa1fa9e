"""Reads the arrays of a CTranslate2 `model.bin`, for which that library has no call."""

import itertools
import mmap
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backchat.audio_io.audio import Samples

FILE_VERSION = 6
_TYPES = {0: "<f4", 1: "i1", 2: "<i2", 3: "<i4", 4: "<f2"}


class UnknownLayout(Exception):
    """Only CTranslate2 itself can run this file."""


class Weights:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._arrays: dict[str, NDArray[Any]] = {}
        if self._number("I") != FILE_VERSION or self._text() != "WhisperSpec":
            raise UnknownLayout
        self._number("I")  # the spec's revision
        for _ in range(self._number("I")):
            name = self._text()
            shape = [self._number("I") for _ in range(self._number("B"))]
            kind, size = self._number("B"), self._number("I")
            if kind not in _TYPES:
                raise UnknownLayout
            count = size // np.dtype(_TYPES[kind]).itemsize
            self._arrays[name] = np.frombuffer(self._data, _TYPES[kind], count, self._data.tell()).reshape(
                shape
            )
            self._data.seek(size, 1)
        for _ in range(self._number("I")):
            alias, name = self._text(), self._text()
            for suffix in ("", "_scale"):
                if name + suffix in self._arrays:
                    self._arrays[alias + suffix] = self._arrays[name + suffix]

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def layers(self, side: str) -> list[str]:
        names = (f"{side}/layer_{number}" for number in itertools.count())
        return list(itertools.takewhile(lambda name: f"{name}/ffn/linear_0/weight" in self, names))

    def count(self, name: str) -> int:
        return int(self._arrays[name])

    def floats(self, name: str) -> Samples:
        array = self._arrays[name].astype(np.float32)
        if (scale := self._arrays.get(f"{name}_scale")) is not None:
            array /= scale.reshape(-1, *[1] * (array.ndim - 1))
        return array

    def bytes(self, name: str) -> tuple[NDArray[np.int8], Samples]:
        """A matrix in 8 bits, and the scale of each of its rows."""
        if self._arrays[name].dtype == np.int8:
            return self._arrays[name], np.asarray(1 / self._arrays[f"{name}_scale"], np.float32)
        matrix = self.floats(name)
        steps = np.abs(matrix).max(axis=1).clip(min=1e-12) / 127
        return np.rint(matrix / steps[:, np.newaxis]).astype(np.int8), steps

    def _number(self, kind: str) -> int:
        return int(struct.unpack(f"<{kind}", self._data.read(struct.calcsize(kind)))[0])

    def _text(self) -> str:
        return self._data.read(self._number("H")).rstrip(b"\0").decode()
