"""Reads a batch of prompts, and stores the results so that an interrupted run can resume."""

import codecs
import hashlib
import json
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pathvalidate import is_valid_filename
from pydantic import field_validator

from backchat.api.request import GenerationRequest
from backchat.audio_io.audio import Audio
from backchat.audio_io.files import AudioWriter
from backchat.errors import InputError

RESULTS = "results.jsonl"
MAX_ID_BYTES = 120
BatchResult = dict[str, Any]


class BatchItem(GenerationRequest):
    id: str = ""
    voice: str | None = None

    @field_validator("id")
    @classmethod
    def _check_file_name(cls, name: str) -> str:
        # Apply the rules of all operating systems, so that the folder can be shipped to any.
        if name.startswith(".") or not is_valid_filename(name, platform="universal", max_len=MAX_ID_BYTES):
            raise ValueError(f"{name[:40]!r} should be a plain file name of at most {MAX_ID_BYTES} bytes")
        return unicodedata.normalize("NFC", name)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def read_batch(path: Path, defaults: Mapping[str, Any]) -> tuple[dict[int, BatchItem], dict[int, str]]:
    """Return the valid items, and an error message for each invalid one, both by line number."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the batch file {path}: {error.strerror}") from error
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8")
    lines: dict[int, BatchItem] = {}
    problems: dict[int, str] = {}
    owners: dict[str, int] = {}
    repeats = Counter[str]()
    for number, raw in enumerate(data.splitlines(), 1):
        try:
            if (fields := _fields(raw)) is None:
                continue
            # The default id is a hash of the content, so that inserting a line does not invalidate the rest.
            repeats[name := digest(fields)] += 1
            default_id = name if repeats[name] == 1 else f"{name}-{repeats[name]}"
            line = BatchItem.checked({**defaults, "id": default_id, **fields})
            if (owner := owners.setdefault(line.id.casefold(), number)) != number:
                raise InputError(f"line {owner} already has the id {line.id!r}")
            lines[number] = line
        except InputError as error:
            problems[number] = str(error)
    if not lines and not problems:
        raise InputError(f"the batch file {path} is empty")
    return lines, problems


def _fields(raw: bytes) -> dict[str, Any] | None:
    try:
        if not (text := raw.decode("utf-8-sig").strip()):
            return None
        fields = json.loads(text)
    except UnicodeDecodeError:
        raise InputError("it is not UTF-8 text: save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise InputError(f"it is not JSON: {error.msg} at column {error.colno}") from None
    except (ValueError, RecursionError):
        raise InputError("it has a number that is too long, or is nested too deeply") from None
    if not isinstance(fields, dict):
        raise InputError('it should be an object, such as {"prompt": "Greet a traveller."}')
    return {key: value for key, value in fields.items() if value is not None}


class BatchResults:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = folder / RESULTS
        self.by_id: dict[str, BatchResult] = {}
        saved = self._path.read_bytes().splitlines() if self._path.exists() else []
        for number, raw in enumerate(saved, 1):
            result = None
            with suppress(ValueError):
                result = json.loads(raw)
            if isinstance(result, dict) and all(isinstance(result.get(key), str) for key in ("id", "text")):
                self.by_id[result["id"]] = result
            elif raw.strip() and (result is not None or number < len(saved)):  # only the last may be partial
                raise InputError(
                    f"line {number} of {self._path} is no result: mend it, or name another folder"
                )
        self.compact([])

    def add(self, result: BatchResult) -> None:
        self.by_id[result["id"]] = result
        with self._path.open("ab") as file:
            file.write(_encoded(result))

    def audio_path(self, name: str) -> Path:
        return self._folder / f"{name}.wav"

    def save_audio(self, name: str, audio: Audio) -> None:
        temporary = self._folder / f".{name}.wav"
        with AudioWriter(temporary).open(audio.rate) as write:
            write(audio.samples)
        temporary.replace(self.audio_path(name))

    def compact(self, order: Sequence[str]) -> None:
        """Rewrite the file with one line per id: those in `order` first, then any no longer in the batch."""
        names = [name for name in dict.fromkeys([*order, *self.by_id]) if name in self.by_id]
        temporary = self._folder / f".{RESULTS}"
        temporary.write_bytes(b"".join(_encoded(self.by_id[name]) for name in names))
        temporary.replace(self._path)


def _encoded(result: BatchResult) -> bytes:
    return json.dumps(result, ensure_ascii=False).encode(errors="replace") + b"\n"
