"""An LLM behind an OpenAI-compatible server, such as Ollama, llama-server or vLLM."""

import copy
import json
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import httpx

from backchat.config.settings import LlmSettings
from backchat.errors import BackchatError, InputError, PromptTooLong, suggest
from backchat.pipeline.actions import Action, Call, callable_now
from backchat.pipeline.chat import (
    PLAIN,
    GenerationOptions,
    LlmChunk,
    Message,
    TextOrChat,
    Usage,
    alternating,
    check_room,
)
from backchat.pipeline.scheduling.deadline import Deadline

# A server may have to load its model before the first token.
TIMEOUT = httpx.Timeout(120, connect=5)
_CONTEXT_FULL = re.compile(r"context[ _](?:length|size|window)")
NO_RESULT = "No result yet."
"""The API demands an answer to every call."""


@dataclass
class _Draft:
    """A call that is still arriving."""

    index: int | None
    id: str | None
    name: str = ""
    arguments: str = ""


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

    async def generate(
        self, messages: Sequence[Message], deadline: Deadline, options: GenerationOptions = PLAIN
    ) -> AsyncIterator[LlmChunk]:
        check_room(_estimate_tokens(messages, options.actions), self._settings)
        written = self._reply(messages, options)
        # Wait for the first piece here, so that the server's own "too long" is raised in time to shorten.
        return _prepend(await anext(written), written)

    async def prefill(self, messages: Sequence[Message], options: GenerationOptions = PLAIN) -> None:
        check_room(_estimate_tokens(messages, options.actions), self._settings, preparing=True)

    async def write(self, prompt: TextOrChat, settings: LlmSettings) -> AsyncGenerator[LlmChunk, None]:
        if isinstance(prompt, str):
            raise InputError(f"a raw prompt needs a local model, and not {self._where}")
        check_room(_estimate_tokens(prompt, ()), settings)
        sampling_so = copy.copy(self)
        sampling_so._settings = settings
        return sampling_so._reply(prompt, PLAIN)

    async def logits(self, prompt: TextOrChat) -> NoReturn:
        raise InputError(f"logits need a local model, and not {self._where}")

    async def score_punctuation(self, text: str, deadline: Deadline) -> None:
        """The chat API does not give the probabilities of a user's tokens."""

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _reply(
        self, messages: Sequence[Message], options: GenerationOptions
    ) -> AsyncGenerator[LlmChunk, None]:
        actions = callable_now(options.actions, options.allowed, options.required)
        request = self._request(messages, options) | _tools(options, actions)
        usage = Usage(_estimate_tokens(messages, options.actions))
        drafts: list[_Draft] = []
        ending = None
        with self._explaining_failures():
            async with aclosing(self._chunks(request)) as chunks:
                async for chunk, waited in chunks:
                    usage = _counting(usage, chunk, waited)
                    for choice in chunk["choices"]:
                        ending = choice.get("finish_reason") or ending
                        _assemble(drafts, choice["delta"].get("tool_calls") or [])
                        if text := choice["delta"].get("content"):
                            yield usage
                            yield text
        ran_out = ending == "length"
        calls = self._calls(drafts, actions, ran_out=ran_out)
        if options.required and not calls and not ran_out:
            raise BackchatError(
                f"{self._where} made no call though one was required: does it heed tool_choice?"
            )
        for call in calls:
            yield usage
            yield call
        yield replace(usage, ran_out=ran_out)

    def _calls(self, drafts: list[_Draft], actions: Sequence[Action], *, ran_out: bool) -> list[Call]:
        schemas = {action.name: action.schema for action in actions}
        calls = []
        for draft in drafts:
            may_be_cut = ran_out and draft is drafts[-1]
            try:
                if draft.name not in schemas:
                    raise ValueError(f"it may call {', '.join(schemas) or 'nothing'}")
                arguments = draft.arguments.strip() or ("" if may_be_cut else "{}")
                calls.append(Call(draft.name, schemas[draft.name].checked(arguments)))
            except ValueError as error:
                if not may_be_cut:
                    cause = (
                        f"its arguments are not JSON ({error})"
                        if isinstance(error, json.JSONDecodeError)
                        else error
                    )
                    raise BackchatError(
                        f"{self._where} made an invalid call to {draft.name[:80]!r}: {cause}"
                    ) from None
        return calls

    async def _chunks(self, request: dict[str, Any]) -> AsyncGenerator[tuple[dict[str, Any], float], None]:
        """Each with the seconds for which it was awaited."""
        begun = finished = False
        since = time.perf_counter()
        async with self._client.stream("POST", "chat/completions", json=request) as response:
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
                yield chunk, time.perf_counter() - since
                since = time.perf_counter()
        if not begun:
            # This is all that llama_cpp.server says to a prompt that overflows its context.
            raise PromptTooLong(f"{self._where} sent an empty answer: is llm.context above the server's?")
        if not finished:
            raise BackchatError(f"{self._where} broke off in mid-reply")

    def _request(self, messages: Sequence[Message], options: GenerationOptions) -> dict[str, Any]:
        settings = self._settings
        request = settings.model_dump(
            include={"max_tokens", "temperature", "top_p", "seed"}, exclude_none=True
        )
        # These are not in OpenAI's API, and a strict server refuses them: send them only if they were set.
        if "top_k" in settings.model_fields_set:
            request["top_k"] = settings.top_k
        if "repetition_penalty" in settings.model_fields_set:
            request["repeat_penalty"] = request["repetition_penalty"] = settings.repetition_penalty
        request["max_tokens"] = min(options.max_tokens or settings.max_tokens, settings.max_tokens)
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        return request | streaming | {"model": self.model, "messages": _turns(messages)}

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
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise BackchatError(f"{self._where} does not answer as an OpenAI-compatible server") from error


