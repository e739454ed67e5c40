"""A call or an answer that breaks its schema is tried again in hidden turns, and the client sees one ordinary reply."""

import json

import anthropic
import ollama
import openai
import pytest

from scripts.support import playback
from scripts.support.command import ScriptError
from scripts.support.launcher import MODEL, serve_model
from scripts.support.processes import wait_until
from tests.end_to_end.api import protocols, script
from tests.end_to_end.api.script import CHAT_TOOLS, LIMA, MESSAGES_TOOLS, OSLO, RESPONSES_TOOLS, call, thought

BAD = call("get_weather", '{"town": "Lima"}')
REPLIES = {
    "good": OSLO,
    "bad": BAD,
    "worse": call("get_weather", "{}"),
    "mended": thought("I see.") + "Sorry." + LIMA,
    "good and bad": "Let me look." + OSLO + BAD,
    "bad and good": BAD + OSLO,
    "both again": OSLO + LIMA,
    "question": "Which city?",
    "broken": call("get_weather", "{Lima"),
    "twice": '{"tags": ["sea", "sea"]}',
    "once": '{"tags": ["sea", "sand"]}',
}
# The variable `cues` says what the model plays in each of its turns.
TEMPLATE = (
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}"
    "{% if cues %}{{ cues[messages | selectattr('role', 'eq', 'assistant') | list | length] }}{% endif %}"
    "{{ '\\nassistant:\\n' }}{% endif %}"
)
QUESTION = protocols.user("How is the weather in Oslo and in Lima? " * 10)
IN_OSLO, IN_LIMA, AS_WRITTEN = {"city": "Oslo"}, {"city": "Lima"}, {"town": "Lima"}


@pytest.fixture(scope="module")
def play():
    return playback.build(REPLIES, "hermes3", template=TEMPLATE, context=1024)


@pytest.fixture(scope="module")
def server(play):
    with serve_model(play.folder, *script.PARSERS, "--metrics_enable") as server:
        yield server


def turns(play, *replies):
    return {"chat_template_kwargs": {"cues": [play.cue(reply) for reply in replies]}}


def ask(server, play, *replies, messages=QUESTION, **fields):
    body = {"messages": messages, "tools": CHAT_TOOLS, "inspect": True} | turns(play, *replies) | fields
    return protocols.unary(server, "chat/completions", **body)


def arguments(message):
    return [json.loads(call["function"]["arguments"]) for call in message.get("tool_calls", [])]


def outcome(reply):
    (choice,) = reply["choices"]
    return choice["message"]["content"], arguments(choice["message"]), len(reply["inspection"]["retries"])


@pytest.mark.parametrize(
    ("replies", "content", "calls"),
    [
        (["good"], None, [IN_OSLO]),
        (["bad", "mended"], None, [IN_LIMA]),
        (["bad", "worse", "mended"], None, [IN_LIMA]),
        (["bad", "question"], "Which city?", []),
        (["bad", "worse", "worse"], None, [AS_WRITTEN]),
        (["bad", "broken", "broken"], None, [AS_WRITTEN]),
        (["good and bad", "both again"], "Let me look.", [IN_OSLO, IN_LIMA]),
        (["bad and good", "mended"], None, [IN_OSLO, IN_LIMA]),
        (["good and bad", "good", "good"], "Let me look.", [IN_OSLO, AS_WRITTEN]),
        (["good and bad", "question"], "Let me look.\n\nWhich city?", [IN_OSLO]),
    ],
    ids=str,
)
def test_only_the_faulty_call_is_replaced(server, play, replies, content, calls):
    reply = ask(server, play, *replies)
    assert outcome(reply) == (content, calls, len(replies) - 1)
    (choice,) = reply["choices"]
    assert choice["finish_reason"] == ("tool_calls" if calls else "stop")
    assert "reasoning_content" not in choice["message"]

    chunks = protocols.chat_stream(server, messages=QUESTION, tools=CHAT_TOOLS, **turns(play, *replies))
    streamed = protocols.joined_message(chunks)
    assert (streamed["content"] or None, arguments(streamed)) == (content, calls)


def test_every_protocol_gets_the_mended_call(server, play):
    cues = turns(play, "good and bad", "both again")
    response = protocols.response_stream(server, input=QUESTION, tools=RESPONSES_TOOLS, **cues)[-1]["response"]
    assert [json.loads(item["arguments"]) for item in response["output"][1:]] == [IN_OSLO, IN_LIMA]

    asked = {"model": MODEL, "max_tokens": 500, "messages": QUESTION, "tools": MESSAGES_TOOLS, "extra_body": cues}
    with (
        anthropic.Anthropic(base_url=server.url, api_key="unused") as client,
        client.messages.stream(**asked) as stream,
    ):
        assert [block.input for block in stream.get_final_message().content[1:]] == [IN_OSLO, IN_LIMA]


