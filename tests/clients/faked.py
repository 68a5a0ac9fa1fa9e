"""What the Realtime tests on fake models share."""

from contextlib import asynccontextmanager

from backchat.audio_io import pcm
from tests.clients.strict import realtime
from tests.support import fakes
from tests.support.serving import fake_server

MONTHS = "January February March April May June July August September October November December."
WEATHER = {
    "type": "function",
    "name": "weather",
    "description": "Tells the weather.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


def months_or_fine(text):
    return MONTHS if "months" in text else "Fine."


@asynccontextmanager
async def call(answer=months_or_fine, overrides=None, rate=16_000, **models):
    async with fake_server(answer, overrides, **models) as served, realtime(served.url, rate) as client:
        yield client, served.call


def heard(client, response):
    return fakes.words_in(pcm.decode(client.audio(response), "pcm16"))


def said(response):
    [part] = response["output"][0]["content"]
    return part.get("transcript", part.get("text"))
