"""The scene, held by Pipecat's OpenAI Realtime service."""

import asyncio
import sys

from loguru import logger
from pipecat.adapters.llm.schemas.function_schema import FunctionSchema
from pipecat.adapters.llm.schemas.tools_schema import ToolsSchema
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.openai.realtime.events import SessionProperties, SessionUpdateEvent
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.workers.runner import WorkerRunner

from tests.clients.scene import FORECAST, INSTRUCTIONS, RATE, URL, Scene


class Tap(FrameProcessor):
    """Notes what the service sends this way."""

    def __init__(self, scene, kinds):
        super().__init__()
        self._scene, self._kinds, self._words = scene, kinds, ""

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, self._kinds):
            self._note(frame)
        await self.push_frame(frame, direction)

    def _note(self, frame):
        match frame:
            case frames.TranscriptionFrame():
                self._scene.note("user", frame.text)
            case frames.ErrorFrame():
                self._scene.note("error", frame.error)
            case frames.TTSAudioRawFrame():
                self._scene.note("audio")
            case frames.InterruptionFrame():
                self._scene.note("interrupted")
            case frames.TTSTextFrame():
                self._words += frame.text
            case frames.LLMFullResponseEndFrame() if self._words:
                self._scene.note("reply", self._words)
                self._words = ""


async def main():
    scene = Scene()
    logger.remove()
    logger.add(sys.stderr, level="WARNING")
    logger.add(lambda line: scene.note("error", str(line)), level="ERROR")
    settings = OpenAIRealtimeLLMService.Settings(
        system_instruction=INSTRUCTIONS, session_properties=SessionProperties(tool_choice="none")
    )
    llm = OpenAIRealtimeLLMService(api_key="none", base_url=URL, settings=settings)

    async def choose_tool(choice):
        await llm.send_client_event(SessionUpdateEvent(session=SessionProperties(tool_choice=choice)))

    async def weather(call):
        scene.note("tool", call.arguments["city"])
        await choose_tool("none")
        await call.result_callback(FORECAST)

    @llm.event_handler("on_conversation_item_updated")
    async def note_cut(_, item_id, item):
        if item and item.status == "incomplete":
            scene.note("cut")

    llm.register_function("weather", weather)
    tool = FunctionSchema("weather", "Tells the weather.", {"city": {"type": "string"}}, ["city"])
    context = LLMContext([{"role": "user", "content": "Hello."}], ToolsSchema([tool]))
    user, assistant = LLMContextAggregatorPair(context)
    before = Tap(scene, (frames.TranscriptionFrame, frames.ErrorFrame))
    after = Tap(
        scene,
        (
            frames.TTSAudioRawFrame,
            frames.TTSTextFrame,
            frames.LLMFullResponseEndFrame,
            frames.InterruptionFrame,
        ),
    )
    worker = PipelineWorker(
        Pipeline([user, before, llm, after, assistant]),
        params=PipelineParams(audio_in_sample_rate=RATE, audio_out_sample_rate=RATE),
        enable_tracing=False,
        idle_timeout_secs=None,
    )
    runner = WorkerRunner()
    await runner.add_workers(worker)
    running = asyncio.create_task(runner.run())
    try:
        await worker.queue_frame(frames.LLMRunFrame())
        await scene.until("reply")
        await scene.play(lambda hop: worker.queue_frame(frames.InputAudioRawFrame(hop, RATE, 1)), choose_tool)
    finally:
        await worker.cancel()
        await running


if __name__ == "__main__":
    asyncio.run(main())
