"""Bodies as people send them, past the limits, and broken at random."""

import http.client
import json
from functools import reduce

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovms_py.api import limits
from scripts.support.launcher import MODEL
from tests.end_to_end.api.protocols import prompt_of, read_events, refusal, user
from tests.end_to_end.api.script import CHAT_TOOLS, MESSAGES_TOOLS, RESPONSES_TOOLS
from tests.support.fuzzing import fuzzed

TEXT = json.dumps({"model": MODEL, "messages": user("Grüße")}, ensure_ascii=False, indent=2)


def send(server, content, **headers):
    return server.http.post("/v1/chat/completions", content=content, headers=headers)


def with_field(value):
    return f'{TEXT[:-1]}, "extra": {value}}}'


@pytest.mark.parametrize("kind", [None, "application/x-www-form-urlencoded", "text/plain", "application/json; v=1"])
def test_any_content_type_will_do(server, kind):
    assert "Grüße" in prompt_of(send(server, TEXT, **({"Content-Type": kind} if kind else {})).json())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_as_windows_saves_it(server, encoding):
    assert "Grüße" in prompt_of(send(server, TEXT.replace("\n", "\r\n").encode(encoding)).json())


@pytest.mark.parametrize(
    ("written", "read"),
    [("cut \\ud83d", "cut \ufffd"), ("\\ud83d\\ude00", "😀"), ("a\\u0000b", "a\0b"), ("two\nlines", "two\nlines")],
)
def test_odd_characters_reach_the_prompt(server, written, read):
    assert prompt_of(send(server, TEXT.replace("Grüße", written)).json()) == f"user: {read}\nassistant:\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not valid JSON"),
        (TEXT[:-1] + ",}", "line 9"),
        ("[]", "must be a JSON object"),
        (TEXT.encode("cp1252"), "not valid UTF-8 at byte"),
        (with_field("NaN"), "not a finite number"),
        (with_field("-Infinity"), "not a finite number"),
        (with_field("1e999"), "not a finite number"),
        (with_field("9" * 5000), "digits"),
        (with_field("[" * 100_000), "levels deep"),
        (with_field('{"a":' * 100_000), "levels deep"),
        (with_field(f"[{'0,' * limits.JSON_VALUES}0]"), "values"),
    ],
    ids=lambda value: value[-20:] if isinstance(value, str) else "bytes",
)
def test_a_body_that_cannot_be_read_gets_the_cause(server, content, cause):
    response = send(server, content)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_a_compressed_body_is_refused(server):
    assert send(server, TEXT, **{"Content-Encoding": "gzip"}).status_code == 415


