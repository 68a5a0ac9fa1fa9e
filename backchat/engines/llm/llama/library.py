"""llama.cpp as a library: its start, its log and its GPUs."""

import ctypes
import re
import sys
from collections import deque
from ctypes import c_int, c_size_t, c_void_p
from functools import cache
from typing import Any

import llama_cpp
from llama_cpp._ctypes_extensions import load_shared_library
from llama_cpp.llama_cpp import _base_path, _lib

_ERROR_LEVEL = 4
_OWN_MEMORY_GPU = 1
errors: deque[str] = deque(maxlen=8)
offloads: deque[int] = deque(maxlen=1)


def _keep_log_line(level: int, line: bytes, _: object) -> None:
    if level == _ERROR_LEVEL:
        errors.append(line.decode(errors="replace").strip())
    elif match := re.search(rb"offloaded (\d+)/\d+ layers", line):
        offloads.append(int(match[1]))


_log_callback = llama_cpp.llama_log_callback(_keep_log_line)


@cache
def start() -> None:
    llama_cpp.llama_log_set(_log_callback, ctypes.c_void_p())
    llama_cpp.llama_backend_init()


def first_error() -> str:
    return errors[0] if errors else "llama.cpp gave no reason"


@cache
def function(library: str, name: str, result: type | None, *arguments: type) -> Any:
    """One of ggml's functions, which llama-cpp-python ships but does not bind."""
    # Elsewhere, llama.cpp's handle finds them, and opening ggml by name could load a second copy of it.
    bound = getattr(load_shared_library(library, _base_path) if sys.platform == "win32" else _lib, name)
    bound.restype, bound.argtypes = result, arguments
    return bound


def gpu_backend() -> str | None:
    """The name of the GPU backend, if this build has one and it found a GPU."""
    start()
    if not llama_cpp.llama_supports_gpu_offload():
        return None
    names = re.findall(r"(\w+) : ", llama_cpp.llama_print_system_info().decode())
    return next((name for name in names if name not in ("CPU", "BLAS")), "GPU")


def free_bytes(kind: int = _OWN_MEMORY_GPU) -> list[int]:
    """On each device of that kind. Integrated GPUs, which use the main memory, are of another."""
    start()
    found = []
    for index in range(function("ggml", "ggml_backend_dev_count", c_size_t)()):
        device = function("ggml", "ggml_backend_dev_get", c_void_p, c_size_t)(index)
        if function("ggml-base", "ggml_backend_dev_type", c_int, c_void_p)(device) == kind:
            free, total = c_size_t(), c_size_t()
            ask = function("ggml-base", "ggml_backend_dev_memory", None, c_void_p, c_void_p, c_void_p)
            ask(device, ctypes.byref(free), ctypes.byref(total))
            found.append(free.value)
    return found
