"""`llm.url`, against a real llama_cpp.server."""

import json
import socket
import subprocess
import sys
import time
from contextlib import aclosing

import httpx
import pytest

from backchat import BackchatError, InputError
from backchat.config.settings import LlmSettings
from backchat.engines.remote_llm import RemoteLlm
from backchat.errors import PromptTooLong
from backchat.pipeline.gate import Deadline
from backchat.pipeline.interfaces import Message

KEY = "open-sesame"


@pytest.fixture(scope="module")
def url(smol_gguf):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = {"model": smol_gguf, "model_alias": "smol:latest", "host": "127.0.0.1", "port": port, "api_key": KEY, "n_ctx": 512}  # fmt: skip
    command = [
        sys.executable,
        "-m",
        "llama_cpp.server",
        *(f"--{name}={value}" for name, value in options.items()),
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        while server.poll() is None:
            try:
                httpx.get(f"http://127.0.0.1:{port}/v1/models")
                break
            except httpx.ConnectError:
                time.sleep(0.2)
        yield f"http://127.0.0.1:{port}/v1"
        server.kill()


async def ask(text="What is the capital of France?", **settings):
    async with aclosing(RemoteLlm(LlmSettings(**{"api_key": KEY, "temperature": 0} | settings))) as llm:
        await llm.connect()
        return [
            piece
            async for piece in await llm.generate([Message("user", text)], Deadline.now())
            if isinstance(piece, str)
        ]


@pytest.mark.parametrize("model", [None, "smol", "smol:latest"])
async def test_the_reply_streams(url, model):
    pieces = await ask(url=url, model=model, max_tokens=12, top_k=5, repetition_penalty=1.1)
    assert "Paris" in "".join(pieces) and 5 < len(pieces) <= 12


async def test_mistakes_are_named(url):
    with pytest.raises(InputError, match="does not serve 'gemma'. It serves: smol:latest"):
        await ask(url=url, model="gemma")
    with pytest.raises(InputError, match="llm.api_key"):
        await ask(url=url, api_key="wrong")
    with pytest.raises(InputError, match="ends in /v1"):
        await ask(url=url.removesuffix("/v1"))


async def test_the_servers_own_context_limit_counts(url):
    with pytest.raises(PromptTooLong):
        await ask("a b " * 400, url=url)


async def test_a_server_that_is_down_is_named_without_its_password():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        with pytest.raises(BackchatError, match=r"no answer from llm.url \(http://127.0.0.1"):
            await ask(url=f"http://me:secret@127.0.0.1:{bound.getsockname()[1]}/v1")


def test_the_command_line_talks_through_it(url, backchat):
    settings = ["--set", f"llm.url={url}", "--set", "llm.model=smol", "--set", f"llm.api_key={KEY}"]
    result = backchat(
        "talk", "--type", "--json", "--output", "out.wav", *settings, stdin="What is the capital of France?"
    )
    assert "Paris" in json.loads(result.stdout.splitlines()[-1])["heard"]
