"""A conversation in the terminal. It speaks Ollama's chat, for which the server leaves out turns that no longer fit.

Answers and calls go to standard output, and all else to standard error, so that a pipe gets only the answer.
"""

import asyncio
import json
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from prompt_toolkit import PromptSession, print_formatted_text
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.formatted_text import FormattedText
from prompt_toolkit.output import create_output

from ovms_py.cli.progress_line import spinner
from ovms_py.cli.remote import Remote
from ovms_py.cli.terminal import printable
from ovms_py.cli.verbs.prompts import Message, user_message
from ovms_py.errors import SetupError

_FAINT = "ansibrightblack"
_QUOTES = '"""'
_COMMANDS = {
    "/clear": "forget the conversation",
    "/set system TEXT": "give the model instructions",
    "/set think": "turn reasoning on; nothink turns it off",
    "/set verbose": "show each reply's speed; quiet hides it",
    "/help": "show this",
    "/bye": "leave, as Ctrl-D does",
}
_HELP = """
Ctrl-C stops a reply. The up arrow brings back what you typed.
Put \"\"\" before and after a message of several lines.
To show the model an image, type its path or drop the file here.
"""
_SETTINGS = {"think": ("think", True), "nothink": ("think", False), "verbose": ("is_verbose", True)}
_SETTINGS["quiet"] = ("is_verbose", False)


@dataclass
class Chat:
    server: Remote
    model: str
    takes_images: bool = False
    system: str | None = None
    tools: Sequence[Any] = ()
    think: bool | None = None
    shows_reasoning: bool = True
    is_verbose: bool = False
    messages: list[Message] = field(default_factory=list)

    def load(self) -> None:
        async def wait() -> None:
            async for _ in self.server.stream("/api/chat", {"model": self.model}):
                pass

        with spinner(f"Loading {self.model}"):
            asyncio.run(wait())

    def message(self, typed: str) -> Message:
        return user_message(typed, self.model, takes_images=self.takes_images)

    def send(self, *messages: Message) -> Message:
        """Shows the reply as it comes. What came before a Ctrl-C stays in the conversation; a failed turn does not."""
        reply: Message = {"role": "assistant", "content": "", "thinking": "", "tool_calls": []}
        try:
            asyncio.run(self._stream([*self.messages, *messages], reply))
        except KeyboardInterrupt:
            if reply["content"].strip():
                self.messages += [*messages, reply | {"tool_calls": []}]
            raise
        self.messages += [*messages, reply]
        return reply

    async def _stream(self, messages: list[Message], reply: Message) -> None:
        system = [{"role": "system", "content": self.system}] if self.system else []
        body = {"model": self.model, "messages": system + messages, "tools": self.tools, "think": self.think}
        view, line = _ReplyView(), dict[str, Any]()
        with ExitStack() as waiting, view:
            waiting.enter_context(spinner(""))
            async for line in self.server.stream("/api/chat", body):
                if "error" in line:
                    raise SetupError(printable(str(line["error"])))
                content, thinking, calls = map(line["message"].get, ("content", "thinking", "tool_calls"))
                for name, part in (("content", content), ("thinking", thinking), ("tool_calls", calls)):
                    reply[name] += part or type(reply[name])()
                thinking = thinking if self.shows_reasoning else None
                if content or thinking or calls:
                    waiting.close()
                    view.show(thinking or "", content or "", calls or [])
        if not line.get("done"):
            raise SetupError("The server broke off the reply.")
        if line["done_reason"] == "length":
            _aside("The reply was cut short: it reached a limit, or only repeated itself.\n")
        if self.is_verbose:
            _aside(_speed(line))


class _ReplyView:
    """Reasoning, the answer and each call begin on a line of their own."""

    def __init__(self) -> None:
        self._is_reasoning = self._is_mid_line = False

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
        self._write(answer)
        for function in (call["function"] for call in calls):
            self._end_line()
            self._write(f"Call: {function['name']}({json.dumps(function['arguments'], ensure_ascii=False)})\n")

    def _write(self, text: str) -> None:
        if text := text.replace("\r", ""):
            (_aside if self._is_reasoning else _answer)(text)
            self._is_mid_line = not text.endswith("\n")

    def _end_line(self) -> None:
        self._write("\n" * self._is_mid_line)


