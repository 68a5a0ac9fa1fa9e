"""Decides whether each library runs on a GPU. A GPU that was asked for is never swapped for the CPU."""

import ctypes
import sys
from collections.abc import Callable
from importlib.util import find_spec

import ctranslate2
import onnxruntime
import psutil

from backchat.config.settings import LlamaSettings
from backchat.engines.llm.llama.library import gpu_backend
from backchat.engines.onnx_session import CUDA
from backchat.errors import InputError, Notify

_REINSTALL = "Run `make talk BACKEND=cuda` (or rocm, metal, vulkan), or see docs/install.md"


def require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise InputError(
            f"this needs the `{extra}` extra (missing: {', '.join(missing)}): "
            f"in backchat's folder, run `pip install '.[{extra}]'`"
        )


def _place(
    setting: str, device: str, obstacle: Callable[[int], str | None], notify: Notify | None
) -> int | None:
    """The GPU's number, or None for the CPU."""
    if device == "cpu":
        return None
    number = int(device.partition(":")[2] or 0)
    if (reason := obstacle(number)) is None:
        return number
    if device != "auto":
        raise InputError(f"{setting} asks for a GPU, but {reason}.")
    if notify:
        notify(f"{setting} is auto, and falls back to the CPU: {reason}.")
    return None


def llama_gpu(setting: str, device: str, notify: Notify | None) -> int | None:
    reason = f"this llama.cpp was built for the CPU only, or finds no GPU. {_REINSTALL}"
    return _place(setting, device, lambda _: None if gpu_backend() else reason, notify)


def llama_gpu_for(settings: LlamaSettings, notify: Notify | None) -> int | None:
    if settings.gpu_layers == 0:
        return None
    return llama_gpu(f"{settings.section}.device", settings.device, notify)


def whisper_gpu(device: str, notify: Notify | None) -> int | None:
    def obstacle(number: int) -> str | None:
        if ctranslate2.get_cuda_device_count() <= number:
            return "CTranslate2 finds no such NVIDIA GPU, and its PyPI build knows no other kind"
        try:
            # CTranslate2 would miss it only in the middle of the first turn.
            ctypes.CDLL("cublas64_12.dll" if sys.platform == "win32" else "libcublas.so.12")
        except OSError:
            return "CTranslate2 needs cuBLAS 12, which is not on the library path"
        return None

    return _place("asr.device", device, obstacle, notify)


def onnx_gpu(setting: str, device: str, notify: Notify | None) -> int | None:
    reason = "this onnxruntime has no CUDA provider; the package onnxruntime-gpu has"
    return _place(
        setting, device, lambda _: None if CUDA in onnxruntime.get_available_providers() else reason, notify
    )


def torch_device(setting: str, device: str, notify: Notify | None) -> str:
    import torch

    def obstacle(number: int) -> str | None:
        count = torch.cuda.device_count() or int(torch.backends.mps.is_available())
        return None if number < count else f"torch {torch.__version__} finds {count} GPUs. {_REINSTALL}"

    number = _place(setting, device, obstacle, notify)
    # ROCm's torch calls its GPUs cuda too.
    return "cpu" if number is None else f"cuda:{number}" if torch.cuda.device_count() else "mps"


def memory_of(device: str) -> int:
    """The bytes that models can have on a torch device."""
    if not device.startswith("cuda"):
        return psutil.virtual_memory().total
    import torch

    return int(torch.cuda.mem_get_info(device)[0])
