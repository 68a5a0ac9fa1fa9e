"""onnxruntime calls that the scheduler can stop part of the way through."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias, TypeVar

import onnxruntime

from backchat.audio_io.audio import Samples
from backchat.pipeline.scheduling.deadline import Deadline
from backchat.pipeline.scheduling.worker import Preempted, PreemptibleCall, Worker

T = TypeVar("T")
RunOptions: TypeAlias = onnxruntime.RunOptions | None


async def run_preemptible(worker: Worker, work: Callable[[RunOptions], T], deadline: Deadline) -> T:
    """`work` must pass its argument on to each `run_session`, and be safe to start again."""

    def prepare() -> PreemptibleCall[T]:
        run = onnxruntime.RunOptions()
        run.log_severity_level = 4  # being stopped is no error
        return PreemptibleCall(partial(work, run), partial(setattr, run, "terminate", True))

    return await worker.run_preemptible(prepare, deadline)


def run_session(
    session: onnxruntime.InferenceSession, inputs: Mapping[str, Any], run: RunOptions
) -> list[Samples]:
    try:
        return list(session.run(None, inputs, run))
    except Exception as error:  # onnxruntime's exceptions share no base class
        if run is not None and run.terminate:
            raise Preempted from error
        raise