def _turns(messages: Sequence[Message]) -> list[dict[str, Any]]:
    turns: list[dict[str, Any]] = []
    for message in alternating(messages):
        # Nine letters and digits, which is all that Mistral's templates take.
        calls = {f"c{len(turns) + n:08}": call for n, call in enumerate(message.calls)}
        turns.append({"role": message.role, "content": message.text})
        if calls:
            turns[-1]["tool_calls"] = [
                {"id": key, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for key, call in calls.items()
            ]
        turns += [
            {
                "role": "tool",
                "tool_call_id": key,
                "content": NO_RESULT if call.result is None else call.result,
            }
            for key, call in calls.items()
        ]
    return turns


def _tools(options: GenerationOptions, allowed: Sequence[Action]) -> dict[str, Any]:
    """Few servers can restrict calls to some of the tools, so then only those are sent."""
    if not options.actions:
        return {}
    choice: Any = "required" if options.required else "auto" if allowed else "none"
    if options.required and len(allowed) == 1:
        choice = {"type": "function", "function": {"name": allowed[0].name}}
    functions = [
        {"name": a.name, "description": a.description, "parameters": {"properties": {}} | a.schema.document}
        for a in (allowed if allowed and isinstance(choice, str) else options.actions)
    ]
    return {"tools": [{"type": "function", "function": f} for f in functions], "tool_choice": choice}


def _assemble(drafts: list[_Draft], fragments: list[dict[str, Any]]) -> None:
    """Some servers give every call the same index, some none, and some repeat the id and the name."""
    for fragment in fragments:
        index, key, function = fragment.get("index"), fragment.get("id"), fragment.get("function") or {}
        draft = next((draft for draft in reversed(drafts) if draft.index == index), None)
        if draft is None or (key and draft.id and key != draft.id):
            drafts.append(draft := _Draft(index, key))
        draft.name = str(function.get("name") or draft.name)
        arguments = function.get("arguments") or ""
        draft.arguments += arguments if isinstance(arguments, str) else json.dumps(arguments)


def _counting(usage: Usage, chunk: dict[str, Any], waited: float) -> Usage:
    """A chunk counts as one token until the server says better."""
    if usage.generated_tokens:
        usage = replace(usage, generation_seconds=usage.generation_seconds + waited)
    else:
        usage = replace(usage, prefill_seconds=usage.prefill_seconds + waited)
    deltas = [choice["delta"] for choice in chunk["choices"]]
    made = sum(bool(delta.get("content") or delta.get("tool_calls")) for delta in deltas)
    counted = chunk.get("usage") or {}
    return replace(
        usage,
        prompt_tokens=int(counted.get("prompt_tokens") or usage.prompt_tokens),
        generated_tokens=int(counted.get("completion_tokens") or usage.generated_tokens + made),
    )


def _estimate_tokens(messages: Sequence[Message], actions: Sequence[Action]) -> int:
    """On the high side, since only the server has the tokenizer."""
    texts = [message.text for message in messages]
    texts += [f"{c.name} {c.arguments} {c.result}" for message in messages for c in message.calls]
    texts += [f"{action.name} {action.description} {json.dumps(action.parameters)}" for action in actions]
    return sum(len(text.encode(errors="replace")) // 3 + 6 for text in texts)


async def _prepend(first: LlmChunk, rest: AsyncGenerator[LlmChunk, None]) -> AsyncIterator[LlmChunk]:
    async with aclosing(rest):
        yield first
        async for piece in rest:
            yield piece
