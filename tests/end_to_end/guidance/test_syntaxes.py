"""Each syntax, on a playback model that wants to say something else."""

import json
from types import SimpleNamespace

import jsonschema
import pytest
from pydantic import BaseModel, Field

from io_processing.formats import FAMILIES
from scripts.support import playback
from scripts.support.launcher import serve_model
from tests.io_processing.output.replies import write_calls
from tests.support.chat import post_chat

pytestmark = pytest.mark.slow

TRIP = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Tromsø"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
}
GOOD, BAD = {"days": 3, "city": "Tromsø"}, {"city": "Paris", "days": 30}
PROSE = "No tool is needed."
SYNTAXES = ["hermes3", "devstral", "qwen3coder", "lfm2", "gemma4", "gptoss"]
THOUGHT = "Say {nothing}."
# The reasoning parser of each model that thinks, and how it writes its thought.
THINKERS = {
    "hermes3": ("qwen3", f"⟦<think>⟧\n{THOUGHT}\n⟦</think>⟧\n\n"),
    "gptoss": ("gptoss", f"⟦<|channel|>⟧analysis⟦<|message|>⟧{THOUGHT}⟦<|end|>⟧⟦<|start|>⟧assistant"),
}


class Tree(BaseModel):
    size: int = Field(ge=0, le=5)
    twig: "Tree | None"


def tools(**options):
    return [{"type": "function", "function": {"name": "plan", "parameters": TRIP, **options}}]


@pytest.fixture(scope="module", params=SYNTAXES)
def ask(request):
    """Gives a reply's message and the arguments of its calls. Only the hermes3 model is guided by the flag."""
    family, tags = FAMILIES[request.param], playback.TAGS[request.param]
    speaker = SimpleNamespace(control={*tags["special"], *tags["added"]}, format=SimpleNamespace(family=family))
    replies = {name: write_calls(speaker, [("plan", value)]) for name, value in (("good", GOOD), ("bad", BAD))}
    replies["prose"] = ("⟦<|channel|>⟧final⟦<|message|>⟧" if family.name == "gptoss" else "") + PROSE
    replies["tree"] = replies["prose"].replace(PROSE, '{"size": 1, "twig": {"size": 7, "twig": null}}')
    reasoning_parser, thoughts = THINKERS.get(family.name, ("none", ""))
    model = playback.build({name: thoughts + reply for name, reply in replies.items()}, family.name)
    flags = ["--tool_parser", family.name, "--reasoning_parser", reasoning_parser]
    flags += ["--enable_tool_guided_generation", str(family.name == "hermes3").lower()]

    def ask(reply, **fields):
        response = post_chat(server, model.cue(reply), max_tokens=400, **fields)
        assert response.status_code == 200, response.text
        [choice] = response.json()["choices"]
        assert choice["finish_reason"] != "length", choice
        message = choice["message"]
        assert message.get("reasoning_content", "").strip() == (THOUGHT if thoughts else "")
        calls = [json.loads(call["function"]["arguments"]) for call in message.get("tool_calls", [])]
        tokens = response.json()["usage"]["completion_tokens"]
        is_as_scripted = tokens == model.lengths[reply] + 1
        return SimpleNamespace(**message | {"calls": calls, "is_as_scripted": is_as_scripted})

    with serve_model(model.folder, *flags) as server:
        yield ask


def assert_one_valid_call(reply):
    [arguments] = reply.calls
    jsonschema.validate(arguments, TRIP)


def test_a_call_is_forced_on_a_model_that_wants_to_talk(ask):
    reply = ask("prose", tools=tools(), tool_choice="required", parallel_tool_calls=False)
    assert_one_valid_call(reply)
    assert reply.content is None


def test_a_strict_tool_corrects_a_call_that_the_model_starts(ask):
    assert_one_valid_call(ask("bad", tools=tools(strict=True), parallel_tool_calls=False))


def test_a_strict_tool_leaves_prose_and_valid_calls_as_they_are(ask):
    prose, call = (ask(reply, tools=tools(strict=True)) for reply in ("prose", "good"))
    assert (prose.content, prose.calls, call.calls) == (PROSE, [], [GOOD])
    assert call.is_as_scripted  # its tags came as their own tokens


def test_the_flag_decides_for_a_tool_that_is_not_strict(ask, request):
    reply = ask("bad", tools=tools(), parallel_tool_calls=False)
    if request.node.callspec.id == "hermes3":
        assert_one_valid_call(reply)
        assert ask("bad", tools=tools(), min_tokens=2).calls == [BAD]  # a request that rules a grammar out
    else:
        assert reply.calls == [BAD]


def test_a_response_format_is_forced_on_a_model_that_wants_to_talk(ask):
    reply = ask("prose", response_format={"type": "json_schema", "json_schema": {"name": "trip", "schema": TRIP}})
    jsonschema.validate(json.loads(reply.content), TRIP)


def test_a_recursive_schema_holds_at_every_depth(ask):
    wrapper = {"name": "tree", "schema": Tree.model_json_schema()}
    assert Tree.model_validate_json(
        ask("tree", response_format={"type": "json_schema", "json_schema": wrapper}).content
    ).twig
