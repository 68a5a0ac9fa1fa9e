"""The scene, held by `openai-agents`."""

import asyncio

from agents import function_tool, set_tracing_disabled
from agents.realtime import RealtimeAgent, RealtimeModelSendRawMessage, RealtimeRunner

from tests.clients.scene import FORECAST, INSTRUCTIONS, URL, Scene


def is_cut(item):
    return getattr(item, "status", None) == "incomplete"


async def main():
    scene = Scene()
    set_tracing_disabled(True)

    async def choose_tool(choice):
        update = {"session": {"type": "realtime", "tool_choice": choice}}
        await session.model.send_event(
            RealtimeModelSendRawMessage({"type": "session.update", "other_data": update})
        )

    @function_tool
    async def weather(city: str) -> str:
        """Tells the weather."""
        scene.note("tool", city)
        await choose_tool("none")
        return FORECAST

    async def watch():
        words = ""
        async for event in session:
            if event.type == "audio":
                scene.note("audio")
            elif event.type == "audio_interrupted":
                scene.note("interrupted")
            elif event.type == "error":
                scene.note("error", str(event.error))
            elif event.type == "agent_end" and words:
                scene.note("reply", words)
                words = ""
            elif event.type == "raw_model_event" and event.data.type == "transcript_delta":
                words += event.data.delta
            elif event.type == "raw_model_event" and event.data.type == "input_audio_transcription_completed":
                scene.note("user", event.data.transcript)
            elif event.type == "raw_model_event" and is_cut(getattr(event.data, "item", None)):
                scene.note("cut")

    agent = RealtimeAgent(name="Assistant", instructions=INSTRUCTIONS, tools=[weather])
    runner = RealtimeRunner(
        agent, config={"tracing_disabled": True, "model_settings": {"tool_choice": "none"}}
    )
    async with await runner.run(model_config={"url": URL, "api_key": "none"}) as session:
        watching = asyncio.create_task(watch())
        await scene.play(session.send_audio, choose_tool)
        watching.cancel()


if __name__ == "__main__":
    asyncio.run(main())
