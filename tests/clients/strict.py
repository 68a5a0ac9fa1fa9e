"""A Realtime client that is as fussy as all the real ones together."""

import asyncio
import base64
import copy
import json
import typing
from contextlib import asynccontextmanager, suppress

import numpy as np
from openai.types.realtime import RealtimeServerEvent
from pydantic import BaseModel
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from backchat.audio_io import pcm

_TYPES = {
    typing.get_args(model.model_fields["type"].annotation)[0]: model
    for model in typing.get_args(typing.get_args(RealtimeServerEvent)[0])
}
# OpenAI sends the first two although its types lack them, and LiveKit times words by the third.
_UNTYPED = {"session.id", "session.object", "start_time"}


def _untyped_fields(value, path=""):
    if isinstance(value, BaseModel):
        yield from (f"{path}{name}" for name in value.model_extra)
        for name in type(value).model_fields:
            yield from _untyped_fields(getattr(value, name), f"{path}{name}.")
    elif isinstance(value, list):
        for item in value:
            yield from _untyped_fields(item, path)


class Checker:
    """Holds each event to the SDK's types, and all of them to the order that clients rely on."""

    def __init__(self):
        self._event_ids = set()
        self._items = set()
        self._being_spoken = None
        """The item between its speech_started and its speech_stopped."""
        self._outputs = {}
        """The ids of the items of each response that is under way."""

    def check(self, event):
        typed = copy.deepcopy(event)
        for side in typed.get("session", {}).get("audio", {}).values():
            if "rate" in side["format"]:
                side["format"]["rate"] = 24_000  # the server has more rates than the types
        parsed = _TYPES[event["type"]].model_validate_json(json.dumps(typed), strict=True)
        assert set(_untyped_fields(parsed)) <= _UNTYPED, event
        assert event["event_id"] not in self._event_ids
        self._event_ids.add(event["event_id"])
        self._check_order(event["type"], event)

    def _check_order(self, kind, event):
        if kind == "response.created":
            self._outputs[event["response"]["id"]] = []
        elif kind == "response.done":
            response = event["response"]
            assert self._outputs.pop(response["id"]) == [item["id"] for item in response["output"]]
        elif kind == "response.output_item.added":
            assert event["output_index"] == len(self._outputs[event["response_id"]])
            assert event["item"]["status"] == "in_progress"
            self._outputs[event["response_id"]].append(event["item"]["id"])
        elif kind.startswith("response."):
            item_id = event.get("item_id") or event["item"]["id"]
            assert self._outputs[event["response_id"]][event["output_index"] :] == [item_id]
        elif kind in ("conversation.item.added", "conversation.item.done"):
            assert event["previous_item_id"] in self._items | {None}
            assert kind.endswith("added") or event["item"]["id"] in self._items
            self._items.add(event["item"]["id"])
        elif kind.endswith(("speech_started", "speech_stopped")):
            self._being_spoken = event["item_id"] if kind.endswith("started") else None
        elif kind.endswith("transcription.delta") and event["item_id"] == self._being_spoken:
            assert event["delta"] and event["content_index"] == 0
        elif kind.endswith(("transcription.delta", "transcription.completed")):
            assert event["item_id"] in self._items and event["content_index"] == 0


