"""Reshape a conversation to what one template accepts, and no further."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from io_processing.conversation import SYSTEM_ROLES, Conversation, JsonObject, Message, Tool, ToolCall
from io_processing.prompt.history import merge, paragraphs
from io_processing.prompt.images import MARK, as_parts
from io_processing.prompt.template import ChatTemplate
from io_processing.prompt.tool_prompt import TAGGED_ARRAY, WORDS, instructions
from io_processing.syntaxes.base import Syntax
from io_processing.syntaxes.channels import Channels


@dataclass(frozen=True)
class Habits:
    """What a template takes. The defaults ask least of it: user and assistant turns of plain text, alternating."""

    content_as_parts: bool = False
    images_as_parts: bool = False
    no_tools_as_list: bool = False
    empty_turns: bool = False
    repeated_roles: bool = False
    system_role: bool = False
    late_system: bool = False
    developer_role: bool = False
    any_first_turn: bool = False
    tools: bool = False
    calls: bool = False
    arguments_as_text: bool = False
    null_content: bool = False
    calls_beside_preamble: bool = False
    results: bool = False
    stray_results: bool = False
    user_after_result: bool = False
    parallel_calls: bool = False
    any_call_id: bool = False
    reasoning_field: str = "reasoning_content"
    reasoning_required: bool = False
    reasoning_beside_preamble: bool = False

    def without_tool_support(self) -> "Habits":
        return replace(self, tools=False, calls=False, results=False)


def render(
    template: ChatTemplate, habits: Habits, conversation: Conversation, syntax: Syntax | Channels = TAGGED_ARRAY
) -> str:
    """The text for a conversation whose history is mended. Calls that the template cannot write are in `syntax`."""
    messages = list(_place_system_text(conversation.messages, habits))
    tools = [_tool_object(tool) for tool in conversation.tools if not tool.deferred]
    if tools and not habits.tools:
        system = messages.pop(0) if messages and messages[0].role in SYSTEM_ROLES else Message("system")
        messages.insert(0, replace(system, content=instructions(system.content, tools, syntax)))
        tools = []
    if not habits.system_role and messages and messages[0].role == "system":
        messages[0] = replace(messages[0], role="user")
    if habits.calls and not habits.parallel_calls:
        messages = list(_one_call_a_turn(messages))
    messages = _take_turns(list(_spell_out_tool_use(messages, habits, syntax)), habits)
    return template.render(
        [_message_object(message, habits) for message in messages],
        tools or ([] if habits.no_tools_as_list else None),
        conversation.template_variables,
    )


def _place_system_text(messages: Sequence[Message], habits: Habits) -> Iterator[Message]:
    """A late system message that the template cannot take stays where it is, as user text: the prefix stays cached."""
    if not habits.developer_role:
        messages = [replace(message, role="system") if message.role == "developer" else message for message in messages]
    if habits.late_system:
        yield from messages
        return
    for place, (is_system, run) in enumerate(groupby(messages, lambda message: message.role in SYSTEM_ROLES)):
        if is_system:
            first, *rest = run
            text = paragraphs(first.content, *(message.content for message in rest))
            yield replace(first, role="user" if place else first.role, content=text)
        else:
            yield from run


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    waiting: list[ToolCall] = []
    for message in messages:
        if message.role != "tool":
            yield from (Message("assistant", tool_calls=[call]) for call in waiting)
            waiting = list(message.tool_calls[1:])
            yield replace(message, tool_calls=message.tool_calls[:1])
            continue
        if message.tool_call_id in (ids := [call.id for call in waiting]):
            due = ids.index(message.tool_call_id) + 1
            yield from (Message("assistant", tool_calls=[call]) for call in waiting[:due])
            del waiting[:due]
        yield message
    yield from (Message("assistant", tool_calls=[call]) for call in waiting)


def _spell_out_tool_use(messages: Sequence[Message], habits: Habits, syntax: Syntax | Channels) -> Iterator[Message]:
    """Turn the calls and results that the template would drop or refuse into text."""
    called: set[str] = set()
    for role, run in groupby(messages, lambda message: message.role):
        if role == "tool":
            as_text = []
            for result in run:
                if habits.results and (habits.stray_results or result.tool_call_id in called):
                    yield result
                else:
                    as_text.append(result)
            if as_text:
                yield Message("user", str(WORDS.results(as_text)))
            continue
        for message in run:
            called = {call.id for call in message.tool_calls}
            if message.tool_calls and not habits.calls:
                text = "\n".join(filter(None, [message.content, syntax.write(message.tool_calls)]))
                yield replace(message, content=text, tool_calls=())
            else:
                yield message


def _take_turns(messages: Sequence[Message], habits: Habits) -> list[Message]:
    turns: list[Message] = []
    for message in messages:
        last = turns[-1] if turns else Message("system")
        if message.role == last.role in ("user", "assistant") and not habits.repeated_roles and not last.tool_calls:
            turns[-1] = merge(last, message)
            continue
        if message.role == "user" and (last.role == "tool" or last.tool_calls) and not habits.user_after_result:
            turns.append(Message("assistant"))
        turns.append(message)
    if not habits.any_first_turn:
        first = next((place for place, turn in enumerate(turns) if turn.role not in SYSTEM_ROLES), len(turns))
        if first == len(turns) or turns[first].role != "user":
            turns.insert(first, Message("user"))
    return turns


def _message_object(message: Message, habits: Habits) -> JsonObject:
    text, reasoning = message.content, message.reasoning
    if message.role in ("user", "assistant") and not (text or message.tool_calls or habits.empty_turns):
        text = "..."
    if message.tool_calls and not habits.calls_beside_preamble:
        text = ""  # the template would write it in place of the calls
    if text and message.tool_calls and not habits.reasoning_beside_preamble:
        reasoning = ""
    content: Any = [{"type": "text", "text": text}] if habits.content_as_parts else text
    if habits.images_as_parts and message.role == "user" and MARK in text:  # many drop those of other roles
        content = list(as_parts(text))
    if message.tool_calls and not text and habits.null_content:
        content = None
    optional = {
        "name": message.name,
        habits.reasoning_field: reasoning,
        "tool_calls": [_call_object(call, habits) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id and _call_id(message.tool_call_id, habits),
    }
    required = {"role": message.role, "content": content}
    if message.role == "assistant" and habits.reasoning_required:
        required[habits.reasoning_field] = ""
    return required | {key: value for key, value in optional.items() if value}


def _call_object(call: ToolCall, habits: Habits) -> JsonObject:
    arguments = call.arguments if habits.arguments_as_text else json.loads(call.arguments)
    function = {"name": call.name, "arguments": arguments}
    return {"id": _call_id(call.id, habits), "type": "function", "function": function}


def _call_id(given: str, habits: Habits) -> str:
    """Mistral's templates insist on nine letters and digits."""
    if habits.any_call_id or re.fullmatch("[A-Za-z0-9]{9}", given):
        return given
    return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


def _tool_object(tool: Tool) -> JsonObject:
    parameters = dict(tool.parameters or {"type": "object"})
    parameters.setdefault("properties", {})
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}
