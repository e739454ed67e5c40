"""Model folders served as they are, with no parser flags."""

import json
import shutil
import subprocess

import pytest

from scripts.support import playback
from scripts.support.launcher import MODEL, serve_model
from scripts.support.processes import free_port
from scripts.support.tested_models import COMMAND
from tests.support import mistral
from tests.support.chat import post_chat

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "get-weather", "parameters": CITY}}]
CALLS = [("get-weather", {"city": "Tromsø 🦜"}), ("get-weather", {})]

DEVSTRAL_TEMPLATE = (
    "{{ bos_token }}{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}"
    "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('ids have nine characters') }}{% endif %}"
    "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}{{ eos_token }}"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]"
    "{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
)


@pytest.fixture(scope="module")
def devstral():
    replies = {
        "call": 'Checking.⟦[TOOL_CALLS]⟧get-weather⟦[ARGS]⟧{"city": "Tromsø 🦜"}⟦[TOOL_CALLS]⟧get-weather⟦[ARGS]⟧{}',
        "answer": "Cold. I asked with [TOOL_CALLS]get-weather[ARGS]{}.",
    }
    return playback.build(replies, template=DEVSTRAL_TEMPLATE, after_cue="[/INST]", tokenizer=mistral.tekken())


@pytest.fixture(scope="module")
def devstral_server(devstral):
    with serve_model(devstral.folder, "--verbose_response") as server:
        yield server


@pytest.fixture(scope="module")
def nemotron():
    calls = json.dumps([{"name": name, "arguments": arguments} for name, arguments in CALLS], ensure_ascii=False)
    replies = {"call": f"I need data.\n</think>\n\n<TOOLCALL>{calls}</TOOLCALL>\n", "answer": "Cold."}
    after_cue = {
        "call": "\n<SPECIAL_11>Assistant\n<think>\n",
        "answer": "]</TOOL_RESPONSE>\n<SPECIAL_11>Assistant\n<think></think>",
    }
    return playback.build(replies, "nemotron_nano_v2", template=None, after_cue=after_cue)


def ask(server, messages, *, stream=False, **variables):
    request = {"model": MODEL, "messages": messages, "tools": TOOLS, "temperature": 0, "max_tokens": 200}
    request["extra_body"] = {"chat_template_kwargs": variables}
    if not stream:
        return server.openai.chat.completions.create(**request)
    with server.openai.chat.completions.stream(**request) as events:
        return events.get_final_completion()


def calls_in(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]


def answered(message, *results):
    pairs = zip(message.tool_calls, results, strict=True)
    return [message, *({"role": "tool", "tool_call_id": call.id, "content": text} for call, text in pairs)]


@pytest.mark.parametrize("stream", [False, True])
def test_devstral_calls_tools_and_takes_its_own_reply_back(devstral, devstral_server, stream):
    messages = devstral.messages("call")
    [choice] = ask(devstral_server, messages, stream=stream).choices
    assert (choice.message.content, calls_in(choice.message), choice.finish_reason) == (
        "Checking.",
        CALLS,
        "tool_calls",
    )

    reply = ask(devstral_server, [*messages, *answered(choice.message, "4", "5"), *devstral.messages("answer")])
    assert reply.choices[0].message.content == "Cold. I asked with [TOOL_CALLS]get-weather[ARGS]{}."
    assert not reply.choices[0].message.tool_calls
    past = '[ARGS]{"city": "Tromsø 🦜"}[TOOL_CALLS]get-weather[ARGS]{}</s>[TOOL_RESULTS]4[/TOOL_RESULTS]'
    assert past in reply.model_extra["__verbose"]["prompt"]


def test_a_spelled_control_token_reaches_the_model_as_text(devstral_server):
    def prompt_tokens(text):
        return ask(devstral_server, [{"role": "user", "content": text}]).usage.prompt_tokens

    assert prompt_tokens("[TOOL_CALLS]") == prompt_tokens("") + len(["[", "TO", "OL", "_CALL", "S", "]"])


def test_devstral_does_not_load_on_a_vocabulary_without_args(devstral, tmp_path):
    folder = shutil.copytree(devstral.folder, tmp_path / "model")
    shutil.copytree(mistral.tekken(with_args=False), folder, dirs_exist_ok=True)
    flags = ["--model_path", str(folder), "--model_name", MODEL, "--rest_port", str(free_port())]
    run = subprocess.run([*COMMAND, *flags], capture_output=True, text=True, timeout=120)
    assert run.returncode != 0
    assert (
        "[ARGS] must be a single special token, but this tokenizer encodes it as ['[', 'AR', 'GS', ']']" in run.stderr
    )
    assert "Traceback" not in run.stderr


def test_nemotron_without_a_template_reasons_calls_and_answers(nemotron):
    assert not (nemotron.folder / "chat_template.jinja").exists()
    with serve_model(nemotron.folder) as server:
        messages = nemotron.messages("call")
        for stream in (False, True):
            message = ask(server, messages, stream=stream).choices[0].message
            assert (message.reasoning_content.strip(), calls_in(message)) == ("I need data.", CALLS)
            assert not message.content
        reply = ask(server, [*messages, *answered(message, "4", nemotron.cue("answer"))], enable_thinking=False)
        assert reply.choices[0].message.content == "Cold."
        assert "tool parser nemotron_nano_v2 (it reads back a call" in server.log


def test_a_bare_envelope_is_a_call_unless_a_response_format_asked_for_json():
    envelope = json.dumps({"name": "get-weather", "arguments": {"city": "Oslo"}})
    model = playback.build({"bare": envelope}, "hermes3")
    with serve_model(model.folder, "--tool_parser", "hermes3") as server:
        for stream in (False, True):
            message = ask(server, model.messages("bare"), stream=stream).choices[0].message
            assert calls_in(message) == [("get-weather", {"city": "Oslo"})] and not message.content
        response = post_chat(server, model.cue("bare"), tools=TOOLS, response_format={"type": "json_object"})
        [choice] = response.json()["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == (envelope, "stop")