class Client:
    def __init__(self, send, rate=16_000):
        self.events = []
        self.times = {}
        """When each event came, by its id."""
        self.rate, self.encoding = rate, "pcm16"
        self._send = send
        self._checker = Checker()
        self._taken = set()
        self._news = asyncio.Event()

    def receive(self, raw):
        assert isinstance(raw, str) and len(raw.encode()) < 2**20
        event = json.loads(raw)
        self._checker.check(event)
        self.events.append(event)
        self.times[event["event_id"]] = asyncio.get_running_loop().time()
        self._news.set()

    async def send(self, kind, **fields):
        await self._send({"type": kind, **fields})

    async def next(self, kind):
        """The first such event that has not been asked for before."""
        try:
            async with asyncio.timeout(120):
                while True:
                    for event in self.all(kind):
                        if event["event_id"] not in self._taken:
                            self._taken.add(event["event_id"])
                            return event
                    self._news.clear()
                    await self._news.wait()
        except TimeoutError:
            raise AssertionError(f"no {kind} after {self.kinds()[-20:]} {self.all('error')}") from None

    async def ask(self, kind, answer, **fields):
        """The first such answer to come after the request."""
        self._taken |= {event["event_id"] for event in self.all(answer)}
        await self.send(kind, **fields)
        return await self.next(answer)

    async def refused(self, kind, **fields):
        return (await self.ask(kind, "error", **fields))["error"]

    async def update(self, **session):
        answer = await self.ask("session.update", "session.updated", session={"type": "realtime", **session})
        return answer["session"]

    async def detect(self, detection):
        return await self.update(audio={"input": {"turn_detection": detection}})

    async def add(self, item, **fields):
        return await self.ask("conversation.item.create", "conversation.item.added", item=item, **fields)

    async def respond(self, **response):
        return (await self.ask("response.create", "response.done", response=response))["response"]

    async def type(self, text, **response):
        await self.add(message(text))
        return await self.respond(**response)

    async def done(self):
        return (await self.next("response.done"))["response"]

    async def truncate(self, item_id, milliseconds):
        cut = {"item_id": item_id, "content_index": 0, "audio_end_ms": milliseconds}
        return await self.ask("conversation.item.truncate", "conversation.item.truncated", **cut)

    async def append(self, data):
        await self.send("input_audio_buffer.append", audio=base64.b64encode(data).decode())

    async def burst(self, *sounds):
        await self.append(pcm.encode(np.concatenate(sounds), self.encoding))

    async def speak(self, *sounds):
        """At the pace of a microphone."""
        samples, hop = np.concatenate(sounds), self.rate // 50
        for at in range(0, len(samples), hop):
            await self.burst(samples[at : at + hop])
            await asyncio.sleep(0.02)

    def quiet(self, seconds):
        return np.zeros(round(seconds * self.rate), np.float32)

    async def listen_for(self, kind):
        """The same as `next`, with the microphone open."""
        waiting = asyncio.create_task(self.next(kind))
        while not waiting.done():
            await self.speak(self.quiet(0.02))
        return waiting.result()

    def all(self, kind):
        return [event for event in self.events if event["type"] == kind]

    def kinds(self, since=0):
        """The types of the events, with a run of deltas as one."""
        kinds = ["delta" if e["type"].endswith(".delta") else e["type"] for e in self.events[since:]]
        return [kind for at, kind in enumerate(kinds) if kind != "delta" or kinds[at - 1] != "delta"]

    def audio(self, response):
        deltas = [e for e in self.all("response.output_audio.delta") if e["response_id"] == response["id"]]
        return b"".join(base64.b64decode(event["delta"]) for event in deltas)

    @property
    def turns(self):
        return [e["transcript"] for e in self.all("conversation.item.input_audio_transcription.completed")]


def message(text, role="user", **fields):
    part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
    return {"type": "message", "role": role, "content": [part], **fields}


@asynccontextmanager
async def reading(client, receive):
    """A failed check ends the test at once, and so does an error event that nothing waited for."""

    async def read():
        with suppress(ConnectionClosed):
            while True:
                client.receive(await receive())

    try:
        async with asyncio.TaskGroup() as tasks:
            reader = tasks.create_task(read())
            yield client
            reader.cancel()
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    assert [error for error in client.all("error") if error["event_id"] not in client._taken] == []


@asynccontextmanager
async def realtime(url, rate=16_000, query="", greeted=True, **options):
    """The fakes' audio survives only as 16 kHz PCM."""
    async with connect(f"{url}/v1/realtime{query}", proxy=None, **options) as socket:
        client = Client(lambda event: socket.send(json.dumps(event)), rate)
        client.socket = socket
        async with reading(client, socket.recv):
            if greeted:
                await client.next("session.created")
            if greeted and rate != 24_000:
                form = {"format": {"type": "audio/pcm", "rate": rate}}
                await client.update(audio={"input": form, "output": form})
            yield client
