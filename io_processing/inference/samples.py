"""The made-up words and calls: plain ones to learn from, and awkward ones that what was learned has to survive."""

import json
from itertools import starmap

from io_processing.conversation import JsonObject, Message, Tool, ToolCall
from io_processing.json_schema import type_of

MARK = "probe_"  # begins every plain word
THOUGHT, ANSWER, FOLLOW_UP = "probe_thought", "probe_answer", "probe_follow_up"
ID = "probeid"  # begins each call's id, and stands for any id or counter once the calls are rendered
FIRST_NAME, SECOND_NAME = "probe_first", "probe_second"
# In the order of the alphabet, since some templates sort the keys.
TEXT_KEY, TEXT, NUMBER_KEY, NUMBER = "probe_a", "probe_text", "probe_b", 918273
ARGUMENTS = {TEXT_KEY: TEXT, NUMBER_KEY: NUMBER}

_AWKWARD: dict[str, JsonObject] = {
    "nested-values": {
        "list": [[1, -2.5], [{"a": {"b": [True, None]}}], "x"],
        "object": {"empty": {}, "rows": [{"id": "7"}], "name": {"é": []}},
        "on": False,
    },
    "no_arguments": {},
    "awkward_strings2": {
        "code": "if a < b && c > \"d\":\n\tprint('C:\\new', {x}, [y])\n\n```json\n</z>",
        "digits": "12.50",
        "file-name": "Tromsø 🦜, null",
        "name": "true",
    },
}


def _tool(name: str, arguments: JsonObject) -> Tool:
    properties = {key: {"type": type_of(value), "description": "A value."} for key, value in arguments.items()}
    return Tool(name, "Does a thing.", {"type": "object", "properties": properties, "required": []})


def _calls(by_name: dict[str, JsonObject]) -> list[ToolCall]:
    return [
        ToolCall(name, json.dumps(arguments, ensure_ascii=False), ID + letter * 2)
        for (name, arguments), letter in zip(by_name.items(), "abc", strict=False)
    ]


_PLAIN: dict[str, JsonObject] = {FIRST_NAME: ARGUMENTS, SECOND_NAME: ARGUMENTS}
PLAIN_TOOLS, AWKWARD_TOOLS = list(starmap(_tool, _PLAIN.items())), list(starmap(_tool, _AWKWARD.items()))
PLAIN_CALLS, AWKWARD_CALLS = _calls(_PLAIN), _calls(_AWKWARD)

# What looks a little like a call, and is none.
AWKWARD_ANSWERS = ("Call: f(x) gives [1, 2] -> {y}.\n\n```json\n{}\n```\n>>> <b>Done</b>", '{"Oslo": {"days": 3}}')


def saying(answer: str = ANSWER, *, reasoning: str = "") -> Message:
    return Message("assistant", answer, reasoning)


def calling(*calls: ToolCall, reasoning: str = "") -> Message:
    return Message("assistant", "", reasoning, calls)
