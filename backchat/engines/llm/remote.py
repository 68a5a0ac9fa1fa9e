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

from backchat.config.settings import LlmSettings, Settings
from backchat.engines.llm.openai_format import (
    InvalidCall,
    chat_messages,
    checked_call,
    estimate_tokens,
    started,
    tool_list,
)
from backchat.engines.spec import Fetchers, LlmSpec, LoadContext
from backchat.errors import BackchatError, InputError, PromptTooLong, suggest
from backchat.pipeline.actions import Action, Call, allowed_actions
from backchat.pipeline.chat import (
    PLAIN,
    GenerationOptions,
    LlmChunk,
    Message,
    TextOrChat,
    Usage,
    check_context_fits,
)
from backchat.pipeline.scheduling.deadline import Deadline

# A server may have to load its model before the first token.
TIMEOUT = httpx.Timeout(120, connect=5)
_CONTEXT_FULL = re.compile(r"context[ _](?:length|size|window)")


@dataclass
class _PartialCall:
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
        check_context_fits(estimate_tokens(messages, options.actions), self._settings)
        return await started(self._reply(messages, options))

    async def prefill(self, messages: Sequence[Message], options: GenerationOptions = PLAIN) -> None:
        check_context_fits(estimate_tokens(messages, options.actions), self._settings, prefilling=True)

    async def prefill_turn(
        self, messages: Sequence[Message], options: GenerationOptions, scored_text: str
    ) -> None:
        """A request for each partial transcript would only load the server."""

    async def write(self, prompt: TextOrChat, settings: LlmSettings) -> AsyncGenerator[LlmChunk, None]:
        if isinstance(prompt, str):
            raise InputError(f"a raw prompt needs a local model, and not {self._where}")
        check_context_fits(estimate_tokens(prompt, ()), settings)
        with_settings = copy.copy(self)
        with_settings._settings = settings
        return with_settings._reply(prompt, PLAIN)

    async def logits(self, prompt: TextOrChat) -> NoReturn:
        raise InputError(f"logits need a local model, and not {self._where}")

    async def score_punctuation(self, text: str, deadline: Deadline) -> None:
        """The chat API does not give the probabilities of a user's tokens."""

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _reply(
        self, messages: Sequence[Message], options: GenerationOptions
    ) -> AsyncGenerator[LlmChunk, None]:
        actions = allowed_actions(options.actions, options.allowed, options.required)
        request = self._request(messages, options) | _tools(options, actions)
        usage = Usage(estimate_tokens(messages, options.actions))
        partials: list[_PartialCall] = []
        ending = None
        with self._explaining_failures():
            async with aclosing(self._chunks(request)) as chunks:
                async for chunk, waited in chunks:
                    usage = _updated_usage(usage, chunk, waited)
                    for choice in chunk["choices"]:
                        ending = choice.get("finish_reason") or ending
                        _assemble(partials, choice["delta"].get("tool_calls") or [])
                        if text := choice["delta"].get("content"):
                            yield usage
                            yield text
        ran_out = ending == "length"
        calls = self._calls(partials, actions, ran_out=ran_out)
        if options.required and not calls and not ran_out:
            raise BackchatError(
                f"{self._where} made no call though one was required: does it heed tool_choice?"
            )
        for call in calls:
            yield usage
            yield call
        yield replace(usage, ran_out=ran_out)

    def _calls(self, partials: list[_PartialCall], actions: Sequence[Action], *, ran_out: bool) -> list[Call]:
        calls = []
        for call in partials:
            may_be_cut = ran_out and call is partials[-1]
            arguments = call.arguments.strip() or ("" if may_be_cut else "{}")
            try:
                calls.append(checked_call(call.name, arguments, actions, self._where))
            except InvalidCall:
                if not may_be_cut:
                    raise
        return calls

    async def _chunks(self, request: dict[str, Any]) -> AsyncGenerator[tuple[dict[str, Any], float], None]:
        """The server's chunks, each with the seconds for which it was awaited."""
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
        return request | streaming | {"model": self.model, "messages": chat_messages(messages)}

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


def _tools(options: GenerationOptions, allowed: Sequence[Action]) -> dict[str, Any]:
    """Few servers can restrict calls to some of the tools, so then only those are sent."""
    if not options.actions:
        return {}
    choice: Any = "required" if options.required else "auto" if allowed else "none"
    if options.required and len(allowed) == 1:
        choice = {"type": "function", "function": {"name": allowed[0].name}}
    sent = allowed if allowed and isinstance(choice, str) else options.actions
    return {"tools": tool_list(sent), "tool_choice": choice}


def _assemble(partials: list[_PartialCall], fragments: list[dict[str, Any]]) -> None:
    """Merge streamed fragments into calls. Servers may omit the index, or repeat it, the id or the name."""
    for fragment in fragments:
        index, key, function = fragment.get("index"), fragment.get("id"), fragment.get("function") or {}
        call = next((call for call in reversed(partials) if call.index == index), None)
        if call is None or (key and call.id and key != call.id):
            partials.append(call := _PartialCall(index, key))
        call.name = str(function.get("name") or call.name)
        arguments = function.get("arguments") or ""
        call.arguments += arguments if isinstance(arguments, str) else json.dumps(arguments)


def _updated_usage(usage: Usage, chunk: dict[str, Any], waited: float) -> Usage:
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


class RemoteSpec(LlmSpec):
    is_remote = True

    def fetchers(self, context: LoadContext) -> Fetchers:
        return {"llm": lambda: None}

    def identity(self, settings: Settings) -> str:
        return f"{settings.llm.model or 'the default model'} at llm.url"

    async def load(self, context: LoadContext) -> RemoteLlm:
        remote = RemoteLlm(context.settings.llm)
        context.closers.append(remote.aclose)
        await remote.connect()
        return remote

    async def load_text_model(self, context: LoadContext) -> RemoteLlm:
        return await self.load(context)


SPEC = RemoteSpec()
