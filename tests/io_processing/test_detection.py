import pytest

from io_processing import Vocabulary
from io_processing.detection import detect_reasoning_parser, detect_tool_parser
from io_processing.prompt import ChatTemplate
from tests.io_processing.prompt.templates import PLAIN, with_tools

NAME, JSON, ENVELOPE = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}", "{{ c.function | tojson }}"


def each_argument(layout):
    return "{% for k, v in c.function.arguments.items() %}" + layout + "{% endfor %}"


CALLS = {
    "hermes3": f"<tool_call>\n{ENVELOPE}\n</tool_call>",
    "nemotron_nano_v2": f"<TOOLCALL>[{ENVELOPE}]</TOOLCALL>",
    "mistral": f"[TOOL_CALLS][{ENVELOPE}]",
    "devstral": f"[TOOL_CALLS]{NAME}[ARGS]{JSON}",
    "llama3": f'{{"name": "{NAME}", "parameters": {JSON}}}',
    "phi4": f"functools[{ENVELOPE}]",
    "granite": f"<|tool_call|>[{ENVELOPE}]",
    "deepseek": f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{NAME}<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜>",
    "qwen3coder": f"<tool_call><function={NAME}>{each_argument('<parameter={{k}}>{{v}}</parameter>')}</function>",
    "minicpm5": f'<function name="{NAME}">' + each_argument('<param name="{{k}}">{{v}}</param>') + "</function>",
    "glm45": f"<tool_call>{NAME}{each_argument('<arg_key>{{k}}</arg_key><arg_value>{{v}}</arg_value>')}</tool_call>",
    "lfm2": f"<|tool_call_start|>[{NAME}({each_argument('{{k}}={{v|tojson}}')})]<|tool_call_end|>",
    "pythonic": f"[{NAME}({each_argument('{{k}}={{v|tojson}}')})]",
    "gemma4": f"<|tool_call>call:{NAME}" + "{{ '{' }}" + each_argument('{{k}}:<|"|>{{v}}<|"|>') + "}<tool_call|>",
    "gptoss": f"<|start|>assistant to=functions.{NAME}<|channel|>commentary<|message|>{JSON}<|call|>",
    "onyx": f'{{# <|eom|> #}}<|start|>assistant to={NAME}<|message|><atem:function_calls><atem:invoke name="{NAME}">'
    + each_argument('<atem:parameter name="{{k}}">{{v}}</atem:parameter>')
    + "</atem:invoke></atem:function_calls><|eot|>",
}


def tool_choice(source, *tokens):
    return detect_tool_parser(ChatTemplate(source) if source else None, Vocabulary.of_bytes(tokens))


@pytest.mark.parametrize("name", CALLS)
def test_the_parser_that_reads_the_templates_call_is_chosen(name):
    # Neither a mention of another format nor another format's tokens lead it astray.
    choice = tool_choice("{# <tool_call></tool_call> functools #}" + with_tools(CALLS[name]), "[TOOL_CALLS]")
    assert (choice.parser, choice.built_in_tools) == (name, False)
    assert "reads back" in choice.reason


def test_a_template_whose_calls_nobody_reads_gets_the_built_in_prompt():
    call = f"<tool_call>run {NAME} with {each_argument('--{{k}} {{v}} ')}</tool_call>"
    choice = tool_choice(with_tools(call), "<tool_call>", "</tool_call>")
    assert (choice.parser, choice.built_in_tools) == ("hermes3", True)


@pytest.mark.parametrize(
    "call",
    [
        CALLS["qwen3coder"].replace("<tool_call>", "<acme:call>"),
        f"<tool_call>{NAME}\n{JSON}</tool_call>",
        ENVELOPE,  # llama3 would force another key on the model
    ],
)
def test_a_family_that_reads_the_call_only_by_lenience_is_not_chosen(call):
    assert tool_choice(with_tools(call)).name == "inferred"


def test_the_tag_that_a_template_asks_for_counts_though_its_past_calls_lack_it():
    assert tool_choice("Begin with functools[{...}]." + with_tools(ENVELOPE)).parser == "phi4"


@pytest.mark.parametrize(
    ("mention", "name"),
    [("<|tool_call|>", "granite"), ("<tool_call></tool_call>", "hermes3"), ("[TOOL_CALLS]", "mistral")],
)
def test_a_template_that_drops_calls_goes_by_the_tags_it_mentions(mention, name):
    choice = tool_choice(f"Call with {mention}.{PLAIN}")
    assert (choice.parser, choice.built_in_tools) == (name, False)


@pytest.mark.parametrize("source", [PLAIN, None])
@pytest.mark.parametrize(
    ("tokens", "name", "built_in"),
    [
        (["[TOOL_CALLS]", "[ARGS]"], "devstral", False),
        (["[TOOL_CALLS]"], "mistral", False),
        (["<|tool_call_start|>", "<|tool_call_end|>"], "lfm2", False),
        (["<tool_call>", "</tool_call>"], "hermes3", False),
        (["<|tool_call|>"], "hermes3", True),
        ([], "hermes3", True),
    ],
)
def test_a_silent_template_leaves_it_to_the_vocabulary(source, tokens, name, built_in):
    choice = tool_choice(source, *tokens)
    assert (choice.parser, choice.built_in_tools) == (name, built_in)


@pytest.mark.parametrize(
    ("mention", "tokens", "tool_parser", "name"),
    [
        ("<think>", [], "hermes3", "qwen3"),
        ("</think>", [], "lfm2", "lfm2"),
        ("", ["<think>", "</think>"], "glm45", "qwen3"),
        ("<think>", ["[THINK]"], "mistral", "qwen3"),
        ("[THINK]", [], "devstral", "mistral"),
        ("<|channel>", [], "gemma4", "gemma4"),
        ("", [], "gptoss", "gptoss"),
        ("", [], "mistral", None),
    ],
)
def test_reasoning(mention, tokens, tool_parser, name):
    assert detect_reasoning_parser(ChatTemplate(mention), Vocabulary.of_bytes(tokens), tool_parser).parser == name
