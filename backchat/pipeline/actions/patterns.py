"""Grammar rules (GBNF) for the JSON strings that match a regular expression."""

import importlib
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from backchat.errors import InputError

# The standard library's own reading of a pattern. It has no public name, but many libraries rely on it.
_parser = importlib.import_module("re._parser")

LONGEST_PATTERN = 512
MAX_REPEATS = 256

_ASCII = frozenset(map(chr, range(32, 127)))
_CATEGORIES = {
    f"CATEGORY_{negation}{name}": frozenset(filter(re.compile(rf"\{sign}").match, _ASCII))
    for name in ("DIGIT", "WORD", "SPACE")
    for negation, sign in (("", name[0].lower()), ("NOT_", name[0]))
}
_SINGLE = ("LITERAL", "NOT_LITERAL", "ANY", "IN")
_REPEATS = ("MAX_REPEAT", "MIN_REPEAT")
_ESCAPED = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t"}

Node = tuple[Any, Any]
"""An operation and its argument, as the parser gives them."""
Name = Callable[[str], str]
"""Makes a rule of an expression, and returns its name."""


class Unwritable(InputError):
    """No grammar can keep to this part of a schema. Another choice in the schema may do instead."""


def literal(text: str) -> str:
    return '"' + re.sub(r'["\\\x00-\x1f]', lambda match: f"\\x{ord(match[0]):02x}", text) + '"'


def repeated(rule: str, least: int, most: int | None, longest: int = MAX_REPEATS) -> str:
    """llama.cpp spells out every repeat, and ignores an upper bound that it finds too high."""
    if least > longest or (most is not None and least > most):
        raise Unwritable(f"a least length of {least} is above the greatest, or above {longest}")
    return f"{rule}{{{least},{'' if most is None else min(most, longest)}}}"


def pattern_rule(pattern: str, shortest: int, longest: int | None, name: Name) -> str:
    """The inside of the string, without its quotes."""
    if len(pattern) > LONGEST_PATTERN:
        raise InputError(f"a pattern may be {LONGEST_PATTERN} characters long, but one is {len(pattern)}")
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = _parser.parse(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"{pattern!r} is not a pattern that Python can read: {error}") from None
    _refuse_backtracking(list(parsed), pattern)
    if parsed.state.flags & ~re.UNICODE:
        raise Unwritable(f"the flags in the pattern {pattern!r} are not supported")
    if not any(str(operation) == "AT" and "END" in str(where) for operation, where in _all_in(list(parsed))):
        parsed.append(_parser.parse(".*")[0])  # anything may follow a match
    try:
        return _sequence(_within(parsed, shortest, longest), name, first=True, last=True)
    except Unwritable as error:
        raise Unwritable(f"in the pattern {pattern!r}, {error}") from None


def _branches(node: Node) -> list[list[Node]]:
    operation, argument = str(node[0]), node[1]
    if operation == "BRANCH":
        return [list(branch) for branch in argument[1]]
    return [list(argument[-1])] if operation in ("SUBPATTERN", *_REPEATS) else []


def _all_in(nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for branch in _branches(node):
            yield from _all_in(branch)


def _refuse_backtracking(nodes: list[Node], pattern: str) -> None:
    """A repeated group with choices inside is safe if a separator shows where each round begins or ends."""
    for operation, argument in _all_in(nodes):
        if str(operation) in _REPEATS and argument[1] > 1:
            inside = list(_all_in(list(argument[2])))
            varies = any(
                str(op) == "BRANCH" or (str(op) in _REPEATS and arg[0] != arg[1]) for op, arg in inside
            )
            if varies and not _has_separator(list(argument[2])):
                raise InputError(
                    f"the pattern {pattern!r} could hang validation: it repeats a repeat or a choice"
                )


def _has_separator(nodes: list[Node]) -> bool:
    while len(nodes) == 1 and str(nodes[0][0]) == "SUBPATTERN":
        [nodes] = _branches(nodes[0])
    return any(
        str(edge[0]) == "LITERAL"
        and not any(chr(edge[1]) in _characters(node) for node in _all_in(rest) if str(node[0]) in _SINGLE)
        for edge, rest in ((nodes[0], nodes[1:]), (nodes[-1], nodes[:-1]))
    )


def _within(parsed: Any, shortest: int, longest: int | None) -> list[Node]:
    """The pattern's nodes, with its last repeated character held to what the lengths leave for it."""

    def fits(nodes: list[Node]) -> bool:
        least, most = _parser.SubPattern(parsed.state, nodes).getwidth()
        return bool(least >= shortest and (longest is None or most <= longest))

    if fits(nodes := list(parsed)):
        return nodes
    for index, (operation, argument) in reversed(list(enumerate(nodes))):
        if str(operation) in _REPEATS and argument[2].getwidth() == (1, 1):
            before, after = nodes[:index], nodes[index + 1 :]
            least, most = _parser.SubPattern(parsed.state, before + after).getwidth()
            low = max(argument[0], shortest - least)
            high = argument[1] if longest is None else min(argument[1], longest - most)
            if low <= high:
                return [*before, (operation, (low, high, argument[2])), *after]
    raise Unwritable("minLength and maxLength cannot be kept too: put the lengths in the pattern")


def _characters(node: Node) -> frozenset[str]:
    """Some of those that match: negated classes and the dot give only ASCII."""
    match str(node[0]), node[1]:
        case "LITERAL", code:
            return frozenset(chr(code))
        case "NOT_LITERAL", code:
            return _ASCII - {chr(code)}
        case "RANGE", (first, last):
            return frozenset(map(chr, range(first, min(last, first + MAX_REPEATS) + 1)))
        case "CATEGORY", category:
            return _CATEGORIES[str(category)]
        case "IN", members:
            listed = frozenset[str]().union(*(_characters(m) for m in members if str(m[0]) != "NEGATE"))
            return _ASCII - listed if str(members[0][0]) == "NEGATE" else listed
        case _:
            return _ASCII


def _one_of(characters: frozenset[str]) -> str:
    plain = sorted(ord(c) for c in characters if c.isprintable() and c not in _ESCAPED)
    rules = ["[" + "".join(f"\\U{code:08x}" for code in plain) + "]"] if plain else []
    rules += [literal(escape) for character, escape in _ESCAPED.items() if character in characters]
    if not rules:
        raise Unwritable("a class holds no printable character")
    return " | ".join(rules)


def _sequence(nodes: list[Node], name: Name, *, first: bool, last: bool) -> str:
    """`first` and `last` say whether nothing can come before and after, which is where anchors may be."""
    rules = []
    for index, node in enumerate(nodes):
        operation, argument = str(node[0]), node[1]
        opens, closes = first and index == 0, last and index == len(nodes) - 1
        if operation in _SINGLE:
            rules.append(name(_one_of(_characters(node))))
        elif operation in _REPEATS:
            inner = name(_sequence(list(argument[2]), name, first=False, last=False))
            most = None if argument[1] == _parser.MAXREPEAT else argument[1]
            if argument[2].getwidth()[1]:
                rules.append(repeated(inner, argument[0], most))
        elif operation == "BRANCH" or (operation == "SUBPATTERN" and not any(argument[1:3])):
            choices = (_sequence(branch, name, first=opens, last=closes) for branch in _branches(node))
            rules.append(name(" | ".join(choices)))
        elif not (
            operation == "AT"
            and ((opens and "BEGIN" in str(argument)) or (closes and "END" in str(argument)))
        ):
            raise Unwritable("look-arounds, back-references, flags and inner anchors are not supported")
    return " ".join(rules) or '""'
