"""SmolLM2-135M, which cannot follow a schema unaided, on each back end."""

import json
from datetime import date
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from scripts.support.launcher import MODEL
from tests.support.chat import post_chat, reply_to, stream_chat, streamed_text

pytestmark = pytest.mark.slow

TRIP = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "days": {"type": "integer", "minimum": 2, "maximum": 9},
        "by": {"enum": ["rail", "sea"]},
    },
    "required": ["city", "days", "by"],
    "additionalProperties": False,
}
TRIP_FORMAT = {"type": "json_schema", "json_schema": {"name": "trip", "schema": TRIP}}
TOOLS = [
    {"type": "function", "function": {"name": "plan_trip", "parameters": TRIP}},
    {"type": "function", "function": {"name": "get_time"}},
]
QUESTION = "Plan a trip to Oslo."


class Stop(BaseModel):
    on: date
    nights: int = Field(ge=1, le=3)


class Tour(BaseModel):
    kind: Literal["walk", "ride"] | bool
    stops: list[Stop] = Field(min_length=1, max_length=1)


def calls(server, **fields):
    response = post_chat(server, QUESTION, tools=TOOLS, max_tokens=120, **fields)
    assert response.status_code == 200, response.text
    [choice] = response.json()["choices"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    functions = [call["function"] for call in choice["message"]["tool_calls"]]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def test_a_schema_is_followed_only_when_it_is_enforced(small_server):
    question = f"{QUESTION} Answer in JSON that fits this schema: {json.dumps(TRIP)}"
    with pytest.raises((ValueError, jsonschema.ValidationError)):
        jsonschema.validate(json.loads(reply_to(small_server, question, max_tokens=40)), TRIP)
    with stream_chat(small_server, QUESTION, response_format=TRIP_FORMAT) as events:
        jsonschema.validate(json.loads(streamed_text(events)), TRIP)


def test_every_sampled_choice_is_valid(batching_server):
    response = post_chat(batching_server, QUESTION, response_format=TRIP_FORMAT, n=6, temperature=2, seed=1)
    trips = [json.loads(choice["message"]["content"]) for choice in response.json()["choices"]]
    jsonschema.validate(trips, {"items": TRIP, "minItems": 6})
    assert any(trip != trips[0] for trip in trips)


def test_the_openai_client_parses_a_pydantic_model(batching_server):
    messages = [{"role": "user", "content": "Plan a tour with one stop."}]
    completion = batching_server.openai.chat.completions.parse(
        model=MODEL, messages=messages, response_format=Tour, temperature=0, max_tokens=100
    )
    assert isinstance(completion.choices[0].message.parsed.stops[0].on, date)


def test_json_object(batching_server):
    """Nothing makes a model close an object, so this one is given a short one to copy, with words around it."""
    question = 'Repeat after me: The answer is {"rain": true}, I think.'
    assert not reply_to(batching_server, question, max_tokens=3).lstrip().startswith("{")
    response = post_chat(batching_server, question, response_format={"type": "json_object"}, max_tokens=150)
    [choice] = response.json()["choices"]
    assert choice["finish_reason"] == "stop"
    assert isinstance(json.loads(choice["message"]["content"]), dict)


def test_a_structural_tag_format(batching_server):
    format = {"type": "tag", "begin": "Days: ", "content": {"type": "regex", "pattern": "[2-4]"}, "end": "."}
    assert reply_to(batching_server, QUESTION, response_format=format) in ("Days: 2.", "Days: 3.", "Days: 4.")


def test_a_named_tool_is_called_with_the_built_in_prompt(small_server):
    [(name, arguments)] = calls(small_server, tool_choice={"type": "function", "function": {"name": "plan_trip"}})
    assert name == "plan_trip"
    jsonschema.validate(arguments, TRIP)


def test_a_tool_without_parameters_can_be_forced(batching_server):
    assert calls(batching_server, tool_choice={"type": "function", "function": {"name": "get_time"}}) == [
        ("get_time", {})
    ]


def test_one_call_is_required(batching_server):
    [(name, arguments)] = calls(batching_server, tool_choice="required", parallel_tool_calls=False)
    jsonschema.validate(arguments, {"plan_trip": TRIP, "get_time": {"const": {}}}[name])


@pytest.mark.parametrize("fields", [{"ignore_eos": True}, {"min_tokens": 5}, {"best_of": 2}], ids=str)
def test_what_the_engine_cannot_combine_with_a_grammar_is_refused(batching_server, fields):
    response = post_chat(batching_server, QUESTION, response_format=TRIP_FORMAT, **fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, *fields)
