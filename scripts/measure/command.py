"""What the two commands share."""

import json
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from scripts.measure import MeasureError


def run(main: Callable[[Sequence[str]], int]) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped too
    try:
        sys.exit(main(sys.argv[1:]))
    except MeasureError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def json_object(text: str) -> dict[str, object]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(text)
    return value
