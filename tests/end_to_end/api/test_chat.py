"""Chat completions, text completions and models, exactly."""

import openai.types
import pytest

from scripts.support.launcher import MODEL
from tests.end_to_end.api.protocols import (
    chat,
    chat_stream,
    completion,
    joined_message,
    prompt_of,
    refusal,
    user,
)
from tests.end_to_end.api.script import CHAT_TOOLS, DIGITS, REPLIES

HELLO = user("Hello")
TIME_TOOL = {"type": "function", "function": {"name": "get_time"}}


def test_the_role_comes_once_and_each_call_in_one_delta(server, play):
    chunks = chat_stream(server, messages=play.messages("everything"), tools=CHAT_TOOLS)
    choices = [chunk["choices"][0] for chunk in chunks]
    kinds = [next(iter(choice["delta"]), "end") for choice in choices]
    assert list(dict.fromkeys(kinds)) == ["role", "reasoning_content", "content", "tool_calls", "end"]
    assert (kinds.count("role"), kinds.count("tool_calls"), choices[-1]["finish_reason"]) == (1, 2, "tool_calls")
    calls = joined_message(chunks)["tool_calls"]
    assert [call["function"]["arguments"] for call in calls] == ['{"city": "Oslo"}', '{"city": "Lima"}']
    assert calls[0]["id"] != calls[1]["id"]


@pytest.mark.parametrize(("reply", "content"), [("bare call", None), ("nothing", "")])
def test_content_is_null_only_beside_a_call(server, play, reply, content):
    body = {"messages": play.messages(reply), "tools": CHAT_TOOLS}
    assert chat(server, **body)["choices"][0]["message"]["content"] == content
    assert joined_message(chat_stream(server, **body))["content"] == content


def test_arguments_keep_their_digits(server, play):
    [call] = chat(server, messages=play.messages("digits"), tools=CHAT_TOOLS)["choices"][0]["message"]["tool_calls"]
    assert call["function"]["arguments"] == DIGITS


def test_reasoning_is_counted(server, play):
    usage = chat(server, messages=play.messages("answer"))["usage"]
    assert usage["completion_tokens"] == play.lengths["answer"] + 1
    assert 0 < usage["completion_tokens_details"]["reasoning_tokens"] < usage["completion_tokens"]


@pytest.mark.parametrize("include_usage", [False, True])
def test_verbose_shows_the_prompt_and_raw_reply_on_the_last_chunk(server, play, include_usage):
    body = {"messages": play.messages("answer"), "n": 2}
    verbose = chat(server, **body)["__verbose"]
    assert verbose == {
        "prompt": f"user: {play.cue('answer')}\nassistant:\n",
        "content": "<think>\nNow I know.\n</think>\n\nIt is sunny in Oslo.<|im_end|>",
    }
    chunks = chat_stream(server, **body, stream_options={"include_usage": include_usage})
    assert [chunk.get("__verbose") for chunk in chunks] == [None] * (len(chunks) - 1) + [verbose]


def test_keeping_special_tokens_turns_the_parsers_off(server, play):
    reply = chat(server, messages=play.messages("call"), tools=CHAT_TOOLS, skip_special_tokens=False)
    assert reply["choices"][0]["message"]["content"].startswith("<think>\nI need the weather.\n</think>\n\n<tool_call>")


def test_a_text_completion_has_no_template_and_no_parser(server, play):
    prompt = f"{play.cue('answer')}\nassistant:\n"
    reply = completion(server, prompt=prompt)
    assert (prompt_of(reply), reply["choices"][0]["text"][:7]) == (prompt, "<think>")


def test_every_legal_shape_of_a_conversation_reaches_the_prompt(server):
    def parts(*texts):
        return [{"type": "text", "text": text, "cache_control": {}} for text in texts]

    def calling(call_id, arguments):
        return [{"id": call_id, "type": "function", "function": {"name": "get_time", "arguments": arguments}}]

    messages = [
        {"role": "system", "content": parts("Be", "brief."), "name": None},
        {"role": "user", "content": parts("Hi"), "name": "guest", "unknown": 1},
        {
            "role": "assistant",
            "content": None,
            "reasoning_content": "Hm",
            "tool_calls": calling("a", ""),
            "audio": None,
        },
        {"role": "tool", "tool_call_id": "a", "content": parts("noon", "UTC")},
        {"role": "assistant", "reasoning": "Again", "tool_calls": calling("b", {"zone": "é"}), "function_call": None},
        {"role": "tool", "tool_call_id": "b", "content": "one"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}], "tool_calls": [], "refusal": None},
        {"role": "user", "content": "Why?"},
    ]
    nulls = dict.fromkeys(("max_tokens", "stop", "n", "tools", "tool_choice", "stream", "stream_options", "seed"))
    harmless = {
        "logit_bias": {},
        "store": False,
        "user": "u",
        "modalities": ["text"],
        "response_format": {"type": "text"},
    }
    assert prompt_of(chat(server, messages=messages, novel={"a": 1}, **nulls, **harmless)).splitlines() == [
        "system: Be",
        "brief.",
        "user: Hi",
        'assistant: (Hm) {"name": "get_time", "arguments": {}}',
        "tool: noon",
        "UTC",
        'assistant: (Again) {"name": "get_time", "arguments": {"zone": "é"}}',
        "tool: one",
        "assistant: No.",
        "user: Why?",
        "assistant:",
    ]


