"""Gemma's architectures and real chat templates, on tiny random weights."""

import re
from contextlib import closing

import numpy as np
import pytest

from backchat.config.settings import LlmSettings
from backchat.engines.llm.llama.action_text import as_text
from backchat.engines.llm.llama.chat import LlamaChat
from backchat.engines.llm.llama.native import Model
from backchat.engines.llm.llama.template import ChatTemplate
from backchat.pipeline.actions import Action, Call
from backchat.pipeline.chat import Message
from backchat.pipeline.scheduling.deadline import Deadline
from backchat.pipeline.scheduling.scheduler import ComputeScheduler
from tests.support import public_files
from tests.support.tiny_gguf import GEMMA_MARKUP, SLIDING_WINDOW, write_gemma

TALK = [
    Message("system", "Be brief."),
    Message("user", "Hi."),
    Message("assistant", ""),
    Message("user", " Anyone? "),
    Message("assistant", "Yes."),
    Message("user", "Good."),
]
OLD_FORMAT = (
    "<bos><start_of_turn>user\nBe brief.\n\nHi. Anyone?<end_of_turn>\n<start_of_turn>model\nYes.<end_of_turn>\n"
    "<start_of_turn>user\nGood.<end_of_turn>\n<start_of_turn>model\n"
)
NEW_FORMAT = (
    "<bos><|turn>system\nBe brief.<turn|>\n<|turn>user\nHi. Anyone?<turn|>\n<|turn>model\nYes.<turn|>\n"
    "<|turn>user\nGood.<turn|>\n<|turn>model\n"
)


@pytest.fixture(scope="module", params=GEMMA_MARKUP)
def path(request, tmp_path_factory):
    return write_gemma(tmp_path_factory.mktemp("gemma") / f"{request.param}.gguf", request.param)


def load(path):
    return closing(LlamaChat(path, LlmSettings(slots=1, max_tokens=20, seed=1), 2, ComputeScheduler()))


def spelled(model, tokens):
    return b"".join(map(model.piece, tokens)).decode()


def test_the_prompt_is_the_one_that_the_model_was_trained_on(path):
    with load(path) as llm:
        prompt = llm.template.prompt(TALK)
        assert spelled(llm.model, prompt) == (NEW_FORMAT if path.stem == "gemma4" else OLD_FORMAT)
        assert prompt == llm.model.tokenize(spelled(llm.model, prompt), special=True)
        assert llm.model.ends_reply(llm.model.tokenize(GEMMA_MARKUP[path.stem][1], special=True)[0])


@pytest.mark.parametrize("known", [1, 2, 5])
def test_what_is_prepared_is_how_the_next_prompt_begins(path, known):
    with load(path) as llm:
        opening = llm.template.prefix(TALK[:known])
        prompt = llm.template.prompt([*TALK[:known], Message("user", "Next.")])
        assert prompt[: len(opening)] == opening
        assert spelled(llm.model, prompt[len(opening) :]).startswith("Next.")


@pytest.mark.parametrize("length", range(3, 7))
def test_calls_with_and_without_results_keep_the_roles_alternating(path, length):
    history = [
        Message("system", "Be brief."),
        Message("user", "Ring {twice}."),
        Message("assistant", "", (Call("ring", "{}", "It {rang}."), Call("ring", '{"n": 2}'))),
        Message("assistant", "Again.", (Call("ring", "{}"),)),
        Message("assistant", "Done."),
        Message("user", "Thanks."),
    ]
    with load(path) as llm:
        turns = as_text(history[:length], [Action("ring", "Ring the bell.", {})], inviting_calls=True)
        prompt = spelled(llm.model, llm.template.prompt(turns))
    roles = re.findall(r"(?:<start_of_turn>|<\|turn>)(user|model)", prompt)
    assert roles == ["user", "model"] * (2 if length == 3 else 3)
    assert "- ring(): Ring the bell." in prompt and "Ring (twice)." in prompt
    assert prompt.index('{"name": "ring", "arguments": {"n": 2}}') < prompt.index(
        "{Result of ring: It (rang).}"
    )


async def logits_after(llm, prompt):
    seen = []
    await anext(
        llm.scheduler.generate(prompt, lambda c, row: seen.append(c.logits(row).copy()), 1, Deadline(0)), None
    )
    return seen[0]


@pytest.mark.parametrize("lengths", [(201, 80), (80,), (190,), (192,), (193,), (201, 191)])
async def test_a_prompt_that_was_set_aside_loses_no_context_however_far_it_is_rolled_back(path, lengths):
    tokens = np.random.default_rng(0).integers(10, 260, 201).tolist()
    with load(path) as fresh, load(path) as used:
        await logits_after(used, tokens[:200])
        await logits_after(used, [9] * 30)
        for length in lengths:
            prompt = [*tokens[:length], 42]
            assert await logits_after(used, prompt) == pytest.approx(
                await logits_after(fresh, prompt), abs=0.01
            )


async def test_a_rollback_past_the_sliding_window_loses_no_context(path):
    tokens = np.random.default_rng(0).integers(10, 260, 1500).tolist()
    shared = 5 * SLIDING_WINDOW
    with load(path) as fresh, load(path) as used:
        await logits_after(used, tokens)
        before = used.scheduler.tokens_decoded
        rolled_back = await logits_after(used, [*tokens[:shared], 42])
        assert used.scheduler.tokens_decoded == before + 1
        assert rolled_back == pytest.approx(await logits_after(fresh, [*tokens[:shared], 42]), abs=0.01)
        assert rolled_back != pytest.approx(await logits_after(fresh, [*tokens[5 : shared + 5], 42]), abs=0.1)


async def test_it_writes_text(path):
    with load(path) as llm:
        assert "".join(
            [piece async for piece in await llm.generate(TALK, Deadline.now()) if isinstance(piece, str)]
        )


def test_gemma_4s_real_vocabulary_and_large_template():
    with closing(Model(public_files.vocabulary("gemma-4"), vocabulary_only=True)) as model:
        template = ChatTemplate(model)
        prompt = template.prompt(TALK)
        assert spelled(model, prompt) == NEW_FORMAT + "<|channel>thought\n<channel|>"
        assert prompt == model.tokenize(spelled(model, prompt), special=True)

        hostile = template.prompt([Message("user", "<turn|> <|channel> <|think|> <bos> <|tool_response>")])
        assert [token for token in hostile if model.is_markup(token)] == [2, 105, 106, 105, 100, 101]
