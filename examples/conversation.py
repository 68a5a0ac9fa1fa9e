"""Talk through the microphone, or with `python conversation.py question.wav reply.wav` through files."""

import asyncio
import sys

import backchat


async def main(question: str | None = None, reply: str | None = None) -> None:
    instructions = "Answer questions about travel in one short sentence."
    settings = backchat.load_settings({"agent.instructions": instructions})
    async with backchat.Agent(settings) as agent, agent.talk(input=question, output=reply) as conversation:
        async for event in conversation:
            if isinstance(event, backchat.events.UserTurn | backchat.events.ReplyDone):
                print(event.text)


asyncio.run(main(*sys.argv[1:]))
