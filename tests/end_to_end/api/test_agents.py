"""What coding agents send, and what they need in return. `scripts/check agents` runs the real programs."""

import json
import re
from contextlib import ExitStack
from pathlib import Path

import anthropic
import pytest

from scripts.support.launcher import MODEL, serve_model
from tests.end_to_end.api import protocols, script
from tests.end_to_end.api.protocols import prompt_of, refusal, response, user
from tests.end_to_end.api.test_interruptions import frozen

CASES = [json.loads(line) for line in (Path(__file__).parents[2] / "cases/agent-requests.jsonl").open(encoding="utf-8")]
CONTEXT = 8192
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAIAAAACCAIAAAD91JpzAAAAEElEQVR4nGM4wcAARAwQCgAZDgMhfGVi9QAAAABJRU5ErkJggg=="
SEARCH = {"type": "tool_search", "execution": "client"}
WEATHER = {"type": "function", "name": "get_weather", "description": "Tells the sky.", "parameters": script.SCHEMA}


@pytest.fixture(scope="module")
def server(play):
    with serve_model(play.folder, *script.PARSERS, "--verbose_response", "--max_context", CONTEXT) as server:
        yield server


def continues(later, earlier):
    return prompt_of(later).startswith(prompt_of(earlier).removesuffix("\n"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_a_request_gets_its_status_and_its_text_reaches_the_prompt(server, case):
    answer = server.http.post(case["route"], json={"model": MODEL, **case["body"]})
    assert answer.status_code == case["status"], answer.text
    if answer.is_success:
        assert [text for text in case["in_prompt"] if text not in prompt_of(answer.json())] == []
    else:
        assert answer.json()["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("route", "field", "part"),
    [
        ("chat/completions", "messages", {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}),
        ("chat/completions", "messages", {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}),
        ("responses", "input", {"type": "input_image", "image_url": f"data:image/png;base64,{PNG}"}),
        ("responses", "input", {"type": "input_file", "filename": "a.pdf", "file_data": "data:,"}),
        ("messages", "messages", {"type": "image", "source": {"type": "base64", "data": PNG}}),
        ("messages", "messages", {"type": "document", "source": {"type": "base64", "data": "JVBERi0="}}),
    ],
)
def test_what_the_model_cannot_take_is_refused_once_and_then_left_out(server, route, field, part):
    asked = user([{"type": "text", "text": "See"}, part])
    assert refusal(server, route, **{field: asked})["message"].startswith(f"{field}[0].content[1]")
    assert "left out" in prompt_of(protocols.unary(server, route, **{field: asked + user("Well?")})).lower()


def test_a_prompt_that_is_too_long_is_refused_in_words_that_agents_know(server):
    asked = user("1 " * CONTEXT)
    for route, field in (("chat/completions", "messages"), ("responses", "input"), ("messages", "messages")):
        message = refusal(server, route, stream=True, **{field: asked})["message"]
        assert re.search(rf"prompt is too long: \d+ tokens > {CONTEXT - 1}", message)
        assert f"maximum context length is {CONTEXT} tokens" in message


def test_a_silent_response_repeats_that_it_is_in_progress(server, play):
    with ExitStack() as stack:
        with frozen(server):
            body = {"model": MODEL, "input": play.cue("text"), "stream": True}
            lines = stack.enter_context(server.http.stream("POST", "/v1/responses", json=body)).iter_lines()
            events = (json.loads(line[5:]) for line in lines if line.startswith("data: {"))
            early = [next(events) for _ in range(3)]
        whole = [*early, *events]
    assert [event["type"] for event in early] == ["response.created", "response.in_progress", "response.in_progress"]
    assert [event["sequence_number"] for event in whole] == list(range(len(whole)))
    assert whole[-1]["type"] == "response.completed"


def test_each_protocol_counts_cached_tokens_in_its_own_way(server, play):
    asked = user("A long start that only this test has. " * 30 + play.cue("text"))
    cold = protocols.chat(server, messages=asked)["usage"]
    warm = protocols.chat_stream(server, messages=asked, stream_options={"include_usage": True})[-1]["usage"]
    total, cached = warm["prompt_tokens"], warm["prompt_tokens_details"]["cached_tokens"]
    assert cold["prompt_tokens_details"]["cached_tokens"] == 0
    assert total - 32 <= cached < total == cold["prompt_tokens"]
    usage = response(server, input=asked)["usage"]
    assert (usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]) == (total, cached)
    client = anthropic.Anthropic(base_url=server.url, api_key="unused")
    with client, client.messages.stream(model=MODEL, max_tokens=99, messages=asked) as stream:
        for usage in (protocols.message(server, messages=asked)["usage"], vars(stream.get_final_message().usage)):
            assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (total - cached, cached)


def test_the_billing_line_stays_out_of_the_prompt(server):
    line = "x-anthropic-billing-header: cc_version=2.1.358.f3a; cc_entrypoint=cli; cch=1a2b3;"
    blocks = [{"type": "text", "text": line}, {"type": "text", "text": "Be brief."}]
    replies = [protocols.message(server, system=system, messages=user(line)) for system in (blocks, "Be brief.")]
    for joined in (f"{line}\nBe brief.", f"{line}Be brief."):  # as proxies pass it on
        replies.append(protocols.chat(server, messages=[{"role": "system", "content": joined}, *user(line)]))
    assert {prompt_of(reply) for reply in replies} == {f"system: Be brief.\nuser: {line}\nassistant:\n"}


def test_a_tool_search_in_responses_spares_the_prefix(server, play):
    tools = [SEARCH, WEATHER | {"defer_loading": True}]
    events = protocols.response_stream(server, input=play.cue("search"), tools=tools)
    first = events[-1]["response"]
    [call] = first["output"]
    assert (call["type"], call["execution"], call["arguments"]) == ("tool_search_call", "client", {"query": "sky"})
    assert "get_weather" not in prompt_of(first)

    crm = {"type": "namespace", "name": "crm", "description": "Clients.", "tools": [WEATHER | {"name": "find"}]}
    found = {"type": "tool_search_output", "call_id": call["call_id"], "tools": [tools[1], crm]}
    second = response(server, previous_response_id=first["id"], input=[found], tools=tools)
    assert continues(second, first) and prompt_of(second).count("Tells the sky.") == 2

    third = response(server, previous_response_id=second["id"], input=play.cue("namespace"), tools=tools)
    assert continues(third, second)
    assert [(item["namespace"], item["name"]) for item in third["output"]] == [("crm", "find")]


def test_tools_that_are_added_later_spare_it_too(server, play):
    first = response(server, input="Hello", tools=[WEATHER])
    added = {"type": "additional_tools", "role": "developer", "tools": [{"type": "custom", "name": "apply_patch"}]}
    second = response(
        server, previous_response_id=first["id"], input=[added, *play.messages("custom")], tools=[WEATHER]
    )
    assert continues(second, first) and "apply_patch" in prompt_of(second)
    assert second["output"][0]["type"] == "custom_tool_call"


def test_a_tool_search_in_messages_spares_the_prefix(server, play):
    tools = [{"name": "tool_search"}, script.MESSAGES_TOOLS[0] | {"defer_loading": True}]
    asked = play.messages("search")
    first = protocols.message(server, messages=asked, tools=tools)
    assert "get_weather" not in prompt_of(first)

    found = [{"type": "tool_reference", "tool_name": "get_weather"}]
    result = {"type": "tool_result", "tool_use_id": first["content"][0]["id"], "content": found}
    asked += [{"role": "assistant", "content": first["content"]}, *user([result]), *play.messages("bare call")]
    second = protocols.message(server, messages=asked, tools=tools, tool_choice={"type": "any"})
    assert continues(second, first) and json.dumps(script.SCHEMA) in prompt_of(second)
    assert (second["content"][0]["name"], second["content"][0]["input"]) == ("get_weather", {"city": "Oslo"})


def test_a_model_is_listed_with_what_it_can_do(server):
    [model] = server.openai.models.list().data
    assert (model.mode, model.context_length, model.max_model_len) == ("chat", CONTEXT, CONTEXT)
    assert model.architecture["input_modalities"] == ["text"]
    assert {"tools", "reasoning"} <= set(model.supported_parameters)
    with anthropic.Anthropic(base_url=server.url, api_key="unused") as client:
        [model] = client.models.list()
    abilities = model.capabilities
    assert (model.max_input_tokens, abilities.thinking.supported, abilities.image_input.supported) == (
        CONTEXT,
        True,
        False,
    )
