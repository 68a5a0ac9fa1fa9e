"""onnxruntime, set up to share a few cores with other models."""

import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

import onnxruntime

from backchat.errors import InputError

CUDA = "CUDAExecutionProvider"
RUNTIME = f"onnxruntime-{onnxruntime.__version__}-{platform.machine()}"
"""What a graph from `save_optimised` is good for."""


@cache
def _register_shared_arena() -> None:
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    with suppress(RuntimeError):  # the host program has registered one already
        onnxruntime.create_and_register_allocator(memory, onnxruntime.OrtArenaCfg({}))


def _marker_of(optimised: Path) -> Path:
    return optimised.with_name(f"{optimised.name}.optimised")


def save_optimised(source: Path, target: Path) -> None:
    """Do now, for a CPU, the rewriting that takes most of the time when a large graph is opened."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    # The last level lays 2D convolutions out for one model of processor, so it is not safe to keep.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    _marker_of(target).touch()


def open_session(
    path: Path | bytes, threads: int, *, share_memory: bool = False, gpu: int | None = None
) -> onnxruntime.InferenceSession:
    """A session keeps the working memory of its largest call. With `share_memory`, all keep it together."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 3
    # Stop the threads spinning after a call, or they take the cores from the next model.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if isinstance(path, Path) and _marker_of(path).exists():
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if share_memory:
        _register_shared_arena()
        options.add_session_config_entry("session.use_env_allocators", "1")
    providers = ["CPUExecutionProvider"] if gpu is None else [(CUDA, {"device_id": gpu})]
    try:
        session = onnxruntime.InferenceSession(path, options, providers=providers)
    except Exception as error:  # onnxruntime's exceptions share no base class
        name = path if isinstance(path, Path) else "the graph"
        raise InputError(f"cannot load {name} as an ONNX model: {error}") from error
    if gpu is not None and CUDA not in session.get_providers():  # it falls back to the CPU without an error
        raise InputError(f"onnxruntime cannot run {path!s} on GPU {gpu}: check its CUDA and cuDNN libraries")
    return session