def test_a_null_inside_a_schema_is_kept(server):
    schema = {"type": "object", "properties": {"a": {"type": ["integer", "null"], "default": None, "enum": [1, None]}}}
    tools = [{"type": "function", "function": {"name": "f", "description": None, "parameters": schema}, "response": {}}]
    assert '"default": null, "enum": [1, null]' in prompt_of(chat(server, messages=HELLO, tools=tools))


@pytest.mark.parametrize(
    ("fields", "first_line"),
    [
        ({"reasoning_effort": "high"}, "Thinking: True high"),
        ({"reasoning_effort": "none"}, "Thinking: False low"),  # the nearest that the template knows
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}, "Thinking: False low"),
        ({"enable_thinking": False}, "Thinking: False low"),
        ({"thinking": {"type": "enabled"}, "reasoning": {"effort": "high"}}, "Thinking: True high"),
        ({}, "user: Hello"),
    ],
)
def test_thinking_becomes_template_variables(server, fields, first_line):
    assert prompt_of(chat(server, messages=HELLO, **fields)).splitlines()[0] == first_line


@pytest.mark.parametrize(
    "fields",
    [
        {"continue_final_message": True},
        {"continue_final_message": True, "add_generation_prompt": False},
        {"add_generation_prompt": False},
        {"chat_template_kwargs": {"add_generation_prompt": False}},
    ],
)
def test_prefill_leaves_the_last_turn_open(server, fields):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    assert prompt_of(chat(server, messages=messages, **fields)) == "user: Hello\nassistant: Well,"


def test_tool_choice_decides_what_the_model_sees_and_may_do(server, play):
    body = {"messages": play.messages("everything"), "tools": [TIME_TOOL, *CHAT_TOOLS]}
    reply = chat(server, **body, tool_choice="none")
    assert "tool_calls" not in reply["choices"][0]["message"] and "get_weather" not in prompt_of(reply)
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": CHAT_TOOLS}}
    reply = chat(server, **body, tool_choice=allowed, parallel_tool_calls=False)
    assert len(reply["choices"][0]["message"]["tool_calls"]) == 1 and "get_time" not in prompt_of(reply)
    reply = chat(server, **body, tool_choice=TIME_TOOL, parallel_tool_calls=False, max_tokens=200)
    assert [call["function"]["name"] for call in reply["choices"][0]["message"]["tool_calls"]] == ["get_time"]


