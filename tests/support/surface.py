"""Describes what users can depend on today, in the notation of tests/test_released.py."""

import enum
import inspect
import re
from dataclasses import MISSING, fields, is_dataclass
from typing import Literal, get_args, get_origin, get_type_hints

import typer.main


def parameters(function):
    """Such as `a b= * c= **`: `=` marks a default, keyword-only ones follow `*`, and `self` is left out."""
    words = ["async"] if inspect.iscoroutinefunction(function) else []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind == parameter.VAR_KEYWORD:
            words.append("**")
        elif parameter.kind == parameter.VAR_POSITIONAL:
            words += ["...", "*"]
        elif name != "self":
            if parameter.kind == parameter.KEYWORD_ONLY and "*" not in words:
                words.append("*")
            words.append(name + ("" if parameter.default is parameter.empty else "="))
    return " ".join(words)


def broken_calls(released, current):
    """Why a call that fitted the `released` parameters might not fit the `current` ones."""

    def names(words):
        return [word.rstrip("=") for word in words if word not in ("async", "*")]

    old, new = released.split(), current.split()
    old_positional, new_positional = (
        [name for name in names(words[: [*words, "*"].index("*")]) if name != "**"] for words in (old, new)
    )
    problems = [f"{name} is gone" for name in names(old) if name not in names(new)]
    problems += [
        f"{word} is now required" for word in new if word.isidentifier() and word not in [*old, "async"]
    ]
    if new_positional[: len(old_positional)] != old_positional:
        problems.append("the positional parameters changed")
    if ("async" in old) != ("async" in new):
        problems.append("whether it must be awaited changed")
    return problems


def attributes(kind):
    """Those of the class, and those that its annotations or its own code give to instances."""
    found = set(dir(kind))
    for base in kind.__mro__:
        if base.__module__.startswith("backchat"):
            found |= {
                *inspect.get_annotations(base),
                *re.findall(r"self\.(\w+)(?::.+?)? = ", inspect.getsource(base)),
            }
    return found


def commands(app):
    """Each command's arguments, as `<1>`, `<2>`, and its flags. A flag that takes a value ends in `=`."""

    def walk(name, command):
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
        flags = [flag + ("" if option.is_flag else "=") for option in options for flag in option.opts]
        yield name, [f"<{number + 1}>" for number in range(len(arguments))] + flags
        for child_name, child in getattr(command, "commands", {}).items():
            yield from walk(f"{name} {child_name}", child)

    return dict(walk("backchat", typer.main.get_command(app)))


def messages(schema, side):
    """The fields of each /v1/npc message that `side` sends. An optional one ends in `=`."""
    definitions = schema["$defs"]
    found = {}
    for reference in definitions[side]["oneOf"]:
        message = definitions[reference["$ref"].rpartition("/")[2]]
        names = [name + ("" if name in message["required"] else "=") for name in message["properties"]]
        found[message["properties"]["type"]["const"]] = [name for name in names if name != "type"]
    return found


def stored(path, annotation):
    """What a recording stores for a value of this type, as (path, name, whether a reader needs it).

    A name is a field's stored name or, in quotes, an allowed value.
    """
    if is_dataclass(annotation):
        hints = get_type_hints(annotation)
        for field in fields(annotation):
            name = field.metadata.get("alias", field.name)
            yield path, name, field.default is MISSING and field.default_factory is MISSING
            yield from stored(f"{path}.{name}", hints[field.name])
    elif get_origin(annotation) is Literal:
        yield from ((path, repr(value), False) for value in get_args(annotation))
    elif isinstance(annotation, enum.EnumType):
        yield from ((path, repr(member.value), False) for member in annotation)
    else:
        for argument in get_args(annotation):
            yield from stored(path, argument)
