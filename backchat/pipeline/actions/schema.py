"""The JSON Schema of an action's parameters: whether it is sound, and whether arguments fit it."""

import json
import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

import regex
from jsonschema import Draft7Validator, Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from backchat.errors import InputError
from backchat.pipeline.actions.grammar import Grammar
from backchat.pipeline.actions.parts import resolve, walk

MAX_DEPTH = 24
"""JSON objects and arrays inside one another. An object's property lies two below it."""
PATTERN_SECONDS = 0.02

_REFUSED = {
    *("not", "if", "dependencies", "dependentRequired", "dependentSchemas", "patternProperties", "contains"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$id", "$schema"),
}


def _match_in_time(validator: Any, pattern: str, instance: Any, _: Any) -> Iterator[ValidationError]:
    try:
        if isinstance(instance, str) and not regex.search(pattern, instance, timeout=PATTERN_SECONDS):
            yield ValidationError(f"{instance!r} does not match {pattern!r}")
    except (TimeoutError, regex.error):
        yield ValidationError(f"{instance!r} could not be matched against {pattern!r}")


_Validator = validators.extend(Draft202012Validator, {"pattern": _match_in_time})  # type: ignore[no-untyped-call]


def _metaschema() -> Draft7Validator:
    """Draft 2020-12's own is ten times slower, and of what is honoured only these keywords differ."""
    draft = {key: value for key, value in Draft7Validator.META_SCHEMA.items() if not key.startswith("$")}
    newer = {
        "$defs": draft["properties"]["definitions"],
        "items": {"$ref": "#"},
        "prefixItems": {"$ref": "#/definitions/schemaArray"},
        "enum": {"type": "array"},
    }
    return Draft7Validator(draft | {"properties": draft["properties"] | newer}, registry=Registry())


_METASCHEMA = _metaschema()


class Schema:
    def __init__(self, document: Any) -> None:
        if not isinstance(document, dict) or document.get("type", "object") != "object":
            raise InputError('its parameters must be a JSON Schema with "type": "object"')
        # Always read as draft 2020-12, and with no address that a reference could be resolved against.
        self.document = {key: value for key, value in document.items() if key not in ("$schema", "$id")}
        self.document["type"] = "object"
        if error := next(_METASCHEMA.iter_errors(self.document), None):
            raise InputError(f"its parameters are not valid JSON Schema: {_explain(best_match([error]))}")
        for part in walk(self.document):
            if refused := _REFUSED & part.keys():
                raise InputError(f"the keyword {min(refused)} is not supported")
            if "$ref" in part:
                resolve(self.document, part["$ref"])
        # An empty registry fetches nothing.
        self._validator = _Validator(self.document, registry=Registry())
        grammar = Grammar(
            self.document, lambda part, value: self._validator.evolve(schema=part).is_valid(value)
        )
        self.root, self.rules = grammar.root, grammar.rules
        self.values, self.expansion = grammar.values, grammar.expansion

    def checked(self, arguments: str, *, dropping_repeats: bool = False) -> str:
        """`arguments` as compact JSON, or a `ValueError` that says why they do not fit."""
        try:
            value = _load(arguments)
            while dropping_repeats and _drop_repeats(self._validator.iter_errors(value)):
                pass
            if error := best_match(self._validator.iter_errors(value)):
                raise ValueError(_explain(error))
        except (RecursionError, OverflowError):
            raise ValueError("they are too large to check") from None
        return json.dumps(value, ensure_ascii=False).encode(errors="replace").decode()


@lru_cache(maxsize=256)
def read_schema(text: str) -> Schema:
    """Characters tend to share their actions, so each schema is read once."""
    return Schema(_load(text))


def parts_of(document: Any) -> int:
    """The objects and arrays in a JSON value. It refuses one too deep for the code that recurses."""
    count, level = 0, [document]
    for _ in range(MAX_DEPTH + 1):
        level = [part for part in level if isinstance(part, dict | list | tuple)]
        if not level:
            return count
        count += len(level)
        level = [inner for part in level for inner in (part.values() if isinstance(part, dict) else part)]
    raise InputError(f"its parameters are nested more than {MAX_DEPTH} levels deep")


def _load(text: str) -> Any:
    return json.loads(text, parse_float=_number, parse_constant=_number)


def _number(text: str) -> float:
    """Godot writes every integer as a float."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _explain(error: ValidationError) -> str:
    """A message begins with the value, which may be long, and ends with what is wrong with it."""
    message = error.message if len(error.message) < 240 else f"{error.message[:60]}...{error.message[-180:]}"
    return f"at {error.json_path[:100]}, {message}"


def _drop_repeats(errors: Iterable[ValidationError]) -> bool:
    """Mends one array in place. A grammar cannot keep items from repeating."""
    for error in errors:
        if error.validator == "uniqueItems" and isinstance(items := error.instance, list):
            items[:] = [item for index, item in enumerate(items) if item not in items[:index]]
            return True
        if _drop_repeats(error.context or ()):
            return True
    return False
