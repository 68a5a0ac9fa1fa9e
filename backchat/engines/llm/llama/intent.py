"""Classifies the user's line as an action or as chat, with a few-shot prompt. For small models.

In a conversation such a model hardly ever writes a call unasked, or else copies its last one. It does much
better at continuing a list of labelled lines, which is made here from the declarations alone.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from backchat.engines.llm.llama.action_text import grammar_of, listing, without_braces
from backchat.engines.llm.llama.native import Model
from backchat.engines.llm.llama.sampling import LogitBias
from backchat.engines.llm.llama.template import plain_tokens
from backchat.pipeline.actions import Action
from backchat.pipeline.actions.parts import constants, resolve

LONGEST_LINE = 96
"""In tokens. Of a longer line, the end is read."""
CHAT_PENALTY = 1.0
"""Subtracted from the chat label's logit. It is the commonest label, so a small model overuses it."""
NAMED_BONUS = 3.0
"""Added to an action's logit if the line has a word of its name."""

_WORD = re.compile(r"[A-Za-z][a-z]{2,}")
_STOP_WORDS = {"and", "for", "get", "give", "make", "set", "take", "the", "with"}


class IntentPrompt:
    def __init__(self, model: Model, actions: Sequence[Action], room: int) -> None:
        """`prefix` has fewer examples if `room` tokens are too few, and is empty if none will do."""
        self._model = model
        self._chat = "chat"
        while any(action.name == self._chat for action in actions):
            self._chat += "_"
        self._names = [action.name for action in actions]
        bos = [model.bos] * model.adds_bos
        prefixes = (bos + plain_tokens(model, self._examples(actions, each)) for each in (3, 1, 0))
        self.prefix = next((tokens for tokens in prefixes if len(tokens) + LONGEST_LINE <= room), [])

    def prompt_for(self, line: str) -> list[int]:
        words = " ".join(without_braces(line).split())
        return self.prefix + plain_tokens(self._model, f" {words}\nIntent:")[-LONGEST_LINE:]

    def bias(self, line: str) -> LogitBias:
        said = {word.lower() for word in _WORD.findall(line)} - _STOP_WORDS
        named = [name for name in self._names if said & {word.lower() for word in _WORD.findall(name)}]
        bonuses = {self._chat: -CHAT_PENALTY} | dict.fromkeys(named, NAMED_BONUS)
        first = {plain_tokens(self._model, f" {label}")[0]: bonus for label, bonus in bonuses.items()}
        return LogitBias(first, line.encode(errors="replace"))

    def grammar(self, actions: Sequence[Action], *, required: bool) -> str:
        return grammar_of(actions, " %s ", "%s" if required else f'%s | " {self._chat}\\n"')

    def _examples(self, actions: Sequence[Action], each: int) -> str:
        requests = [_example_requests(action)[:each] for action in actions]
        rows = [("Hello!", self._chat), ("Who is the king?", self._chat)]
        for turn, line in enumerate(
            ["How is your family?", "Tell me about yourself.", "Thank you, see you later."]
        ):
            rows += [*(examples[turn] for examples in requests if turn < each), (line, self._chat)]
        labels = f"Intents:\n{listing(actions)}\n- {self._chat}: Greetings, questions and small talk.\n\n"
        return labels + "".join(f"Message: {line}\nIntent: {label}\n\n" for line, label in rows) + "Message:"


@dataclass(frozen=True)
class IntentQuery:
    """A line to classify. `prompt` is built lazily, so that the reply's first word does not wait for it."""

    prompt: Callable[[], IntentPrompt]
    line: str


def _example_requests(action: Action) -> list[tuple[str, str]]:
    """Three ways to ask for the action, each with its call."""
    verb = action.name.replace("_", " ").replace("-", " ")
    document = action.schema.document
    task = " ".join(action.description.split()).rstrip(".") or verb
    first, second, third = (
        {key: _example(key, part, document, n) for key, part in document.get("properties", {}).items()}
        for n in range(3)
    )
    lines = [
        (f"{verb} {_argument_words(first)}".strip() + ", please.", first),
        (f"I want {_argument_words(second) or f'to {verb}'}.", second),
        (f"Can you {task[:1].lower()}{task[1:]}? {_argument_words(third)}".strip(), third),
    ]
    return [(line, f"{action.name} {json.dumps(arguments, ensure_ascii=False)}") for line, arguments in lines]


def _argument_words(arguments: dict[str, Any]) -> str:
    """Numbers first, as in "3 stew"."""
    return " ".join(map(str, sorted(arguments.values(), key=lambda value: isinstance(value, str))))


def _example(key: str, schema: Any, document: dict[str, Any], n: int) -> Any:
    """The `n`th plausible value. It is only a hint, since the grammar enforces the schema."""
    if not isinstance(schema, dict):
        return key
    if "$ref" in schema:
        return _example(key, resolve(document, schema["$ref"]), document, n)
    if values := constants(schema) or schema.get("examples"):
        return values[n % len(values)]
    if parts := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return _example(key, parts[0], document, n)
    match schema.get("type"):
        case "integer" | "number":
            return min(max(1 + 2 * n, schema.get("minimum", 0)), schema.get("maximum", float("inf")))
        case "boolean":
            return not n
        case "array":
            return [key]
        case "object":
            return {}
        case _:
            return key
