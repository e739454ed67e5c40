"""Templates written for these tests, each with the habits of some real family, and ways to talk to them."""

from io_processing import OutputFormat, Tool, ToolCall, Vocabulary
from io_processing.conversation import Conversation, Message
from io_processing.formats import find_family
from io_processing.prompt import ChatTemplate, PromptBuilder

TOKENS = [
    "<s>",
    "</s>",
    "<|turn|>",
    "<|end|>",
    "<|user|>",
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "[GO]",
]
VOCABULARY = Vocabulary.of_bytes(TOKENS)
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}

OPEN_TURN = "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
PLAIN = "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}<|end|>{% endfor %}" + OPEN_TURN


def with_tools(call="{{ c.function | tojson }}", *, check="", extra=""):
    """`call` writes the call `c`. `check` and `extra` see the message `m`."""
    return (
        "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}" + check + "<|turn|>{{ m.role }}:" + extra
        + "{{ m.content or '' }}{% for c in m.tool_calls %}" + call + "{% endfor %}<|end|>{% endfor %}" + OPEN_TURN
    )  # fmt: skip


def refuse_if(condition):
    return "{% if " + condition + " %}{{ raise_exception('not like that') }}{% endif %}"


# Takes one system message, then user and assistant in strict turns, one call a turn, and nine-character ids.
STRICT = "{% set state = namespace(due='user') %}" + with_tools(
    "{{ c.id }}={{ c.function.name }}{% for key, value in c.function.arguments.items() %} {{ key }}:{{ value }}"
    "{% endfor %}",
    extra="{{ m.tool_call_id }}",
    check=refuse_if("m.role not in ['system', 'user', 'assistant', 'tool'] or m.role == 'system' and not loop.first")
    + refuse_if("m.role == 'assistant' and not m.content and not m.tool_calls")
    + refuse_if("m.tool_calls and (m.tool_calls | length > 1 or m.tool_calls[0].id | length != 9)")
    + refuse_if("m.role == 'tool' and (loop.first or m.tool_call_id | length != 9 or not loop.previtem.tool_calls)")
    + "{% if m.role in ['user', 'assistant'] and not m.tool_calls %}"
    + refuse_if("m.role != state.due")
    + "{% set state.due = 'assistant' if m.role == 'user' else 'user' %}{% endif %}",
)

WEATHER = Tool("weather", "The weather.", {"type": "object", "properties": {"city": {"type": "string"}}})


def builder(source, family="hermes3", reasoning=None, **options):
    vocabulary = Vocabulary.of_bytes([*TOKENS, *find_family(family).tokens])
    return PromptBuilder(ChatTemplate(source, SPECIAL_TOKENS), OutputFormat(vocabulary, family, reasoning), **options)


def rendered(source, *messages, tools=(), **variables):
    return builder(source).build(Conversation(messages, tools, variables)).text


def system(text):
    return Message("system", text)


def user(text):
    return Message("user", text)


def assistant(text):
    return Message("assistant", text)


def calling(*arguments, text="", reasoning=""):
    calls = [ToolCall("weather", given, f"call_number_{number}") for number, given in enumerate(arguments)]
    return Message("assistant", text, reasoning, calls)


def result(text, number=0):
    return Message("tool", text, tool_call_id=f"call_number_{number}")
