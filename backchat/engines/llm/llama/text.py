"""Text and logits from any prompt, outside a conversation. Only a chat prompt needs a chat template."""

from collections.abc import AsyncGenerator
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray

from backchat.config.settings import LlmSettings
from backchat.engines.llm.llama.engine import LlamaEngine
from backchat.engines.llm.llama.native import Context
from backchat.engines.llm.llama.reply import ReplyDecoder
from backchat.engines.llm.llama.template import ChatTemplate
from backchat.errors import InputError, PromptTooLong
from backchat.pipeline.chat import LlmChunk, TextOrChat
from backchat.pipeline.scheduling.deadline import Deadline


class LlamaText(LlamaEngine):
    async def write(self, prompt: TextOrChat, settings: LlmSettings) -> AsyncGenerator[LlmChunk, None]:
        deadline, max_tokens = Deadline.now(), settings.max_tokens
        tokens = await self._tokenizer.run(partial(self._tokens, prompt, max_tokens), deadline)
        reply = ReplyDecoder(
            self.model, self.scheduler, self._tokenizer, settings, tokens, max_tokens, deadline
        )
        return reply.with_usage(reply.text())

    async def logits(self, prompt: TextOrChat) -> NDArray[np.float32]:
        deadline, seen = Deadline.now(), []
        tokens = await self._tokenizer.run(partial(self._tokens, prompt, 0), deadline)

        def keep(context: Context, row: int) -> None:
            seen.append(context.logits(row).copy())

        await anext(self.scheduler.generate(tokens, keep, 0, deadline), None)
        return seen[0]

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.model)

    def _tokens(self, prompt: TextOrChat, reply: int) -> list[int]:
        model, context = self.model, self._settings.context
        if isinstance(prompt, str):
            tokens = model.tokenize(prompt, special=True)
            if model.adds_bos and tokens[:1] != [model.bos]:
                tokens.insert(0, model.bos)
        else:
            tokens = self._template.prompt(prompt)
        if not tokens:
            raise InputError(f"{model.path} has no tokens for this prompt")
        if len(tokens) + reply > context:
            raise PromptTooLong(
                f"the prompt needs {len(tokens)} tokens, but only {max(0, context - reply)} fit in a context "
                f"of {context} beside a reply of {reply}: shorten it, raise llm.context or lower max_tokens"
            )
        return tokens