def test_too_large_a_body_is_refused_unread(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    size = limits.BODY_BYTES + limits.IMAGE_BYTES + 1
    connection.request("POST", "/v1/messages", headers={"Content-Length": str(size)})
    response = connection.getresponse()
    assert (response.status, json.load(response)["error"]["type"]) == (413, "request_too_large")
    connection.close()


def test_the_size_limit_is_exact_also_without_a_stated_length(server):
    body = TEXT.encode().ljust(limits.BODY_BYTES)
    assert send(server, iter([body])).status_code == 200
    assert send(server, iter([body, b" "])).status_code == 413


@pytest.mark.parametrize(
    ("field", "value", "limit"),
    [
        ("messages", user("a") * (limits.MESSAGES + 1), limits.MESSAGES),
        ("tools", CHAT_TOOLS * (limits.TOOLS + 1), limits.TOOLS),
        ("stop", ["a"] * (limits.STOP_STRINGS + 1), limits.STOP_STRINGS),
        ("stop", "a" * (limits.STOP_LENGTH + 1), limits.STOP_LENGTH),
        ("n", limits.CHOICES + 1, limits.CHOICES),
        ("logit_bias", dict.fromkeys(range(limits.BIASED_TOKENS + 1), 1), limits.BIASED_TOKENS),
    ],
    ids=["messages", "tools", "stops", "stop", "n", "biases"],
)
def test_a_count_past_its_limit_is_refused_with_the_limit(server, field, value, limit):
    error = refusal(server, "chat/completions", **{"messages": user("a"), field: value})
    assert error["param"] == field and str(limit) in error["message"]


@pytest.mark.parametrize("arguments", ['{"a": NaN}', '{"a": "\\ud800"}', f'{{"a": {"9" * 5000}}}', "[" * 5000, "{"])
def test_json_inside_a_string_gives_no_500_either(server, arguments):
    call = {"id": "a", "function": {"name": "f", "arguments": arguments}}
    messages = [*user("a"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a"}]
    assert send(server, json.dumps({"model": MODEL, "messages": messages})).status_code in (200, 400)


SAMPLING = {"max_tokens": 3, "temperature": 1, "top_p": 1, "top_k": 5, "min_p": 0, "seed": 1, "n": 1, "stop": ["x"]}
SAMPLING |= {"min_tokens": 0, "best_of": 1, "repetition_penalty": 1, "stop_token_ids": [5], "stream": False}
PAST_CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
SEEDS = {
    "/v1/chat/completions": {
        "messages": [
            *user([{"type": "text", "text": "Hi"}]),
            {"role": "assistant", "content": None, "tool_calls": [PAST_CALL]},
            {"role": "tool", "tool_call_id": "a", "content": "b"},
        ],
        "tools": CHAT_TOOLS,
        "tool_choice": "auto",
        "response_format": {"type": "text"},
        "chat_template_kwargs": {"enable_thinking": True},
        "logprobs": True,
        "top_logprobs": 2,
        "logit_bias": {"5": 1},
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "reasoning": {"effort": "low"},
    },
    "/v1/completions": {"prompt": ["Hi", [1, 2]], "echo": False, "logprobs": 1},
    "/v1/responses": {
        "input": [
            *user("Hi"),
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
            {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": "b"},
        ],
        "tools": [*RESPONSES_TOOLS, {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "c"}]}],
        "text": {"format": {"type": "text"}},
        "metadata": {"a": "b"},
    },
    "/v1/messages": {
        "system": "Be brief.",
        "messages": [
            *user("Hi"),
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {"a": 1}}]},
            *user([{"type": "tool_result", "tool_use_id": "a", "content": "b"}]),
        ],
        "tools": MESSAGES_TOOLS,
        "tool_choice": {"type": "auto"},
    },
}
ODDITIES = [
    None,
    True,
    0,
    -1,
    2,
    1e-320,
    1e308,
    2**32,
    2**64,
    -(10**300),
    float("nan"),
    "",
    "\0",
    "\ud800",
    "<|im_end|>",
]
ODDITIES += ["assistant", "system", "text", "{{ 1 }}", [], [[]], [None], {}, {"type": []}, {"\ud800": {"type": {}}}]


def places(value, path=()):
    members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for key, member in members for place in [(*path, key), *places(member, (*path, key))]]


@st.composite
def damaged_requests(draw):
    route = draw(st.sampled_from(sorted(SEEDS)))
    body = json.loads(json.dumps({"model": MODEL} | SAMPLING | SEEDS[route] | {"stream": draw(st.booleans())}))
    *path, last = draw(st.sampled_from(places(body)))
    reduce(lambda value, key: value[key], path, body)[last] = draw(st.sampled_from(ODDITIES))
    return route, body


@pytest.fixture(scope="module")
def description(server):
    return server.http.get("/openapi.json").json()


@fuzzed(250)
@given(request=damaged_requests())
def test_a_damaged_request_gets_a_whole_reply_or_a_4xx_as_described(server, description, request):
    route, body = request
    response = server.http.post(route, content=json.dumps(body))
    assert response.status_code in (200, 400, 404), response.text
    described = description["paths"][route]["post"]["responses"]["200" if response.is_success else "4XX"]
    content = described["content"][response.headers["content-type"].partition(";")[0]]
    if response.headers["content-type"] == "application/json":
        jsonschema.Draft202012Validator(content["schema"] | {"components": description["components"]}).validate(
            response.json()
        )
    else:
        assert not [event for event in read_events(response.text.splitlines()) if "error" in event]


def test_the_description_is_true_to_the_server_and_comes_with_no_page_from_the_network(server, description):
    for route, seed in SEEDS.items():
        schema = description["paths"][route]["post"]["requestBody"]["content"]["application/json"]["schema"]
        validator = jsonschema.Draft202012Validator(schema | {"components": description["components"]})
        body = {"model": MODEL} | SAMPLING | seed
        assert validator.is_valid(body) and server.http.post(route, json=body).is_success
        assert not validator.is_valid(body | {"temperature": 3})
    assert '"422"' not in json.dumps(description)
    assert server.http.get("/docs").status_code == server.http.get("/redoc").status_code == 404
