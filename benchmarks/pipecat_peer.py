"""The peer: Pipecat's standard local pipeline, with its own defaults or tuned for speed.

Silero VAD, Smart Turn, faster-whisper (int8), an OpenAI-compatible LLM server and Piper,
served as bare 24 kHz PCM on a websocket for the caller's `--wire pcm`. It runs in Pipecat's environment.
"""

import argparse
import asyncio
import sys
from functools import partialmethod
from pathlib import Path

import numpy as np
import soxr
from faster_whisper import WhisperModel
from loguru import logger
from pipecat.audio.turn.smart_turn.base_smart_turn import SmartTurnParams
from pipecat.audio.turn.smart_turn.local_smart_turn_v3 import LocalSmartTurnAnalyzerV3
from pipecat.audio.vad.silero import SileroVADAnalyzer
from pipecat.frames.frames import Frame, InputAudioRawFrame, InterruptionFrame, OutputAudioRawFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import (
    LLMContextAggregatorPair,
    LLMUserAggregatorParams,
)
from pipecat.serializers.base_serializer import FrameSerializer
from pipecat.services.openai.llm import OpenAILLMService
from pipecat.services.piper.tts import PiperTTSService
from pipecat.services.whisper.stt import WhisperSTTService
from pipecat.transports.websocket.server import (
    SingleClientWebsocketServerParams,
    SingleClientWebsocketServerTransport,
)
from pipecat.turns.user_stop import TurnAnalyzerUserTurnStopStrategy
from pipecat.turns.user_turn_strategies import UserTurnStrategies
from pipecat.workers.runner import WorkerRunner

from backchat.cli.caller import INSTRUCTIONS, MAX_TOKENS, RATE

LISTENING_RATE = 16_000
# The wait after a turn that sounds unfinished. Smart Turn's is 3 s, and this is Pipecat's wait without it.
TUNED_WAIT_SECONDS = 0.6


class BarePcm(FrameSerializer):
    def __init__(self) -> None:
        super().__init__()
        self.resampler = soxr.ResampleStream(RATE, LISTENING_RATE, 1, dtype="int16", quality="QQ")

    async def serialize(self, frame: Frame) -> str | bytes | None:
        if isinstance(frame, InterruptionFrame):
            return '{"type": "flush"}'
        return frame.audio if isinstance(frame, OutputAudioRawFrame) else None

    async def deserialize(self, data: str | bytes) -> Frame | None:
        pcm = self.resampler.resample_chunk(np.frombuffer(data, "<i2"))
        return InputAudioRawFrame(pcm.tobytes(), LISTENING_RATE, 1)


def tune_whisper(threads: int) -> None:
    """Pipecat has no settings for these."""
    WhisperModel.__init__ = partialmethod(WhisperModel.__init__, cpu_threads=threads)
    WhisperModel.transcribe = partialmethod(
        WhisperModel.transcribe, beam_size=1, temperature=0, without_timestamps=True
    )


def tuned_turn_taking() -> UserTurnStrategies:
    analyzer = LocalSmartTurnAnalyzerV3(params=SmartTurnParams(stop_secs=TUNED_WAIT_SECONDS))
    return UserTurnStrategies(stop=[TurnAnalyzerUserTurnStopStrategy(turn_analyzer=analyzer)])


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--whisper", required=True, help="a CTranslate2 Whisper folder")
    parser.add_argument("--voice", required=True, type=Path, help="a Piper .onnx file")
    parser.add_argument("--llm-url", required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument(
        "--tuned-threads", type=int, help="tune it for speed, with Whisper on this many threads"
    )
    args = parser.parse_args()
    if args.tuned_threads:
        tune_whisper(args.tuned_threads)
    logger.remove()
    logger.add(sys.stderr, level="WARNING")

    params = SingleClientWebsocketServerParams(
        audio_in_enabled=True, audio_out_enabled=True, serializer=BarePcm()
    )
    transport = SingleClientWebsocketServerTransport(params, host="127.0.0.1", port=args.port)
    stt = WhisperSTTService(
        device="cpu", compute_type="int8", settings=WhisperSTTService.Settings(model=args.whisper)
    )
    llm = OpenAILLMService(
        api_key="none",
        base_url=args.llm_url,
        settings=OpenAILLMService.Settings(
            model="local", system_instruction=INSTRUCTIONS, max_tokens=MAX_TOKENS
        ),
    )
    tts = PiperTTSService(
        download_dir=args.voice.parent, settings=PiperTTSService.Settings(voice=args.voice.stem)
    )
    context = LLMContext()
    listening = LLMUserAggregatorParams(
        vad_analyzer=SileroVADAnalyzer(),
        user_turn_strategies=tuned_turn_taking() if args.tuned_threads else None,
    )
    user, assistant = LLMContextAggregatorPair(context, user_params=listening)

    @transport.event_handler("on_client_connected")
    async def forget_the_last_call(*_: object) -> None:
        context.set_messages([])

    pipeline = Pipeline([transport.input(), stt, user, llm, tts, transport.output(), assistant])
    rates = PipelineParams(audio_in_sample_rate=LISTENING_RATE, audio_out_sample_rate=RATE)
    runner = WorkerRunner()
    await runner.add_workers(PipelineWorker(pipeline, params=rates, idle_timeout_secs=None))
    await runner.run()


if __name__ == "__main__":
    asyncio.run(main())
