"""An LLM behind an OpenAI-compatible server, such as Ollama, llama-server or vLLM."""

import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from typing import Any

import httpx

from backchat.config.settings import LlmSettings
from backchat.errors import BackchatError, InputError, PromptTooLong, suggest
from backchat.pipeline.gate import Deadline
from backchat.pipeline.interfaces import Message, alternating, check_room

# A server may have to load its model before the first token.
TIMEOUT = httpx.Timeout(120, connect=5)
_CONTEXT_FULL = re.compile(r"context[ _](?:length|size|window)")


class RemoteLlm:
    def __init__(self, settings: LlmSettings) -> None:
        url = httpx.URL(str(settings.url))
        key = settings.api_key
        headers = {"Authorization": f"Bearer {key.get_secret_value()}"} if key else {}
        self._client = httpx.AsyncClient(base_url=url, headers=headers, timeout=TIMEOUT)
        self._settings = settings
        self._where = f"llm.url ({url.copy_with(userinfo=b'')})"
        self.model = settings.model

    def __str__(self) -> str:
        return f"{self.model} at {self._where}"

    async def connect(self) -> None:
        """Check that the server is there and serves the model. If it serves just one, none need be named."""
        with self._explaining_failures():
            response = await self._client.get("models", timeout=10)
            await self._check(response)
            served = [model["id"] for model in response.json()["data"] or []]
        if self.model is None and len(served) == 1:
            self.model = served[0]
        if self.model not in served and f"{self.model}:latest" not in served:
            problem = f"does not serve {self.model!r}" if self.model else "needs llm.model"
            raise InputError(
                f"{self._where} {problem}. It serves: {', '.join(served) or 'nothing'}."
                + suggest(self.model or "", served)
            )

    async def generate(self, messages: Sequence[Message], deadline: Deadline) -> AsyncIterator[str]:
        check_room(_estimate_tokens(messages), self._settings)
        pieces = self._stream(messages)
        # Wait for the first piece here, so that the server's own "too long" is raised in time to shorten.
        return _prepend(await anext(pieces, ""), pieces)

    async def prepare(self, messages: Sequence[Message]) -> None:
        check_room(_estimate_tokens(messages), self._settings, preparing=True)

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _stream(self, messages: Sequence[Message]) -> AsyncGenerator[str, None]:
        begun = finished = False
        request = self._client.stream("POST", "chat/completions", json=self._request(messages))
        with self._explaining_failures():
            async with request as response:
                await self._check(response)
                async for line in response.aiter_lines():
                    field, _, data = line.partition(":")
                    if field != "data":
                        continue
                    if data.strip() == "[DONE]":
                        return
                    chunk = json.loads(data)
                    if "error" in chunk:
                        raise BackchatError(f"{self._where} failed in mid-reply: {chunk['error']}")
                    for choice in chunk["choices"]:
                        begun, finished = True, finished or bool(choice.get("finish_reason"))
                        if text := choice["delta"].get("content"):
                            yield text
        if not begun:
            # This is all that llama_cpp.server says to a prompt that overflows its context.
            raise PromptTooLong(f"{self._where} sent an empty answer: is llm.context above the server's?")
        if not finished:
            raise BackchatError(f"{self._where} broke off in mid-reply")

    def _request(self, messages: Sequence[Message]) -> dict[str, Any]:
        settings = self._settings
        request = settings.model_dump(
            include={"max_tokens", "temperature", "top_p", "seed"}, exclude_none=True
        )
        # These are not in OpenAI's API, and a strict server refuses them: send them only if they were set.
        if "top_k" in settings.model_fields_set:
            request["top_k"] = settings.top_k
        if "repetition_penalty" in settings.model_fields_set:
            request["repeat_penalty"] = request["repetition_penalty"] = settings.repetition_penalty
        turns = [{"role": message.role, "content": message.text} for message in alternating(messages)]
        return request | {"model": self.model, "messages": turns, "stream": True}

    async def _check(self, response: httpx.Response) -> None:
        if response.is_success:
            return
        body = " ".join((await response.aread()).decode(errors="replace").split())
        answer = f"{self._where} answered HTTP {response.status_code}"
        if response.status_code in (401, 403):
            raise InputError(f"{answer}: check llm.api_key")
        if response.status_code == 404:
            raise InputError(f"{answer}: the address usually ends in /v1")
        raise (PromptTooLong if _CONTEXT_FULL.search(body) else BackchatError)(f"{answer}: {body[:300]}")

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPError as error:
            reason = str(error) or type(error).__name__
            raise BackchatError(f"no answer from {self._where}: {reason}. Is the server running?") from error
        except (ValueError, KeyError, TypeError) as error:
            raise BackchatError(f"{self._where} does not answer as an OpenAI-compatible server") from error


def _estimate_tokens(messages: Sequence[Message]) -> int:
    """On the high side, since only the server has the tokenizer."""
    return sum(len(message.text.encode(errors="replace")) // 3 + 6 for message in messages)


async def _prepend(first: str, rest: AsyncGenerator[str, None]) -> AsyncIterator[str]:
    async with aclosing(rest):
        yield first
        async for piece in rest:
            yield piece
