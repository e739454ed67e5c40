"""Readers for the values of flags, each with an error that says what would have been right."""

import difflib
import json
import shlex
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ovms_py.repository.config.graph import parse_plugin_config
from ovms_py.repository.paths import is_plain_text


def _suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def one_of(*choices: str) -> Callable[[str], str]:
    spellings = {choice.lower(): choice for choice in choices}

    def read(text: str) -> str:
        if text.lower() not in spellings:
            word = text.upper() if choices[0].isupper() else text
            raise ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}.{_suggestion(word, choices)}")
        return spellings[text.lower()]

    return read


def boolean(text: str) -> bool:
    return one_of("true", "false")({"1": "true", "0": "false"}.get(text, text)) == "true"


def integer(lowest: int, highest: int = 2**32 - 1) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.removeprefix("-").isdecimal() and len(text) < 20 and lowest <= int(text) <= highest):
            raise ArgumentTypeError(f"{text!r} is not a whole number from {lowest} to {highest}.")
        return int(text)

    return read


def _amount(text: str, what: str, highest: float = 2**62) -> float:
    try:
        if 0 <= float(text) <= highest:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not {what}.")


def seconds(text: str) -> float:
    return _amount(text, "a number of seconds, such as 0, 2.5 or 300")


def gigabytes(text: str) -> float:
    return _amount(text, "a number of gigabytes, such as 0.5 or 4")


def probability(text: str) -> float:
    return _amount(text, "a probability from 0 to 1", 1)


def hosts(text: str) -> tuple[str, ...]:
    for host in comma_list(text):
        if "/" in host or "*" in host:
            raise ArgumentTypeError(f"{host!r} is not a host. Give whole names, such as images.example.com, or all.")
    return comma_list(text.lower())


def positive_seconds(text: str) -> float:
    if not seconds(text):
        raise ArgumentTypeError("it must be more than 0.")
    return seconds(text)


def name(text: str) -> str:
    if not is_plain_text(text):
        raise ArgumentTypeError(f"{text!r} is not printable text.")
    return text


def device(text: str) -> str:
    return name(text).upper().replace(" ", "")


def path(text: str) -> Path:
    if not text:
        raise ArgumentTypeError("the path is empty.")
    if "://" in text:
        raise ArgumentTypeError("remote storage is not supported. Copy the files to a local folder.")
    try:
        return Path(text).expanduser()
    except RuntimeError:  # no such user, so the tilde is part of a name
        return Path(text)


def comma_list(text: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in text.split(",") if item.strip())


def words(text: str) -> list[str]:
    try:
        return shlex.split(text.replace("\\", "\\\\"))  # a backslash belongs to a Windows path
    except ValueError as error:
        raise ArgumentTypeError(f"{error}.") from None


def variables(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(given := json.loads(text), dict):
            return given
    example = '{"enable_thinking": false}'
    raise ArgumentTypeError(f"{text} is not a JSON object, such as {example}. Did the shell remove its quotes?")


def version_policy(text: str) -> object:
    """It is judged only for a folder that has versions."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def properties(text: str) -> dict[str, Any]:
    try:
        return parse_plugin_config(text)
    except ValueError as error:
        raise ArgumentTypeError(f"{text} is {error}. Did the shell remove its quotes?") from None
