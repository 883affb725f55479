"""Reads flags the way the old trainers did: `_` or `-`, `=` or a space, and every spelling of a boolean."""

import math
import shutil
import textwrap
from dataclasses import dataclass
from typing import Any, Dict, Iterable, List, Mapping, Optional, Sequence, Tuple

from tf1train.errors import UsageError
from tf1train.recipes.recipe import Flag
from tf1train.storage.yaml_nodes import BOOLEANS
from tf1train.wording import did_you_mean

_EXPECTED = {int: "a whole number", float: "a number", bool: "true or false"}


@dataclass(frozen=True)
class Given:
    """One flag as the user wrote it. A flag's type is not known until `--model` is."""

    name: str
    text: Optional[str]
    place: str = ""  # Such as "job.yaml, line 3: ".


def normal_name(name: str) -> str:
    return name.strip().lstrip("-").replace("-", "_").lower()


def split_arguments(arguments: Sequence[str], switches: Iterable[str] = ()) -> Tuple[List[Given], List[str]]:
    """Returns the flags and the other words. `switches` take the next word only if it is true or false."""
    given: List[Given] = []
    words: List[str] = []
    pending = list(arguments)
    while pending:
        word = pending.pop(0)
        if word == "--":
            return given, words + pending
        if not word.startswith("--"):
            words.append(word)
            continue
        name, equals, text = word.partition("=")
        name = normal_name(name)
        if equals:
            given.append(Given(name, text))
        elif (
            pending
            and not pending[0].startswith("--")
            and (name not in switches or pending[0].lower() in ("true", "false"))
        ):
            given.append(Given(name, pending.pop(0)))
        else:
            given.append(Given(name, None))
    return given, words


def type_of(flag: Flag) -> type:
    return flag.type or (str if flag.default is None else type(flag.default))


def read_values(
    given: Sequence[Given], flags: Sequence[Flag], aliases: Mapping[str, str], command: str
) -> Dict[str, Any]:
    """Only the values that were given. The last one wins, except that lists add up."""
    by_name = {flag.name: flag for flag in flags}
    by_name.update({alias: by_name[name] for alias, name in aliases.items() if name in by_name})
    values: Dict[str, Any] = {}
    for each in given:
        negated = by_name.get(each.name[2:].lstrip("_")) if each.name.startswith("no") else None
        if each.name not in by_name and negated and type_of(negated) is bool and each.text is None:
            values[negated.name] = False
        elif each.name not in by_name:
            raise UsageError(
                f"{each.place}there is no flag --{each.name}",
                did_you_mean(each.name, by_name, prefix="--") + f"`{command} --help` lists them.",
            )
        else:
            flag = by_name[each.name]
            value = _convert(each, flag)
            values[flag.name] = values.get(flag.name, []) + value if type_of(flag) is list else value
    return values


def _convert(given: Given, flag: Flag) -> Any:
    kind = type_of(flag)
    if given.text is None:
        if kind is bool:
            return True
        raise UsageError(f"{given.place}--{given.name} needs a value", f"It is {flag.help}.")
    text = given.text.strip()
    try:
        if flag.choices:
            return {choice.lower(): choice for choice in flag.choices}[text.lower()]
        if kind is list:
            return [part.strip() for part in text.split(",") if part.strip()]
        if kind is bool:
            return BOOLEANS[text.lower()]
        return _number(text, kind) if kind in (int, float) else given.text
    except (KeyError, ValueError):
        expected = " or ".join(flag.choices) or _EXPECTED[kind]
        raise UsageError(f"{given.place}--{given.name} must be {expected}, not {given.text!r}") from None


def _number(text: str, kind: type) -> Any:
    value = float(text)  # So that 1e5 steps are fine.
    if not math.isfinite(value) or (kind is int and not value.is_integer()):
        raise ValueError(text)
    return kind(value)


def describe_flags(flags: Sequence[Flag], defaults: Mapping[str, Any]) -> str:
    width = min(shutil.get_terminal_size().columns, 120)
    lines = []
    for flag in flags:
        default = defaults.get(flag.name, flag.default)
        shown = ",".join(default) if isinstance(default, list) else default
        notes = [
            flag.help,
            f"[{'|'.join(flag.choices)}]" if flag.choices else "",
            f"(default: {shown})" if shown else "",
        ]
        first = f"  --{flag.name} ".ljust(30)
        lines += textwrap.wrap(" ".join(filter(None, notes)), width, initial_indent=first, subsequent_indent=" " * 30)
    return "\n".join(lines)