def converse(chat: Chat) -> None:
    """Until the person leaves. What they type is kept only in memory."""
    completer = WordCompleter([name.removesuffix("TEXT") for name in _COMMANDS], sentence=True)
    session = PromptSession[str](
        completer=completer,
        complete_while_typing=False,
        reserve_space_for_menu=0,
        output=create_output(always_prefer_tty=True),
    )

    def ask(label: str, hint: str = "") -> str:
        return session.prompt(printable(label), placeholder=FormattedText([(_FAINT, hint)]))

    while True:
        try:
            try:
                text = _read_message(ask)
            except KeyboardInterrupt:
                _aside("Ctrl-D or /bye leaves the chat.\n")
                continue
            if _is_command(text):
                _obey(chat, text)
            elif text.strip():
                _take_turn(chat, chat.message(text), ask)
        except EOFError:
            return
        except KeyboardInterrupt:
            _aside("Stopped.\n\n")
        except SetupError as error:
            print(printable(str(error)), end="\n\n", file=sys.stderr)


def _read_message(ask: Callable[..., str]) -> str:
    text = ask(">>> ", "Send a message (/? for help)")
    if not text.startswith(_QUOTES):
        return text
    text = text.removeprefix(_QUOTES)
    while not text.rstrip().endswith(_QUOTES):
        text += "\n" + ask("... ", f"{_QUOTES} ends the message")
    return text.rstrip().removesuffix(_QUOTES).strip("\n")


def _take_turn(chat: Chat, message: Message, ask: Callable[..., str]) -> None:
    """No tool is run: the person types each result."""
    reply = chat.send(message)
    while calls := reply["tool_calls"]:
        try:
            results = [_result(call, ask) for call in calls]
            reply = chat.send(*results)
        finally:
            if chat.messages[-1]["tool_calls"] is calls:  # a call without its result would spoil the next turn
                chat.messages[-1]["tool_calls"] = []
    _aside("\n")


def _result(call: Any, ask: Callable[..., str]) -> Message:
    name = call["function"]["name"]
    content = ask(f"{name} returns: ", "type its result")
    return {"role": "tool", "content": content, "tool_name": name, "tool_call_id": call.get("id", "")}


def _is_command(text: str) -> bool:
    """A path, or a comment in a piece of code, starts with a slash too."""
    first = text.split(maxsplit=1)[0] if text.strip() else ""
    return first == "/?" or (first.startswith("/") and first[1:].isalpha())


def _obey(chat: Chat, text: str) -> None:
    match text.split(maxsplit=2):
        case ["/bye" | "/exit" | "/quit", *_]:
            raise EOFError
        case ["/clear"]:
            chat.messages.clear()
            _aside("The conversation is forgotten.\n")
        case ["/set", "system", *instructions]:
            chat.system = "".join(instructions)
            _aside("Set.\n")
        case ["/set", word] if word in _SETTINGS:
            setattr(chat, *_SETTINGS[word])
            _aside("Set.\n")
        case ["/?" | "/help", *_]:
            print(*(f"  {name:<18}{does}" for name, does in _COMMANDS.items()), _HELP, sep="\n", file=sys.stderr)
        case _:
            raise SetupError(f"{text.strip()[:40]} is not a command. /? lists them.")


def _speed(last: dict[str, Any]) -> str:
    reading, writing = last["prompt_eval_duration"] / 1e9, max(last["eval_duration"], 1) / 1e9
    return (
        f"{last['prompt_eval_count']} tokens read in {reading:.1f} s, "
        f"{last['eval_count']} written at {last['eval_count'] / writing:.1f} a second\n"
    )


def _answer(text: str) -> None:
    print(printable(text), end="", flush=True)


def _aside(text: str) -> None:
    if sys.stderr.isatty():  # prompt_toolkit knows how each of Windows' consoles takes a colour
        print_formatted_text(FormattedText([(_FAINT, printable(text))]), end="", file=sys.stderr, flush=True)
    else:
        print(printable(text), end="", file=sys.stderr, flush=True)
