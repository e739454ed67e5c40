"""What every command's `main` shares: its arguments, its errors and its exit."""

import argparse
import json
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn


class ScriptError(Exception):
    """A run cannot go on. The message is for the person who started it."""


def run(main: Callable[[Sequence[str]], int]) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    try:
        sys.exit(main(sys.argv[1:]))
    except ScriptError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def argument_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    formatter = argparse.RawDescriptionHelpFormatter
    return argparse.ArgumentParser(f"scripts/{command}", description=description, formatter_class=formatter)


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def json_object(text: str) -> dict[str, object]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(text)
    return value
