"""Calls spelled out in full, so that a reader and its writer cannot be wrong together."""

import pytest

from io_processing import ToolCall
from io_processing.formats import FAMILIES

ARGUMENTS = '{"city": "Å&s", "days": [1, true]}'
CALLS = [ToolCall("f", ARGUMENTS), ToolCall("g", "{}")]
F, G = '{"name": "f", "arguments": ' + ARGUMENTS + "}", '{"name": "g", "arguments": {}}'

WRITTEN = {
    "hermes3": f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>",
    "mistral": f"[TOOL_CALLS][{F}, {G}]",
    "llama3": f"{F}; {G}".replace("arguments", "parameters"),
    "devstral": f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g[ARGS]{{}}",
    "qwen3coder": "<tool_call>\n<function=f>\n<parameter=city>\nÅ&s\n</parameter>\n<parameter=days>\n[1, true]\n"
    "</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
    "minicpm5": '<function name="f"><param name="city"><![CDATA[Å&s]]></param><param name="days">[1, true]</param>'
    '</function>\n<function name="g"></function>',
    "glm45": "<tool_call>f\n<arg_key>city</arg_key>\n<arg_value>Å&s</arg_value>\n<arg_key>days</arg_key>\n"
    "<arg_value>[1, true]</arg_value>\n</tool_call>\n<tool_call>g\n</tool_call>",
    "lfm2": "<|tool_call_start|>[f(city='Å&s', days=[1, True]), g()]<|tool_call_end|>",
    "gemma4": '<|tool_call>call:f{city:<|"|>Å&s<|"|>,days:[1,true]}<tool_call|><|tool_call>call:g{}<tool_call|>',
    "gptoss": f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{ARGUMENTS}<|end|>"
    "<|start|>assistant<|channel|>commentary to=functions.g <|constrain|>json<|message|>{}",
}


@pytest.mark.parametrize("family", WRITTEN)
def test_calls_are_written_as_the_family_writes_them(family):
    assert FAMILIES[family].syntax.write(CALLS) == WRITTEN[family]
