"""How a reply looks. Answers and calls go to standard output, and all else to standard error."""

import json
import re
import shutil
import sys
from collections.abc import Sequence
from typing import Any

from prompt_toolkit import print_formatted_text
from prompt_toolkit.formatted_text import FormattedText
from prompt_toolkit.utils import get_cwidth

from ovms_py.cli.terminal import printable

FAINT = "ansibrightblack"

# A line break, or a word with the spaces before it. Chinese and Japanese may break after any character.
_PIECE = re.compile(r"\n|[^\S\n]*(?:[^\s\u3000-\U0010ffff]{1,40}|\S)|[^\S\n]+")
_FENCE = "```"


class ReplyView:
    """Reasoning, the answer and each call begin on a line of their own."""

    def __init__(self) -> None:
        self._is_reasoning = self._is_mid_line = self._has_answered = False
        self._lines = WordWrap()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self._end_line()

    def show(self, reasoning: str, answer: str, calls: Sequence[Any]) -> None:
        if reasoning and not self._is_reasoning:
            self._end_line()
            self._is_reasoning = True
            self._write("Thinking...\n")
        self._write(reasoning)
        if self._is_reasoning and (answer or calls):
            self._end_line()
            self._write("...done thinking.\n\n")
            self._is_reasoning = False
        if answer and not self._has_answered:  # some templates leave the space after "Assistant:" to the model
            answer, self._has_answered = re.sub(r"\A (?=\S)", "", answer), True
        self._write(answer)
        for function in (call["function"] for call in calls):
            self._end_line()
            self._write(f"Call: {function['name']}({json.dumps(function['arguments'], ensure_ascii=False)})\n")

    def _write(self, text: str) -> None:
        if not (text := printable(text.replace("\r", ""))):
            return
        self._is_mid_line = not text.endswith("\n")
        if (sys.stderr if self._is_reasoning else sys.stdout).isatty():
            text = self._lines.feed(text, shutil.get_terminal_size().columns - 1)
        if self._is_reasoning:
            aside(text)
        else:
            print(text, end="", flush=True)

    def _end_line(self) -> None:
        self._write("\n" * self._is_mid_line)


class WordWrap:
    """Breaks streamed prose between its words, by holding the last one back. Code stays as it is, to be copied."""

    def __init__(self) -> None:
        self._line = self._held = ""
        self._is_code = False

    def feed(self, text: str, columns: int) -> str:
        pieces, shown = _PIECE.findall(self._held + text), []
        self._held = "" if pieces[-1] == "\n" else pieces.pop()
        for piece in pieces:
            if piece == "\n":
                self._is_code ^= self._line.lstrip().startswith(_FENCE)
            elif self._may_break_before(piece) and get_cwidth(self._line + piece) > columns:
                piece = "\n" + piece.lstrip()
            self._line = (self._line + piece).rpartition("\n")[2][: columns + 1]
            shown.append(piece)
        return "".join(shown)

    def _may_break_before(self, piece: str) -> bool:
        """Never inside a URL or a path."""
        return bool(self._line.strip()) and not self._is_code and (piece[0].isspace() or piece[0] >= "\u3000")


def aside(text: str) -> None:
    if sys.stderr.isatty():  # prompt_toolkit knows how each of Windows' consoles takes a colour
        print_formatted_text(FormattedText([(FAINT, printable(text))]), end="", file=sys.stderr, flush=True)
    else:
        print(printable(text), end="", file=sys.stderr, flush=True)
