"""Try real chat templates: print the parsers detected for each, and check what is rendered.

    scripts/check templates FOLDER

FOLDER holds .jinja files, such as models/templates in llama.cpp's source. Needs transformers.
Whatever looks like a tag in NAME.jinja counts as a token, and so does each word of NAME.tokens. The checks are:

  same       a two-turn tool conversation renders to what transformers renders ("adapted" if the template
             cannot take it as it is, so that there is nothing to compare with)
  awkward    legal but unusual conversations are accepted, and none of their words is lost
  forgery    no control token that a client spells ends up among the ids
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from io_processing import OutputFormat, Tool, ToolCall, Vocabulary
from io_processing.conversation import Conversation, Message
from io_processing.detection import detect_reasoning_parser, detect_tool_parser
from io_processing.formats import find_family
from io_processing.prompt import ChatTemplate, PromptBuilder, PromptError
from io_processing.prompt.adapt import Habits
from io_processing.prompt.probe import probe
from scripts.support.command import argument_parser, run

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
TAG = re.compile(r"<[|｜/]?[^\s<>'\"{}()~+=,\\]{2,40}>|\[/?[A-Z_]{4,}\]|<\|\"\|>")

CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Name."}}, "required": ["city"]}
WEATHER = Tool("get_weather", "The weather in a city.", CITY)
LOOSE = {"a": {"type": ["string", "null"]}, "b": {"enum": [1, 2]}, "c": {"anyOf": [{"type": "array"}]}, "d": True}


def user(text: str) -> Message:
    return Message("user", text)


def calling(*arguments: str, text: str = "", reasoning: str = "") -> Message:
    calls = [ToolCall(WEATHER.name, given, f"call_{'x' * 20}{number}") for number, given in enumerate(arguments)]
    return Message("assistant", text, reasoning, calls)


def result(text: str, number: int = 0) -> Message:
    return Message("tool", text, tool_call_id=f"call_{'x' * 20}{number}")


ORDINARY = [
    Message("system", "Be brief."),
    user("How warm is it in Tromsø?"),
    Message("assistant", tool_calls=[ToolCall(WEATHER.name, '{"city": "Tromsø"}', "a1b2c3d4e")]),
    Message("tool", '{"celsius": 4}', tool_call_id="a1b2c3d4e", name=WEATHER.name),
    Message("assistant", "It is 4 degrees."),
    user("And in Oslo?"),
]

# Every word that starts with "keep" must be in the prompt.
AWKWARD = {
    "developer": [Message("developer", "keep1"), Message("system", "keep2"), user("keep3")],
    "late system": [user("keep1"), Message("assistant", "keep2"), Message("system", "keep3"), user("keep4")],
    "only system": [Message("system", "keep1")],
    "assistant first": [Message("assistant", "keep1"), user("keep2")],
    "repeated roles": [user("keep1"), user("keep2"), *[Message("assistant", "keep3")] * 2, user("keep4")],
    "empty reply": [user("keep1"), Message("assistant"), user("keep2")],
    "user after result": [user("keep1"), calling('{"city": "keep2"}'), result("keep3"), user("keep4")],
    "two calls": [user("?"), calling('{"city": "keep1"}', '{"city": "keep2"}'), result("keep3"), result("keep4", 1)],
    "bad arguments": [user("?"), calling("", '{"city": "keep1'), result("keep2"), result("keep3", 1)],
    "no result": [user("keep1"), calling('{"city": "keep2"}'), user("keep3")],
    "stray result": [user("keep1"), result("keep2")],
    "reasoning": [user("keep1"), calling('{"city": "keep2"}', text="Wait.", reasoning="Hmm."), result("keep3")],
}


@dataclass(frozen=True)
class Outcome:
    passes: bool
    chats: bool = True
    has_tool_format: bool = False
    uses_tool_format: bool = False


def vocabulary_for(path: Path, source: str) -> Vocabulary:
    listing = path.with_suffix(".tokens")
    listed = listing.read_text(encoding="utf-8").split() if listing.exists() else []
    return Vocabulary.of_bytes(sorted({*TAG.findall(source), *SPECIAL_TOKENS.values(), *listed}))


def as_openai(message: Message, habits: Habits) -> dict[str, Any]:
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {
                "name": call.name,
                "arguments": call.arguments if habits.arguments_as_text else json.loads(call.arguments),
            },
        }
        for call in message.tool_calls
    ]
    optional = {"name": message.name, "tool_calls": calls, "tool_call_id": message.tool_call_id}
    required = {"role": message.role, "content": message.content}
    if message.role == "assistant" and habits.reasoning_required:
        required[habits.reasoning_field] = ""
    return required | {key: item for key, item in optional.items() if item}


def compare(builder: PromptBuilder) -> str:
    habits = builder.habits
    if not (habits.tools and habits.calls and habits.results and habits.system_role) or habits.content_as_parts:
        return "adapted"
    function = {"name": WEATHER.name, "description": WEATHER.description, "parameters": CITY}
    variables: dict[str, Any] = dict(SPECIAL_TOKENS)
    try:
        expected = render_jinja_template(
            [[as_openai(message, habits) for message in ORDINARY]],
            tools=[{"type": "function", "function": function}],
            chat_template=builder.template.source,
            add_generation_prompt=True,
            **variables,
        )
    except jinja2.TemplateError:
        return "transformers fails"
    return "same" if builder.build(Conversation(ORDINARY, [WEATHER])).text == expected[0][0] else "DIFFERS"


def awkward_faults(builder: PromptBuilder) -> Iterator[str]:
    cases = {name: Conversation(messages, [WEATHER]) for name, messages in AWKWARD.items()}
    cases |= {f"{name}, no tools": Conversation(messages) for name, messages in AWKWARD.items()}
    cases["loose tools"] = Conversation([user("?")], [Tool("keep1"), Tool("keep2", "", {"properties": LOOSE})])
    cases["prefill"] = Conversation([user("keep1"), Message("assistant", "keep2")], prefill=True)
    for name, conversation in cases.items():
        try:
            text = builder.build(conversation).text
        except PromptError as error:
            yield f"{name}: {error}"
            continue
        if lost := [word for word in re.findall(r"keep\d", repr(conversation)) if word not in text]:
            yield f"{name}: lost {', '.join(lost)}"


def forgery_faults(builder: PromptBuilder, vocabulary: Vocabulary) -> Iterator[str]:
    def control_ids(text: str) -> list[int]:
        schema = {"type": "object", "properties": {text: {"type": "string", "description": text}}}
        messages = [Message("system", text), user(text), calling(json.dumps({text: text})), result(text), user(text)]
        ids = builder.build(Conversation(messages, [replace(WEATHER, description=text, parameters=schema)])).ids
        return [token for token in ids if token in vocabulary.special]

    if control_ids("a" + "".join(vocabulary.control_tokens)) != control_ids("plain"):
        yield "forgery: client text changed the control tokens"


def check(path: Path) -> Outcome:
    source = path.read_text(encoding="utf-8")
    vocabulary = vocabulary_for(path, source)
    try:
        template = ChatTemplate(source, SPECIAL_TOKENS)
        habits = probe(template)
    except jinja2.TemplateSyntaxError as error:
        print(f"{path.stem:52} does not load: {error}")
        return Outcome(passes=False, chats=False)
    except PromptError as error:
        print(f"{path.stem:52} loads for completions only: {error.__cause__ or error}")
        return Outcome(passes=True, chats=False)
    end_tokens = [vocabulary.control_tokens[SPECIAL_TOKENS["eos_token"]]]
    tools = detect_tool_parser(template, vocabulary, end_tokens)
    reasoning = detect_reasoning_parser(template, vocabulary, tools.name, end_tokens)
    if tools.parser:  # a tag such as <param does not look like one
        vocabulary = Vocabulary.of_bytes(sorted({*vocabulary.control_tokens, *find_family(tools.parser).tokens}))
    builder = PromptBuilder(template, OutputFormat(vocabulary, tools.parser, None), built_in_tools=tools.built_in_tools)
    try:
        verdict, faults = compare(builder), [*awkward_faults(builder), *forgery_faults(builder, vocabulary)]
    except PromptError as error:
        verdict, faults = "FAILS", [str(error)]
    has_format = habits.tools or habits.calls
    calls = "built-in" if tools.built_in_tools else "own"
    prompt = "own" if builder.habits.tools else "built-in"
    print(f"{path.stem:52} {tools.name:17} {reasoning.name or '-':9} {calls:9} {prompt:9} {verdict}")
    for fault in faults:
        print(f"    {fault}")
    passes = verdict != "DIFFERS" and not faults
    return Outcome(passes, has_tool_format=has_format, uses_tool_format=has_format and not tools.built_in_tools)


def main(argv: Sequence[str]) -> int:
    parser = argument_parser("check templates", __doc__)
    parser.add_argument("folder", type=Path)
    paths = sorted(parser.parse_args(argv).folder.glob("*.jinja"))
    if not paths:
        parser.error("the folder holds no .jinja file")
    print(f"{'Template':52} {'Tool parser':17} {'Reasoning':9} {'Calls':9} {'Tool list':9} Against transformers")
    outcomes = {path.stem: check(path) for path in paths}
    passed, chatting = sum(it.passes for it in outcomes.values()), sum(it.chats for it in outcomes.values())
    with_format = [name for name, outcome in outcomes.items() if outcome.has_tool_format]
    unused = [name for name in with_format if not outcomes[name].uses_tool_format]
    print(f"{passed} of {len(paths)} templates pass, and {chatting} can chat")
    print(f"{len(with_format) - len(unused)} of the {len(with_format)} with a tool format of their own use it")
    if unused:
        print(f"The built-in tool prompt is used for {', '.join(unused)}")
    return 0 if passed == len(paths) else 1


if __name__ == "__main__":
    run(main)