def test_the_servers_template_variables_give_way_to_a_requests_and_a_flag_turns_retries_off(play):
    cues = json.dumps(turns(play, "bad", "mended")["chat_template_kwargs"])
    flags = ("--chat_template_kwargs", cues, "--tool_call_retries", 0, "--max_tokens_limit", play.lengths["bad"] + 9)
    with serve_model(play.folder, *script.PARSERS, *flags) as server:
        reply = ollama.Client(server.url).chat(MODEL, QUESTION, tools=CHAT_TOOLS)
        assert [call.function.arguments for call in reply.message.tool_calls] == [AS_WRITTEN]
        assert outcome(ask(server, play, "bad", "question", tool_call_retries=1)) == ("Which city?", [], 1)

        lowered = ask(server, play, "good and bad", max_tokens=500)
        assert lowered["usage"]["completion_tokens"] == play.lengths["bad"] + 9
        assert lowered["choices"][0]["finish_reason"] == "length"


def test_a_template_variable_that_the_server_sets_is_refused_at_the_start(play):
    flags = ("--chat_template_kwargs", '{"tools": []}')
    with pytest.raises(ScriptError, match="cannot set 'tools'"), serve_model(play.folder, *flags):
        pass


def test_a_request_turns_retries_off_and_a_call_in_pieces_has_none(server, play):
    reply = ask(server, play, "bad", "mended", tool_call_retries=0)
    assert outcome(reply) == (None, [AS_WRITTEN], 0)
    assert len(reply["inspection"]["breaches"]) == 1

    fields = {"tools": CHAT_TOOLS, "stream_tool_arguments": True} | turns(play, "bad", "mended")
    chunks = protocols.stream(server, "chat/completions", messages=QUESTION, **fields)
    pieces = [call["function"] for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])]
    assert json.loads("".join(piece.get("arguments", "") for piece in pieces)) == AS_WRITTEN


def test_a_retry_that_meets_a_stop_string_leaves_the_first_call(server, play):
    assert outcome(ask(server, play, "bad", "mended", stop=["."])) == (None, [AS_WRITTEN], 1)


def test_a_custom_tool_takes_its_text_under_any_name(server, play):
    tools = [{"type": "custom", "name": "get_weather"}]
    (item,) = protocols.response(server, input=QUESTION, tools=tools, **turns(play, "bad", "question"))["output"]
    assert (item["type"], item["input"]) == ("custom_tool_call", "Lima")


def test_usage_counts_the_clients_prompt_and_all_tries(server, play):
    plain, retried = ask(server, play, "bad", tool_call_retries=0), ask(server, play, "bad", "question")
    assert retried["usage"]["prompt_tokens"] == plain["usage"]["prompt_tokens"]
    assert retried["usage"]["completion_tokens"] == play.lengths["bad"] + 1 + play.lengths["question"] + 1


@pytest.mark.parametrize("spare", [0, 5])
def test_max_tokens_bounds_all_tries_and_the_first_call_then_stands(server, play, spare):
    limit = play.lengths["bad"] + 1 + spare
    reply = ask(server, play, "bad", "mended", max_tokens=limit)
    assert outcome(reply) == (None, [AS_WRITTEN], bool(spare))
    assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (limit, "tool_calls")


def test_the_first_call_stands_if_the_context_has_no_room_for_a_retry(server, play):
    room = 1024 - ask(server, play, "good")["usage"]["prompt_tokens"] - play.lengths["bad"] - 10
    messages = protocols.user(QUESTION[0]["content"] + "a " * room)
    assert outcome(ask(server, play, "bad", "mended", messages=messages)) == (None, [AS_WRITTEN], 0)


def test_each_choice_and_a_single_call_are_retried(server, play):
    reply = ask(server, play, "bad", "mended", n=3)
    assert [arguments(choice["message"]) for choice in reply["choices"]] == [[IN_LIMA]] * 3
    assert outcome(ask(server, play, "bad and good", "mended", parallel_tool_calls=False)) == (None, [IN_LIMA], 1)


