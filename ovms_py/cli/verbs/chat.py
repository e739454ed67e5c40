"""A conversation in the terminal. It speaks Ollama's chat, for which the server leaves out turns that no longer fit."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.formatted_text import FormattedText
from prompt_toolkit.output import create_output

from ovms_py.cli.progress_line import spinner
from ovms_py.cli.remote import Remote
from ovms_py.cli.terminal import printable
from ovms_py.cli.verbs.display import FAINT, ReplyView, aside
from ovms_py.cli.verbs.prompts import Message, user_message
from ovms_py.errors import SetupError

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
        view, line = ReplyView(), dict[str, Any]()
        with ExitStack() as waiting, view:
            waiting.enter_context(spinner(""))
            async for line in self.server.stream("/api/chat", body):
                if "error" in line:
                    raise SetupError(printable(str(line["error"])))
                part = {"thinking": "", "tool_calls": []} | line["message"]
                for name in ("thinking", "content", "tool_calls"):
                    reply[name] += part[name]
                shown = part["thinking"] if self.shows_reasoning else "", part["content"], part["tool_calls"]
                if any(shown):
                    waiting.close()
                    view.show(*shown)
        if not line.get("done"):
            raise SetupError("The server broke off the reply.")
        if line["done_reason"] == "length":
            aside("The reply was cut short: it reached a limit, or only repeated itself.\n")
        if self.is_verbose:
            aside(_speed(line))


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
        return session.prompt(printable(label), placeholder=FormattedText([(FAINT, hint)]))

    while True:
        try:
            try:
                text = _read_message(ask)
            except KeyboardInterrupt:
                aside("Ctrl-D or /bye leaves the chat.\n")
                continue
            if _is_command(text):
                _obey(chat, text)
            elif text.strip():
                _take_turn(chat, chat.message(text), ask)
        except EOFError:
            return
        except KeyboardInterrupt:
            aside("Stopped.\n\n")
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
    aside("\n")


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
            aside("The conversation is forgotten.\n")
        case ["/set", "system", *instructions]:
            chat.system = "".join(instructions)
            aside("Set.\n")
        case ["/set", "think" | "nothink" as word]:
            chat.think = word == "think"
            aside("Set.\n")
        case ["/set", "verbose" | "quiet" as word]:
            chat.is_verbose = word == "verbose"
            aside("Set.\n")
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
