"""The word-level edit distance between a transcript and its reference."""

import regex

_WORD = regex.compile(r"[\p{L}\p{M}\p{N}']+")


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.casefold().replace("’", "'"))


def word_errors(expected: str, heard: str) -> int:
    """Count the substituted, deleted and inserted words."""
    others = words_of(heard)
    row = list(range(len(others) + 1))
    for count, word in enumerate(words_of(expected), 1):
        above, row = row, [count]
        for index, other in enumerate(others):
            row.append(min(above[index] + (word != other), above[index + 1] + 1, row[index] + 1))
    return row[-1]
