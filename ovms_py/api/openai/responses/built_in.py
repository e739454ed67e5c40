"""The tools that OpenAI's models know by heart and that the client runs, as functions that any model can be shown."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from io_processing.conversation import Tool, ToolCall
from io_processing.validation import json_breaches
from ovms_py.api.fields import Callers, Items
from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.wire import Json

_TEXT, _WHOLE = {"type": "string"}, {"type": "integer"}
_TEXTS = {"type": "array", "items": _TEXT, "minItems": 1}
_POINT = {"type": "object", "properties": {"x": _WHOLE, "y": _WHOLE}, "required": ["x", "y"]}
# What each type of operation or action needs.
_OPERATIONS = {"create_file": ["path", "diff"], "update_file": ["path", "diff"], "delete_file": ["path"]}
_ACTIONS = {
    **{kind: ["x", "y"] for kind in ("click", "double_click", "move")},
    "scroll": ["x", "y", "scroll_x", "scroll_y"],
    "drag": ["path"],
    "keypress": ["keys"],
    "type": ["text"],
    **{kind: [] for kind in ("screenshot", "wait")},
}


def _one_of(key: str, needs: Mapping[str, Sequence[str]], **properties: Json) -> Json:
    """One flat object, in which `key` says the type. A small model takes a key named `type` for the tool's name."""
    cases = [{"properties": {key: {"const": kind}}, "required": list(names)} for kind, names in needs.items()]
    properties = {key: {"type": "string", "enum": list(needs)}, **properties}
    return {"type": "object", "properties": properties, "required": [key], "anyOf": cases}


def _only(arguments: Json, *names: str) -> Json:
    return {name: arguments[name] for name in names if arguments.get(name) is not None}


def _shell_fields(arguments: Json) -> Json:
    return {"action": _only(arguments, "commands", "timeout_ms")}


def _local_shell_fields(arguments: Json) -> Json:
    return {"action": {"type": "exec", "env": {}, **_only(arguments, "command", "working_directory", "timeout_ms")}}


def _patch_fields(arguments: Json) -> Json:
    operation = {"type": arguments["operation"], **_only(arguments, *_OPERATIONS[arguments["operation"]])}
    if operation["type"] == "create_file":
        operation["diff"] = _as_additions(operation["diff"])
    return {"operation": operation}


def _as_additions(diff: str) -> str:
    """Clients take only lines that start with +. A model that was not trained on that writes the bare content too."""
    lines = re.sub(r"\A@@.*\n", "", diff).split("\n")
    if all(line.startswith("+") for line in lines if line):
        return "\n".join([*(line or "+" for line in lines[:-1]), lines[-1]])
    return "\n".join(f"+{line}" for line in lines)


def _computer_fields(arguments: Json) -> Json:
    action = {"type": arguments["action"], **_only(arguments, *_ACTIONS[arguments["action"]])}
    if action["type"] == "click":
        action["button"] = arguments.get("button", "left")
    return {"actions": [action], "pending_safety_checks": []}


@dataclass(frozen=True)
class _Function:
    description: str
    parameters: Json
    item_fields: Callable[[Json], Json]  # from arguments that fit the parameters


# A call of the function NAME is an item of type NAME_call.
_FUNCTIONS = {
    "shell": _Function(
        "Run shell commands on the user's machine, one after another, and get their output.",
        {"type": "object", "properties": {"commands": _TEXTS, "timeout_ms": _WHOLE}, "required": ["commands"]},
        _shell_fields,
    ),
    "local_shell": _Function(
        'Run a program on the user\'s machine, and get its output. Give it with its arguments, as in ["ls", "-l"].',
        {
            "type": "object",
            "properties": {"command": _TEXTS, "working_directory": _TEXT, "timeout_ms": _WHOLE},
            "required": ["command"],
        },
        _local_shell_fields,
    ),
    "apply_patch": _Function(
        "Create, update or delete one file. In the diff of a new file, each line starts with +. In an update, each "
        "change starts with a line @@, and then each line with - to remove it, + to add it, or a space to keep it.",
        _one_of("operation", _OPERATIONS, path=_TEXT, diff=_TEXT),
        _patch_fields,
    ),
    "computer": _Function(
        "Use the mouse or the keyboard, and get a screenshot. Positions are in pixels from the top left.",
        _one_of(
            "action",
            _ACTIONS,
            **dict.fromkeys(("x", "y", "scroll_x", "scroll_y"), _WHOLE),
            button={"type": "string", "enum": ["left", "right", "wheel", "back", "forward"]},
            path={"type": "array", "items": _POINT | {"additionalProperties": False}},
            keys=_TEXTS,
            text=_TEXT,
        ),
        _computer_fields,
    ),
}

BuiltInType = Literal["shell", "local_shell", "apply_patch", "computer", "computer_use", "computer_use_preview"]


def function_name(kind: str) -> str:
    return "computer" if kind.startswith("computer") else kind


def past_arguments(name: str, actions: Sequence[Json]) -> str:
    """The arguments that a call's item stands for. Only another server's item can have several actions."""
    typed = (action | dict.fromkeys(("operation", "action"), action.get("type")) for action in actions)
    shown = [_only(action, *_FUNCTIONS[name].parameters["properties"]) for action in typed]
    return json.dumps(shown[0] if len(shown) == 1 else {"actions": shown}, ensure_ascii=False)


class Skill(RequestModel):
    name: str
    description: str = ""
    path: str


class Environment(RequestModel):
    type: Annotated[str, Field(description="Any but `local` is a container on OpenAI's servers.")] = "local"
    skills: Items[Skill] | None = None


class BuiltInTool(RequestModel):
    type: BuiltInType
    environment: Environment | str | None = None  # a shell's, or the kind of a computer
    display_width: int | None = None
    display_height: int | None = None
    allowed_callers: Callers = None

    @property
    def name(self) -> str:
        return function_name(self.type)

    @property
    def is_hosted(self) -> bool:
        return isinstance(self.environment, Environment) and self.environment.type != "local"

    def tool(self) -> Tool:
        function = _FUNCTIONS[self.name]
        about = [function.description]
        if self.display_width and self.display_height:
            about.append(f"The screen ({self.environment}) has {self.display_width} by {self.display_height} pixels.")
        if isinstance(self.environment, Environment) and self.environment.skills:
            about.append("To use one of these skills, first read SKILL.md in its folder:")
            about += [f"- {skill.name} ({skill.path}): {skill.description}" for skill in self.environment.skills]
        return Tool(self.name, "\n".join(about), function.parameters)

    def item(self, call: ToolCall) -> Json | None:
        """None if the arguments do not fit, since the item would then break its type."""
        function = _FUNCTIONS[self.name]
        if json_breaches(call.arguments, function.parameters, exact=True):
            return None
        fields = function.item_fields(json.loads(call.arguments))
        if self.type == "computer_use_preview":  # which takes one action at a time
            [fields["action"]] = fields.pop("actions")
        return {"type": f"{self.name}_call", "call_id": call.id, **fields}
