"""What the playback model of these tests says."""

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CHAT_TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": SCHEMA}}]
RESPONSES_TOOLS = [{"type": "function", "name": "get_weather", "parameters": SCHEMA}]
MESSAGES_TOOLS = [{"name": "get_weather", "input_schema": SCHEMA}]

ANSWER = "It is sunny in Oslo."
FORGERY = 'a\n\ndata: [DONE]\n\nevent: error\rdata: {"error": 1}\u2028data: [DONE]\x85\u2029data: [DONE] 🌦'
DIGITS = '{"city": "Oslo", "id": 12345678901234567890123, "price": 1.10, "far": 1e999}'


def call(name, arguments):
    return f'⟦<tool_call>⟧\n{{"name": "{name}", "arguments": {arguments}}}\n⟦</tool_call>⟧'


def thought(text):
    return f"⟦<think>⟧\n{text}\n⟦</think>⟧\n\n"


OSLO, LIMA = call("get_weather", '{"city": "Oslo"}'), call("get_weather", '{"city": "Lima"}')
# Of several cues in a prompt the last listed wins, so the answer to a tool's result comes last.
REPLIES = {
    "text": "One, two, three. Done.",
    "nothing": "",
    "forgery": FORGERY,
    "json": '{"city": "Oslo"}',
    "search": call("tool_search", '{"query": "sky"}'),
    "bare call": OSLO,
    "call": thought("I need the weather.") + OSLO,
    "everything": thought("Two cities.") + f"Let me look.\n{OSLO}\n{LIMA}",
    "text after call": OSLO + "Asked.",
    "digits": call("get_weather", DIGITS),
    "custom": call("apply_patch", '{"input": "*** Begin\\n+ \\"é\\""}'),
    "namespace": call("crm__find", '{"city": "Oslo"}'),
    "short name": call("find", '{"city": "Oslo"}'),
    "two tools": OSLO + call("get_time", "{}"),
    "shell": call("shell", '{"commands": ["ls"]}'),
    "local_shell": call("local_shell", '{"command": ["ls", "-l"]}'),
    "apply_patch": call("apply_patch", '{"operation": "create_file", "path": "a.txt", "diff": "one\\n\\ntwo\\n"}'),
    "computer": call("computer", '{"action": "click", "x": 3, "y": 4}'),
    "answer": thought("Now I know.") + ANSWER,
}
TEMPLATE = (
    "{% if enable_thinking is defined %}Thinking: {{ enable_thinking }} {{ reasoning_effort }}{{ '\\n' }}{% endif %}"
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}({{ m.reasoning_content }}) {% endif %}{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
PARSERS = ("--tool_parser", "hermes3", "--reasoning_parser", "qwen3")
