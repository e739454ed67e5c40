"""The Responses API, exactly."""

from itertools import groupby

import openai
import pytest

from scripts.support.launcher import MODEL
from tests.end_to_end.api.protocols import prompt_of, refusal, response, response_stream, user
from tests.end_to_end.api.script import ANSWER, CHAT_TOOLS, FORGERY, RESPONSES_TOOLS, SCHEMA

PATCH_TOOL = {
    "type": "custom",
    "name": "apply_patch",
    "description": "Edit files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: patch"},
}
CRM = {
    "type": "namespace",
    "name": "crm",
    "description": "Customers.",
    "tools": [{"type": "function", "name": "find", "parameters": SCHEMA}, {"type": "web_search"}],
}
ALL_TOOLS = [*RESPONSES_TOOLS, PATCH_TOOL, CRM]


def without_ids(items):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in items]


def result(call, text):
    return {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": text}


def test_events_come_in_order_and_build_the_output(server, play):
    events = response_stream(server, input=play.cue("everything"), tools=RESPONSES_TOOLS)
    call = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done"
    order = f"""created in_progress
        output_item.added reasoning_summary_part.added reasoning_summary_text.delta reasoning_summary_text.done
        reasoning_summary_part.done output_item.done
        output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done
        {call} {call} completed"""
    assert [kind.removeprefix("response.") for kind, _ in groupby(event["type"] for event in events)] == order.split()
    assert (events[0]["response"]["output"], events[0]["response"]["status"]) == ([], "in_progress")
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    for event in events[2:-1]:
        assert (event.get("item_id") or event["item"]["id"]) == output[event["output_index"]]["id"]
    deltas = ["".join(e["delta"] for e in events if "delta" in e and e["output_index"] == at) for at in range(4)]
    texts = [output[0]["summary"][0]["text"], output[1]["content"][0]["text"]]
    assert deltas == [*texts, '{"city": "Oslo"}', '{"city": "Lima"}']


@pytest.mark.parametrize("reply", ["everything", "text after call", "nothing", "custom", "namespace"])
def test_a_stream_ends_in_the_unary_response(server, play, reply):
    body = {"input": play.cue(reply), "tools": ALL_TOOLS}
    whole, streamed = response(server, **body), response_stream(server, **body)[-1]["response"]
    assert without_ids(streamed["output"]) == without_ids(whole["output"]) != []
    del streamed["usage"]["input_tokens_details"], whole["usage"]["input_tokens_details"]  # the second is cached
    assert streamed["usage"] == whole["usage"]
    assert whole["usage"]["output_tokens"] == play.lengths[reply] + 1


def test_a_cut_response_is_incomplete(server, play):
    last = response_stream(server, input=play.cue("text"), max_output_tokens=2)[-1]
    cut = last["response"]
    assert (last["type"], cut["status"]) == ("response.incomplete", "incomplete")
    assert cut["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [(item["status"], item["content"][0]["text"]) for item in cut["output"]] == [("incomplete", "One,")]


def test_output_sent_back_by_value_reference_or_id_makes_the_same_prompt(server, play):
    asked = user(play.cue("everything"))
    first = response(server, input=asked, instructions="Old.", tools=RESPONSES_TOOLS)
    results = [result(first["output"][2], "rain"), result(first["output"][3], [{"type": "input_text", "text": "sun"}])]
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    prompts = {
        prompt_of(response(server, instructions="New.", **body))
        for body in (
            {"input": [*asked, *first["output"], *results]},
            {"input": [*asked, *references, *results]},
            {"input": results, "previous_response_id": first["id"]},
        )
    }
    calls = "".join(f'{{"name": "get_weather", "arguments": {{"city": "{city}"}}}}' for city in ("Oslo", "Lima"))
    turn = f"assistant: (Two cities.) {first['output'][1]['content'][0]['text']}{calls}"
    assert prompts == {f"system: New.\nuser: {play.cue('everything')}\n{turn}\ntool: rain\ntool: sun\nassistant:\n"}


def test_a_stored_response_can_be_read_and_deleted(server, play):
    first = response_stream(server, input=play.cue("text"), metadata={"k": "v"})[-1]["response"]
    second = response(server, input=play.cue("answer"), previous_response_id=first["id"])
    first.pop("__verbose")
    assert server.http.get(f"/v3/responses/{first['id']}").json() == first
    assert (first["metadata"], second["previous_response_id"]) == ({"k": "v"}, first["id"])
    server.openai.responses.delete(first["id"])
    for gone in (server.openai.responses.retrieve, server.openai.responses.delete):
        with pytest.raises(openai.NotFoundError, match=first["id"]):
            gone(first["id"])
    assert "One, two" in prompt_of(response(server, input="More", previous_response_id=second["id"]))


def test_store_false_keeps_nothing(server, play):
    unkept = response(server, input=play.cue("text"), store=False)
    error = refusal(server, "responses", 404, input="More", previous_response_id=unkept["id"], stream=True)
    assert (error["code"], error["param"]) == ("previous_response_not_found", "previous_response_id")
    refusal(server, "responses", 404, input=[{"type": "item_reference", "id": unkept["output"][0]["id"]}])


@pytest.mark.parametrize(("replica", "parts"), [("web-1", ["resp", "web-1"]), ("a/b_c", ["resp"])])
def test_a_balancers_name_for_the_server_goes_into_the_id(server, replica, parts):
    created = server.openai.responses.create(model=MODEL, input="Hello", extra_headers={"X-Replica": replica})
    assert created.id.split("_")[:-1] == parts


def test_a_custom_tool_takes_and_gives_free_text(server, play):
    first = response(server, input=play.cue("custom"), tools=[PATCH_TOOL])
    assert "start: patch" in prompt_of(first) and first["tools"] == [PATCH_TOOL]
    [call] = first["output"]
    assert without_ids([call]) == [{"type": "custom_tool_call", "name": "apply_patch", "input": '*** Begin\n+ "é"'}]
    second = response(server, input=[*user("Edit"), call, result(call, play.cue("answer"))], tools=[PATCH_TOOL])
    assert '{"name": "apply_patch", "arguments": {"input": "*** Begin\\n+ \\"é\\""}}' in prompt_of(second)
    assert second["output"][-1]["content"][0]["text"] == ANSWER


def test_a_tool_in_a_namespace_comes_back_with_it(server, play):
    first = response(server, input=play.cue("namespace"), tools=[CRM])
    assert '"name": "crm__find", "description": "Customers."' in prompt_of(first)
    [call] = first["output"]
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "crm", "find")
    assert 'assistant: {"name": "crm__find"' in prompt_of(
        response(server, input=[*user("Find"), call, result(call, "")])
    )


def test_a_request_as_coding_agents_send_it(server, play):
    reply = response(
        server,
        instructions="You code.",
        input=[
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "web_search_call", "id": "ws_1", "status": "completed"},
            {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "opaque"},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Hello", "annotations": []}]},
            {"type": "message", "role": "developer", "content": "Be careful."},
            *user(play.cue("bare call")),
        ],
        tools=[{"type": "web_search"}, {"type": "function", "function": CHAT_TOOLS[0]["function"] | {"strict": None}}],
        tool_choice="auto",
        reasoning={"effort": "low", "summary": "auto"},
        include=["reasoning.encrypted_content"],
        store=False,
        prompt_cache_key="k",
        client_metadata={},
        text={"verbosity": "low"},
    )
    assert [item["name"] for item in reply["output"]] == [tool["name"] for tool in reply["tools"]] == ["get_weather"]
    prompt = prompt_of(reply)
    assert prompt.startswith("Thinking: True low\n") and "web_search" not in prompt
    assert all(text in prompt for text in ("system: You code.", "user: Hi", "assistant: Hello", "Be careful."))


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "get_weather"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "get_weather"}]},
    ],
)
def test_tool_choice_narrows_the_tools(server, play, choice):
    reply = response(server, input=play.cue("bare call"), tools=ALL_TOOLS, tool_choice=choice, max_output_tokens=200)
    assert reply["tool_choice"] == choice and reply["output"][0]["name"] == "get_weather"
    assert "apply_patch" not in prompt_of(reply)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].image_url"),
        ({"input": [{"type": "function_call", "call_id": "a"}]}, "input[0].name"),
        ({"input": [{"type": "letter"}]}, "input[0].type"),
        ({"input": [{"type": "compaction", "encrypted_content": "gAAAA"}]}, "input[0].encrypted_content"),
        ({"input": [{"type": "compaction_trigger"}, *user("Hi")]}, "input"),
        ({"input": [{"type": "item_reference", "id": "a"}] * 2}, "input"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"tools": [CRM, {"type": "function", "name": "crm__find"}]}, "tools"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"prompt": {"id": "p"}}, "prompt"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"n": 2}, "n"),
    ],
)
def test_a_bad_request_names_its_field(server, fields, param):
    assert refusal(server, "responses", **{"input": "Hello", "stream": True} | fields)["param"] == param


@pytest.mark.parametrize(
    ("reply", "text"), [("everything", "Let me look."), ("text after call", "Asked."), ("forgery", FORGERY)]
)
def test_logprobs_are_those_of_the_message_alone(server, play, reply, text):
    body = {"input": play.messages(reply), "tools": RESPONSES_TOOLS, "include": ["message.output_text.logprobs"]}
    [part] = [part for item in response(server, **body)["output"] for part in item.get("content", ())]
    assert b"".join(bytes(token["bytes"]) for token in part["logprobs"]).decode() == part["text"] == text
    events = response_stream(server, **body)
    for kind in ("delta", "done"):
        streamed = [token for e in events if e["type"] == f"response.output_text.{kind}" for token in e["logprobs"]]
        assert [token["token"] for token in streamed] == [token["token"] for token in part["logprobs"]]


def test_a_bad_schema_is_named_as_this_protocol_spells_it(server):
    text = {"format": {"type": "json_schema", "name": "n", "schema": {"$ref": "#/nowhere"}}}
    assert refusal(server, "responses", input="Hello", text=text)["param"].startswith("text.format")
