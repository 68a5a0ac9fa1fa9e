"""Asks a small model what the user wants done, in a prompt of its own.

In a conversation such a model hardly ever writes a call unasked, or else copies its last one. It does much
better at going on with a list of labelled lines, which is made here from the declarations alone.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from backchat.engines.llm.llama.native import Model
from backchat.engines.llm.llama.sampling import Leaning
from backchat.engines.llm.llama.template import plain_tokens
from backchat.engines.llm.llama.wording import grammar_of, listing, without_braces
from backchat.pipeline.actions import Action
from backchat.pipeline.actions.parts import constants, resolve

LONGEST_LINE = 96
"""In tokens. Of a longer line, the end is read."""
CHAT_HANDICAP = 1.0
"""In logits. Chat is the commonest label in the list, and a small model goes too much by that."""
NAMED_BONUS = 3.0
"""In logits, for an action if the line has a word of its name."""

_WORD = re.compile(r"[A-Za-z][a-z]{2,}")
_LIGHT_WORDS = {"and", "for", "get", "give", "make", "set", "take", "the", "with"}


class IntentPrompt:
    def __init__(self, model: Model, actions: Sequence[Action], room: int) -> None:
        """`opening` has fewer examples if `room` tokens are too few, and is empty if none will do."""
        self._model = model
        self._chat = "chat"
        while any(action.name == self._chat for action in actions):
            self._chat += "_"
        self._names = [action.name for action in actions]
        bos = [model.bos] * model.adds_bos
        openings = (bos + plain_tokens(model, self._examples(actions, each)) for each in (3, 1, 0))
        self.opening = next((tokens for tokens in openings if len(tokens) + LONGEST_LINE <= room), [])

    def asking(self, line: str) -> list[int]:
        words = " ".join(without_braces(line).split())
        return self.opening + plain_tokens(self._model, f" {words}\nIntent:")[-LONGEST_LINE:]

    def leaning(self, line: str) -> Leaning:
        said = {word.lower() for word in _WORD.findall(line)} - _LIGHT_WORDS
        named = [name for name in self._names if said & {word.lower() for word in _WORD.findall(name)}]
        bonuses = {self._chat: -CHAT_HANDICAP} | dict.fromkeys(named, NAMED_BONUS)
        first = {plain_tokens(self._model, f" {label}")[0]: bonus for label, bonus in bonuses.items()}
        return Leaning(first, line.encode(errors="replace"))

    def grammar(self, actions: Sequence[Action], *, required: bool) -> str:
        return grammar_of(actions, " %s ", "%s" if required else f'%s | " {self._chat}\\n"')

    def _examples(self, actions: Sequence[Action], each: int) -> str:
        requests = [_requests(action)[:each] for action in actions]
        rows = [("Hello!", self._chat), ("Who is the king?", self._chat)]
        for turn, line in enumerate(
            ["How is your family?", "Tell me about yourself.", "Thank you, see you later."]
        ):
            rows += [*(examples[turn] for examples in requests if turn < each), (line, self._chat)]
        labels = f"Intents:\n{listing(actions)}\n- {self._chat}: Greetings, questions and small talk.\n\n"
        return labels + "".join(f"Message: {line}\nIntent: {label}\n\n" for line, label in rows) + "Message:"


@dataclass(frozen=True)
class Question:
    """`prompt` is made only when it is needed, so that the first word does not wait for it."""

    prompt: Callable[[], IntentPrompt]
    line: str


def _requests(action: Action) -> list[tuple[str, str]]:
    """Three ways to ask for the action, each with its call."""
    verb = action.name.replace("_", " ").replace("-", " ")
    document = action.schema.document
    task = " ".join(action.description.split()).rstrip(".") or verb
    first, second, third = (
        {key: _example(key, part, document, n) for key, part in document.get("properties", {}).items()}
        for n in range(3)
    )
    lines = [
        (f"{verb} {_said(first)}".strip() + ", please.", first),
        (f"I want {_said(second) or f'to {verb}'}.", second),
        (f"Can you {task[:1].lower()}{task[1:]}? {_said(third)}".strip(), third),
    ]
    return [(line, f"{action.name} {json.dumps(arguments, ensure_ascii=False)}") for line, arguments in lines]


def _said(arguments: dict[str, Any]) -> str:
    """Numbers first, as in "3 stew"."""
    return " ".join(map(str, sorted(arguments.values(), key=lambda value: isinstance(value, str))))


def _example(key: str, schema: Any, document: dict[str, Any], n: int) -> Any:
    """The `n`th plausible value. It is only a hint, since the grammar has the last word."""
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
