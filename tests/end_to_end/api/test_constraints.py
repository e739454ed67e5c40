"""A field that constrains the reply is honoured or refused, whichever server or route it comes from."""

import json
import re

import pytest

from scripts.support.launcher import MODEL
from tests.end_to_end.api import protocols
from tests.end_to_end.api.script import CHAT_TOOLS, MESSAGES_TOOLS, REPLIES

ANSWER = {"river": "Nile"}  # which the model would never write by itself
SCHEMA = {"type": "object", "properties": {"river": {"const": "Nile"}}, "required": ["river"]}
ROUTES = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/api/chat", "/api/generate"]
each_route = pytest.mark.parametrize("route", ROUTES)


def post(server, route, question, **fields):
    key = {"completions": "prompt", "api/generate": "prompt", "responses": "input"}.get(re.sub("^/(v1/)?", "", route))
    asked = {key: question} if key else {"messages": protocols.user(question)}
    limit = {"max_tokens": 200, "options": {"num_predict": 200}}
    return server.http.post(route, json={"model": MODEL, "stream": False, **asked, **limit, **fields})


def text_of(response):
    match response.json():
        case (
            {"choices": [{"message": {"content": text}} | {"text": text}]}
            | {"output": [{"content": [{"text": text}]}]}
            | {"content": [{"text": text}]}
            | {"message": {"content": text}}
            | {"response": text}
        ):
            return text
    raise AssertionError(response.text)


@each_route
@pytest.mark.parametrize(
    "fields",
    [
        {"json_schema": SCHEMA},
        {"json_schema": json.dumps(SCHEMA)},
        {"json_schema": {"name": "river", "schema": SCHEMA}},
        {"json_schema": SCHEMA, "response_format": {"type": "json_object"}},
        {"json_schema": SCHEMA, "response_format": {"type": "text"}},
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"response_format": {"type": "json_object", "json_schema": SCHEMA}},
        {"response_format": {"type": "json_object", "json_schema": {"name": "river", "schema": SCHEMA}}},
        {"response_format": {"type": "json_object", "value": SCHEMA}},
        {"response_format": {"type": "json_schema", "schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "river", **SCHEMA}}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "river"}, "schema": SCHEMA}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}, "format": SCHEMA},
        {"format": SCHEMA},
        {"text": {"format": {"type": "json_schema", "name": "river", "schema": SCHEMA}}},
        {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        {"output_format": {"type": "json_schema", "schema": SCHEMA}},
    ],
)
def test_a_schema_is_enforced_in_every_spelling(server, play, route, fields):
    assert json.loads(text_of(post(server, route, play.cue("json"), **fields))) == ANSWER


@each_route
@pytest.mark.parametrize(
    "fields",
    [
        {"regex": "a+"},
        {"ebnf": 'root ::= "a"'},
        {"grammar": 'root ::= "a"'},
        {"structural_tag": '{"type": "structural_tag"}'},
        {"allowed_token_ids": [1]},
        {"bad_words": ["two"]},
        {"stop_regex": "t.o"},
        {"logits_processors": ["a.b"]},
        {"custom_logit_processor": "{}"},
        {"allowed_tools": ["get_time"]},
        {"json_schema": "a river"},
        {"json_schema": SCHEMA, "format": {"type": "array"}},
        {"tool_choice": "required"},
    ],
    ids="+".join,
)
def test_what_cannot_be_honoured_is_refused_by_name(server, play, route, fields):
    response = post(server, route, play.cue("text"), **fields)
    assert response.status_code == 400 and all(field in response.text for field in fields)


@each_route
def test_hints_and_empty_values_ask_for_nothing(server, play, route):
    empty = {"json_schema": "", "regex": None, "bad_words": [], "grammar": "", "format": "", "text": "mine"}
    hints = {"cache_prompt": True, "max_tool_calls": 1, "prediction": {"content": "a"}, "thread": {"type": "create"}}
    question = play.cue("text") + ("\nassistant:\n" if route == "/v1/completions" else "")
    assert text_of(post(server, route, question, **empty, **hints)) == REPLIES["text"]


@pytest.mark.parametrize(("route", "tools"), [("/v1/messages", MESSAGES_TOOLS), ("/api/chat", CHAT_TOOLS)])
def test_parallel_tool_calls_also_holds_in_protocols_that_lack_it(server, play, route, tools):
    reply = post(server, route, play.cue("everything"), tools=tools, parallel_tool_calls=False).text
    assert "Oslo" in reply and "Lima" not in reply


@pytest.mark.parametrize(
    "fields", [{"thread": {"type": "continue", "previous_message_id": "msg_1"}}, {"compaction": {"type": "summarize"}}]
)
def test_messages_refuses_state_that_the_server_does_not_keep(server, fields):
    error = protocols.refusal(server, "messages", messages=protocols.user("Hello"), **fields)
    assert next(iter(fields)) in error["message"]


@pytest.mark.parametrize("definition", ["[0-9]{3}|none", "^[0-9]{3}$"])
def test_a_custom_tools_regular_expression_is_enforced(server, play, definition):
    grammar = {"type": "grammar", "syntax": "regex", "definition": definition}
    tools = [{"type": "custom", "name": "apply_patch", "format": grammar}]
    reply = protocols.response(server, input=play.cue("custom"), tools=tools, max_output_tokens=200)
    assert re.fullmatch(definition, reply["output"][0]["input"])
