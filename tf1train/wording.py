"""Parts of messages."""

import difflib
from typing import Iterable, Sequence


def did_you_mean(word: str, choices: Iterable[str], prefix: str = "") -> str:
    close = difflib.get_close_matches(word, list(choices), n=1)
    return f"Did you mean {prefix}{close[0]}? " if close else ""


def first_few(items: Sequence[str], most: int = 10, separator: str = "\n") -> str:
    rest = [f"and {len(items) - most:,} more"] if len(items) > most else []
    return separator.join([*items[:most], *rest])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