def image(part):
    return [{"role": "user", "content": [{"type": "text", "text": "See"}, part]}]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"model": None}, "model"),
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hello"]}, "messages[0]"),
        ({"messages": [*HELLO, {"role": "robot", "content": ""}]}, "messages[1].role"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        ({"messages": image({"type": "text"})}, "messages[0].content[1].text"),
        ({"messages": image({"type": "image_url", "image_url": {}})}, "messages[0].content[1].image_url.url"),
        ({"messages": image({"type": "input_audio", "input_audio": {}})}, "messages[0].content[1].type"),
        ({"temperature": 2.1}, "temperature"),
        ({"temperature": "NaN"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"min_p": 1}, "min_p"),
        ({"top_k": -2}, "top_k"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 10**30}, "max_tokens"),
        ({"n": 0}, "n"),
        ({"n": 3, "best_of": 2, "stream": False}, "n"),
        ({"best_of": 2, "stream": True}, "best_of"),
        ({"stop": ["a", 1]}, "stop[1]"),
        ({"stop_token_ids": [10**9]}, "stop_token_ids"),
        ({"num_assistant_tokens": 2, "assistant_confidence_threshold": 0.5}, "assistant_confidence_threshold"),
        ({"logit_bias": {"1": 101}}, "logit_bias.1"),
        ({"logit_bias": {"hello": 5}}, "logit_bias.hello"),
        ({"logit_bias": {"-1": 5}}, "logit_bias.-1"),
        ({"logit_bias": {"1000000000": 5}}, "logit_bias"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"tool_call_retries": 6}, "tool_call_retries"),
        ({"min_tool_call_probability": 90}, "min_tool_call_probability"),
        ({"thinking_token_budget": -2}, "thinking_token_budget"),
        ({"modalities": ["text", "audio"]}, "modalities[1]"),
        ({"audio": {"voice": "a"}}, "audio"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"functions": [{"name": "f"}], "tools": CHAT_TOOLS}, "functions"),
        ({"functions": [{"name": "f"}], "function_call": {"name": "g"}}, "function_call"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"guided_regex": "a+"}, "guided_regex"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"reasoning_effort": "heroic"}, "reasoning_effort"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "sometimes"}, "tool_choice"),
        ({"tools": CHAT_TOOLS, "tool_choice": TIME_TOOL}, "tool_choice"),
        ({"tools": CHAT_TOOLS, "tool_choice": {"type": "function", "function": {}}}, "tool_choice.function.name"),
    ],
)
def test_a_bad_chat_request_names_its_field(server, fields, param):
    error = refusal(server, "chat/completions", **{"messages": HELLO, "stream": True} | fields)
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert param in error["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [1, -1]}, "prompt[1]"),
        ({"prompt": [10**9]}, "prompt"),
        ({"prompt": ["a", [10**9]]}, "prompt"),
        ({"suffix": "}"}, "suffix"),
        ({"suffix": "}", "echo": True}, "suffix"),
        ({"suffix": "}", "prompt": [1, 2]}, "suffix"),
        ({"logprobs": 21}, "logprobs"),
        ({"prompt": [1] * 200, "n": 128, "logprobs": 20, "echo": True}, "echo"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"prompt": ["a", "b"], "n": 100}, "n"),
    ],
)
def test_a_bad_completion_request_names_its_field(server, fields, param):
    assert refusal(server, "completions", **{"prompt": "Hello", "stream": True} | fields)["param"] == param


def test_an_unknown_model_is_a_404(server):
    error = refusal(server, "chat/completions", 404, model="org/other", messages=HELLO, stream=True)
    assert (error["code"], error["param"]) == ("model_not_found", "model")
    with pytest.raises(openai.NotFoundError, match="org/other"):
        server.openai.models.retrieve("org/other")


@pytest.mark.parametrize("prefix", ["/v1", "/v3", "/v3/v1"])
def test_models_are_listed(server, prefix):
    [model] = server.http.get(f"{prefix}/models").json()["data"]
    assert openai.types.Model.model_validate(model, strict=True).id == MODEL
    assert server.http.get(f"{prefix}/models/{MODEL}").json() == model


def test_a_wrong_path_or_method_gets_an_error_object(server):
    assert "/chat/completions" in server.http.post("/chat/completions").json()["error"]["message"]
    response = server.http.get("/v1/chat/completions")
    assert (response.status_code, response.headers["allow"]) == (405, "POST")
    assert response.json()["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize("function_call", ["auto", {"name": "get_weather"}])
def test_the_older_functions_are_answered_in_their_own_form(server, play, function_call):
    asked = {"model": MODEL, "functions": [CHAT_TOOLS[0]["function"]], "function_call": function_call}
    asked |= {"messages": play.messages("two tools"), "max_tokens": 200}
    called = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
    [choice] = server.openai.chat.completions.create(**asked).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert choice.message.function_call.to_dict() == called
    with server.openai.chat.completions.stream(**asked, extra_body={"stream_tool_arguments": True}) as stream:
        [streamed] = stream.get_final_completion().choices
    assert (streamed.finish_reason, streamed.message.function_call.to_dict()) == ("function_call", called)

    result = {"role": "function", "name": "get_weather", "content": play.cue("answer")}
    messages = [*HELLO, choice.message.to_dict(), result]
    reply = chat(server, functions=asked["functions"], function_call="none", messages=messages)
    turns = f'assistant: {{"name": "get_weather", "arguments": {{"city": "Oslo"}}}}\ntool: {result["content"]}'
    assert turns in prompt_of(reply) and "Tools:" not in prompt_of(reply)
    assert reply["choices"][0]["finish_reason"] == "stop"


def test_a_limit_of_minus_one_is_none(server, play):
    for limit in ("max_tokens", "max_completion_tokens"):
        assert chat(server, messages=play.messages("text"), **{limit: -1})["choices"][0]["finish_reason"] == "stop"
    prompt = play.cue("text") + "\nassistant:\n"
    assert completion(server, prompt=prompt, max_tokens=-1)["choices"][0]["text"] == REPLIES["text"]
