"""The file of --warm_prompts: bodies of chat requests, as one JSON object, a list of them, or JSON lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from ovms_py.api.http.body import parse
from ovms_py.api.openai.chat import ChatRequest
from ovms_py.errors import RequestError, SetupError
from ovms_py.model_files.text import read_text
from ovms_py.serving.model import KnownPrompt
from ovms_py.text import preamble

_VALUE_START = re.compile(r"\S")


def read_warm_prompts(path: Path) -> list[tuple[str, KnownPrompt]]:
    """Each with the name of its model. Raises SetupError."""
    prompts = []
    for origin, value in _bodies(path):
        try:
            body = parse(json.dumps(value).encode(), ChatRequest)
            prompt = preamble.named(body.translate(), origin)
        except RequestError as error:
            raise SetupError(f"{origin}: this is not a valid chat request. {error.message}") from None
        if prompt is None:
            raise SetupError(
                f"{origin}: there is nothing to warm. Give it tools, or a message of text before the user's last."
            )
        prompts.append((body.model, prompt))
    if not prompts:
        raise SetupError(f"{path} holds no request. Put the body of a chat request there, or one on each line.")
    return prompts


def _bodies(path: Path) -> Iterator[tuple[str, object]]:
    """Each with its place, for messages."""
    text, end = read_text(path), 0
    while start := _VALUE_START.search(text, end):
        line = text.count("\n", 0, start.start()) + 1
        try:
            value, end = json.JSONDecoder(strict=False).raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise SetupError(f"{path}:{error.lineno}: this is not valid JSON: {error.msg}.") from None
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{path}:{line}: this JSON cannot be used: {error}.") from None
        if isinstance(value, list):
            yield from ((f"{path}:{line}, request {number}", each) for number, each in enumerate(value, 1))
        else:
            yield f"{path}:{line}", value
