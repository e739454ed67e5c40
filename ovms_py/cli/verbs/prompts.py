"""What a person gives `run`: words, piped text, images by their paths, and tools."""

import base64
import json
import locale
import logging
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import Any, cast

from ovms_py.api import limits
from ovms_py.errors import SetupError
from ovms_py.model_files.text import encoding_of, read_text
from ovms_py.progress import human_size

logger = logging.getLogger(__name__)

Message = dict[str, Any]  # as Ollama's chat takes it

NO_PROMPT = "There is no prompt, and no terminal to chat in. Give the prompt after the model's name."

_SUFFIX = r"\.(?:png|jpe?g|webp|gif|bmp|avif|tiff?|heic)"
# A terminal writes the path of a dropped file in quotes, or with a backslash before each space.
_IMAGE_PATH = re.compile(
    rf"""(?:& )?(?<!\w)(["'])(?P<quoted>(?:(?!\1).){{1,1024}}{_SUFFIX})\1"""
    rf"""|(?<!\S)(?P<bare>(?:\\ |\S){{1,1024}}?{_SUFFIX})(?=[.,;:!?)]*(?:\s|$))""",
    re.IGNORECASE,
)
_EXPLICIT_PATH = re.compile(r"(\.{0,2}|~|[A-Za-z]:)[/\\]")
_LARGEST_IMAGE = limits.IMAGE_BYTES * 3 // 4  # before base64


def is_piped() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


def require_input() -> None:
    """Without a prompt. It takes nothing from a pipe, which may hold text or a recording."""
    if sys.stdin is None or (is_piped() and not cast(BufferedReader, sys.stdin.buffer).peek(1)):
        raise SetupError(NO_PROMPT)


def piped_text() -> str:
    """Empty if the input is a terminal."""
    if not is_piped():
        return ""
    data = sys.stdin.buffer.read(limits.BODY_BYTES + 1)
    if len(data) > limits.BODY_BYTES:
        raise SetupError(f"The piped input is longer than {human_size(limits.BODY_BYTES)}. Give a part of it.")
    for encoding in (encoding_of(data), locale.getencoding()):  # Windows' own programs write its code page
        with suppress(UnicodeDecodeError):
            if "\0" not in (text := data.decode(encoding)):
                return text.replace("\r\n", "\n").strip("\n")
    raise SetupError("The piped input is not text in UTF-8. For an image, put its path in the prompt.")


def typed_text(words: Sequence[str]) -> str:
    """The shell took the quotes off a path with spaces, so it gets them back."""
    return " ".join(f'"{word}"' if re.search(r"\s", word) and _is_image_file(word) else word for word in words)


def user_message(text: str, model: str, *, takes_images: bool) -> Message:
    """Each image whose path is in the text takes that path's place."""
    images: list[str] = []

    def attach(match: re.Match[str]) -> str:
        written = match["quoted"] or match["bare"]
        path = next(filter(_is_image_file, (written, re.sub(r"\\(\W)", r"\1", written))), None)
        if path and takes_images:
            images.append(_encoded(Path(path).expanduser()))
            logger.warning("Added the image %s", path)
            return ""
        if path:
            logger.warning("%s takes only text, so it does not see the image %s", model, path)
        elif takes_images and _EXPLICIT_PATH.match(written):
            raise SetupError(f"There is no image at {written}.")
        elif takes_images:
            logger.warning("There is no file %s here, so that is sent as text", written)
        return match[0]

    text = _IMAGE_PATH.sub(attach, text)
    return {"role": "user", "content": text.strip(), "images": images} if images else {"role": "user", "content": text}


def read_tools(path: Path) -> list[Any]:
    """A list as a request has it, a whole request, or one tool. A tool may lack its `function` wrapper."""
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} is not valid JSON: {error}.") from None
    tools = content.get("tools", [content]) if isinstance(content, dict) else content
    if isinstance(tools, list) and all(isinstance(tool, dict) and tool.keys() & {"function", "name"} for tool in tools):
        return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    raise SetupError(f'{path} must hold a list of tools, such as [{{"name": "get_time", "parameters": {{...}}}}].')


def _is_image_file(written: str) -> bool:
    is_named_so = re.search(f"{_SUFFIX}$", written, re.IGNORECASE)
    return bool(is_named_so) and os.path.isfile(os.path.expanduser(written))  # noqa: PTH111, PTH113 (Path's raise)


def _encoded(path: Path) -> str:
    try:
        if path.stat().st_size > _LARGEST_IMAGE:
            raise SetupError(f"{path} is larger than {human_size(_LARGEST_IMAGE)}. Save a smaller copy.")
        return base64.b64encode(path.read_bytes()).decode()
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