def test_hidden_turns_are_not_stored_and_the_next_turn_finds_its_prefix(server, play):
    first = protocols.response(server, input=QUESTION, tools=RESPONSES_TOOLS, **turns(play, "bad", "mended"))
    result = [{"type": "function_call_output", "call_id": first["output"][0]["call_id"], "output": "Sun"}]
    fields = {"tools": RESPONSES_TOOLS} | turns(play, "bad", "question")
    stored = protocols.response(server, input=result, previous_response_id=first["id"], **fields)["usage"]
    resent = protocols.response(server, input=[*QUESTION, *first["output"], *result], **fields)["usage"]
    assert stored["input_tokens"] == resent["input_tokens"]
    assert stored["input_tokens_details"]["cached_tokens"] > first["usage"]["input_tokens"] - 48


def test_inspect_the_metrics_and_the_log_show_what_happened(server, play):
    def counts():
        calls = [server.metric("ovms_tool_calls_total", outcome=name) for name in ("breach", "replaced")]
        return [*calls, server.metric("ovms_tool_call_retries_total")]

    before, logged = counts(), len(server.log)
    inspection = ask(server, play, "bad", "worse", "mended")["inspection"]
    assert [json.loads(breach["arguments"]) for breach in inspection["breaches"]] == [AS_WRITTEN, {}]
    assert "missing" in inspection["breaches"][1]["messages"][0]
    assert "Sorry." in "".join(run["text"] for run in inspection["retries"][1])
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [2, 1, 2]
    wait_until(lambda: "breaches=2 retries=2" in server.log[logged:], 30)


TAGS = {"properties": {"tags": {"items": {"type": "string"}, "uniqueItems": True}}, "required": ["tags"]}
LOOSE = {"type": "json_schema", "json_schema": {"name": "tags", "schema": TAGS}}
CONVERSATIONS = {
    "/v1/chat/completions": {"messages": QUESTION, "response_format": LOOSE},
    "/v1/responses": {"input": QUESTION, "text": {"format": {"type": "json_schema", "name": "tags", "schema": TAGS}}},
    "/v1/messages": {"messages": QUESTION, "output_config": {"format": {"type": "json_schema", "schema": TAGS}}},
    "/api/chat": {"messages": QUESTION, "format": TAGS},
    "/api/generate": {"prompt": "Tag it.", "format": TAGS},
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", CONVERSATIONS)
def test_only_an_answer_that_fits_is_sent(server, play, route, stream):
    def post(*replies):
        body = {"model": MODEL, "stream": stream} | CONVERSATIONS[route] | turns(play, *replies)
        return server.http.post(route, json=body)

    mended, failed = post("twice", "once"), post("twice", "twice", "twice", "once")
    assert mended.status_code == 200 and "sand" in mended.text and "does not fit" not in mended.text
    assert failed.status_code == (200 if stream else 422)
    assert "must not repeat an earlier item" in failed.text and "sea" not in failed.text


def test_a_mended_answer_is_one_reply_with_its_own_logprobs(server, play):
    reply = ask(server, play, "twice", "once", tools=[], response_format=LOOSE, logprobs=True)
    [choice] = reply["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == (REPLIES["once"], "stop")
    assert "".join(each["token"] for each in choice["logprobs"]["content"][:-1]) == REPLIES["once"]
    assert reply["usage"]["completion_tokens"] == play.lengths["twice"] + play.lengths["once"] + 2


def test_a_client_raises_on_an_answer_that_does_not_fit(server, play):
    asked = {"model": MODEL, "prompt": play.cue("twice") + "\nassistant:\n", "extra_body": {"response_format": LOOSE}}
    with pytest.raises(openai.UnprocessableEntityError, match="must not repeat"):
        server.openai.completions.create(**asked)
    with pytest.raises(openai.APIError, match="does not fit the schema"):
        list(server.openai.completions.create(**asked, stream=True))


def test_a_cut_answer_and_a_call_are_not_judged_as_answers(server, play):
    [cut] = ask(server, play, "twice", response_format=LOOSE, max_tokens=4)["choices"]
    assert cut["finish_reason"] == "length" and REPLIES["twice"].startswith(cut["message"]["content"])
    assert arguments(ask(server, play, "good", response_format=LOOSE)["choices"][0]["message"]) == [IN_OSLO]


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": LOOSE | {"json_schema": LOOSE["json_schema"] | {"strict": True}}},
        {"text": {"format": {"type": "json_schema", "schema": TAGS, "strict": True}}},
        {"response_format": LOOSE, "skip_special_tokens": False},
    ],
)
def test_what_no_grammar_can_promise_is_refused_if_strict(server, fields):
    assert "uniqueItems" in protocols.refusal(server, "chat/completions", messages=QUESTION, **fields)["message"]
