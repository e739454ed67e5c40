"""Chat and text completions on a real model, on both back ends."""

import math

import anthropic
import ollama
import pytest

from scripts.support.launcher import MODEL
from tests.end_to_end.api.protocols import (
    chat,
    chat_stream,
    completion,
    completion_stream,
    joined_message,
    message,
    refusal,
    response,
    response_stream,
    stream,
    unary,
    user,
)

STORY = user("Tell me a story.")
GREEDY = {"temperature": 0, "max_tokens": 8}
COUNTING = "1, 2, 3, 4,"


def text_of(reply, index=0):
    choice = reply["choices"][index]
    return choice["text"] if "text" in choice else choice["message"]["content"]


def test_a_stream_joins_to_the_unary_reply_and_ends_with_its_usage(small_server):
    whole = chat(small_server, messages=STORY, **GREEDY)
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = chat_stream(small_server, messages=STORY, stream_options=options, **GREEDY)
    assert joined_message(chunks) == whole["choices"][0]["message"]
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    del last["usage"]["prompt_tokens_details"], whole["usage"]["prompt_tokens_details"]  # the second is cached
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert whole["usage"]["completion_tokens"] == 8
    assert whole["usage"]["total_tokens"] == whole["usage"]["prompt_tokens"] + 8
    assert "__verbose" not in whole


def test_every_protocol_and_prefix_reaches_the_same_model(small_server):
    text = text_of(chat(small_server, messages=STORY, **GREEDY))
    assert (
        response(small_server, input=STORY, temperature=0, max_output_tokens=8)["output"][0]["content"][0]["text"]
        == text
    )
    assert message(small_server, messages=STORY, **GREEDY)["content"] == [{"type": "text", "text": text}]
    for prefix in ("/v3", "/v3/v1"):
        body = {"model": MODEL, "messages": STORY, **GREEDY}
        assert text_of(small_server.http.post(f"{prefix}/chat/completions", json=body).json()) == text


def test_a_seed_repeats_a_reply_and_no_seed_does_not(small_server):
    def sample(**seed):
        return text_of(chat(small_server, messages=STORY, temperature=2, top_k=-1, max_tokens=6, **seed))

    assert len({sample(), sample(), sample(seed=-1), sample(seed=-1)}) == 4
    assert sample(seed=7) == sample(seed=7) != sample(seed=8)
    assert sample(seed=2**62 + 1) == sample(seed=2**62 + 1)


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 0}, {"top_p": 0.001}, {"min_p": 0.9999}])
def test_sampling_from_one_token_is_greedy(small_server, narrowing):
    assert text_of(completion(small_server, prompt=COUNTING, temperature=2, max_tokens=4, **narrowing)) == " 5, "


@pytest.mark.parametrize(
    ("penalty", "least"), [("frequency_penalty", -2), ("presence_penalty", -2), ("repetition_penalty", 0.5)]
)
def test_a_higher_penalty_gives_more_different_words(small_server, penalty, least):
    def different_words(value):
        reply = completion(small_server, prompt="Once upon a time", temperature=0, max_tokens=16, **{penalty: value})
        return len(set(text_of(reply).split()))

    assert different_words(least) < different_words(2)


def test_n_gives_different_choices_streamed_or_not(small_server):
    body = {"messages": STORY, "n": 3, "temperature": 2, "seed": 1, "max_tokens": 5}
    whole, chunks = chat(small_server, **body), chat_stream(small_server, **body)
    assert [choice["index"] for choice in whole["choices"]] == [0, 1, 2]
    assert len({text_of(whole, index) for index in range(3)}) == 3
    # Not compared with the unary ones: which choices share a step changes the logits in their last digits.
    streamed = [joined_message(chunks, index) for index in range(3)]
    assert {message["role"] for message in streamed} == {"assistant"}
    assert len({message["content"] for message in streamed}) == 3
    assert sorted(c["choices"][0]["index"] for c in chunks if c["choices"][0]["finish_reason"]) == [0, 1, 2]
    assert whole["usage"]["completion_tokens"] == 15


def test_a_stop_string_across_tokens_never_reaches_the_client(small_server):
    body = {"prompt": COUNTING, "temperature": 0, "max_tokens": 20, "stop": ["never", "6, 7"]}
    whole = completion(small_server, **body)
    assert (text_of(whole), whole["choices"][0]["finish_reason"]) == (" 5, ", "stop")
    assert "".join(map(text_of, completion_stream(small_server, **body))) == " 5, "
    assert text_of(completion(small_server, **body, include_stop_str_in_output=True)) == " 5, 6, 7"


def test_the_length_of_a_reply_can_be_steered(small_server):
    def length(**body):
        reply = chat(small_server, messages=user("Say hi."), temperature=0, **body)
        return reply["usage"]["completion_tokens"]

    natural = length()
    assert length(ignore_eos=True, max_tokens=natural + 2) == natural + 2
    assert length(min_tokens=natural + 2, max_tokens=natural + 2) == natural + 2
    assert length(max_tokens=3, max_completion_tokens=1) == 1
    [comma] = unary(small_server, "tokenize", text=",")["tokens"]
    assert text_of(completion(small_server, prompt=COUNTING, stop_token_ids=[comma], **GREEDY)) == " 5"


def test_a_prompt_may_be_text_ids_or_a_list_of_either(small_server):
    ids = unary(small_server, "tokenize", text=COUNTING)["tokens"]
    body = {"temperature": 0, "max_tokens": 2, "echo": True}
    assert text_of(completion(small_server, prompt=ids, **body)) == COUNTING + " 5"
    body |= {"prompt": [ids, "10, 11, 12, 13, "], "n": 2}
    expected = [COUNTING + " 5"] * 2 + ["10, 11, 12, 13, 14"] * 2
    whole, chunks = completion(small_server, **body), completion_stream(small_server, **body)
    assert [(choice["index"], choice["text"]) for choice in whole["choices"]] == list(enumerate(expected))
    assert whole["usage"]["completion_tokens"] == 8
    streamed = ["".join(text_of(c) for c in chunks if c["choices"][0]["index"] == index) for index in range(4)]
    assert streamed == expected


def test_echo_alone_generates_nothing(small_server):
    reply = completion(small_server, prompt="Hello", echo=True, max_tokens=0)
    assert (text_of(reply), reply["usage"]["completion_tokens"]) == ("Hello", 0)


def test_a_prefilled_reply_goes_on_where_it_was_left(small_server):
    body = {
        "messages": [*user("Count."), {"role": "assistant", "content": COUNTING}],
        "temperature": 0,
        "max_tokens": 2,
    }
    assert text_of(chat(small_server, **body, continue_final_message=True)) == " 5"
    assert message(small_server, **body)["content"][0]["text"] == " 5"


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_is_refused_before_any_stream(small_server, stream):
    error = refusal(small_server, "chat/completions", messages=user("word " * 9000), stream=stream)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "messages")
    assert refusal(small_server, "responses", input="word " * 9000, stream=stream)["param"] == "input"


def test_chat_logprobs_spell_the_reply_streamed_or_not(batching_server):
    body = {"messages": STORY, "logprobs": True, "top_logprobs": 0, **GREEDY}
    whole = chat(batching_server, **body)
    tokens = whole["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(token["bytes"]) for token in tokens).decode() == text_of(whole)
    assert all(-10 < token["logprob"] <= 0 for token in tokens) and min(token["logprob"] for token in tokens) < -0.1
    chunks = [chunk["choices"][0] for chunk in chat_stream(batching_server, **body)]
    streamed = [token for choice in chunks if choice["logprobs"] for token in choice["logprobs"]["content"]]
    assert [token["token"] for token in streamed] == [token["token"] for token in tokens]


def test_completion_logprobs_have_offsets_streamed_or_not(batching_server):
    body = {"prompt": COUNTING, "logprobs": 1, "temperature": 0, "max_tokens": 3}
    logprobs = completion(batching_server, **body)["choices"][0]["logprobs"]
    assert (logprobs["tokens"], logprobs["text_offset"]) == ([" ", "5", ","], [0, 1, 2])
    assert 0.5 < math.exp(logprobs["token_logprobs"][1]) < 1
    chunks = [chunk["choices"][0]["logprobs"] for chunk in completion_stream(batching_server, **body)]
    assert [offset for chunk in chunks if chunk for offset in chunk["text_offset"]] == [0, 1, 2]


def test_every_protocol_lists_the_same_alternatives(batching_server):
    asked, client = {"model": MODEL, "top_logprobs": 20, "temperature": 0}, batching_server.openai
    chatted = client.chat.completions.create(messages=STORY, logprobs=True, max_tokens=2, **asked)
    expected = chatted.choices[0].logprobs.content
    responded = client.responses.create(input=STORY, max_output_tokens=2, **asked).output[0].content[0].logprobs
    from_ollama = ollama.Client(str(batching_server.http.base_url)).chat(
        MODEL, STORY, logprobs=True, top_logprobs=20, options={"temperature": 0, "num_predict": 2}
    )
    for tokens in (expected, responded, from_ollama.logprobs):
        assert [token.token for token in tokens] == [token.top_logprobs[0].token for token in expected]
        for token in tokens:
            values = [other.logprob for other in token.top_logprobs]
            assert values == sorted(values, reverse=True) and values[0] == token.logprob
            assert len({other.token for other in token.top_logprobs}) == 20
    events = response_stream(batching_server, input=STORY, top_logprobs=3, temperature=0, max_output_tokens=2)
    streamed = [token for event in events if event["type"].endswith("text.delta") for token in event["logprobs"]]
    assert [len(token["top_logprobs"]) for token in streamed] == [3, 3]


def test_every_protocol_takes_a_bias(batching_server):
    [comma] = unary(batching_server, "tokenize", text=",")["tokens"]
    url, bias = str(batching_server.http.base_url), {"logit_bias": {str(comma): 100}}
    asked = {"model": MODEL, "messages": STORY, "max_tokens": 2}
    assert batching_server.openai.chat.completions.create(**asked, **bias).choices[0].message.content == ",,"
    assert text_of(completion(batching_server, prompt="Once", max_tokens=2, **bias)) == ",,"
    client = anthropic.Anthropic(base_url=url, api_key="unused")
    assert client.messages.create(**asked, extra_body=bias).content[0].text == ",,"
    body = {"model": MODEL, "prompt": "Hi", "stream": False, "options": {"num_predict": 2}}
    assert batching_server.http.post("/api/generate", json=body | bias).json()["response"] == ",,"


def test_alternatives_that_a_grammar_rules_out_are_still_numbers(batching_server):
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}
    reply = chat(batching_server, messages=STORY, response_format=schema, logprobs=True, top_logprobs=20, max_tokens=2)
    values = [
        other["logprob"] for token in reply["choices"][0]["logprobs"]["content"] for other in token["top_logprobs"]
    ]
    assert values and all(-9999 <= value <= 0 for value in values)


@pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on this route
def test_echo_scores_prompts_as_an_evaluation_harness_reads_them(batching_server):
    """lm-evaluation-harness drops the last token, and calls a token greedy if no alternative is likelier."""
    prompts = [unary(batching_server, "tokenize", text=f"{COUNTING} {last}")["tokens"] for last in "59"]
    reply = batching_server.openai.completions.create(
        model=MODEL, prompt=prompts, echo=True, logprobs=1, max_tokens=1, temperature=0, seed=1234
    )
    verdicts = []
    for choice, ids in zip(reply.choices, prompts, strict=True):
        scores = choice.logprobs
        assert (len(scores.tokens), scores.token_logprobs[0], scores.top_logprobs[0]) == (len(ids) + 1, None, None)
        assert "".join(scores.tokens) == choice.text
        assert scores.top_logprobs[-2][scores.tokens[-2]] == scores.token_logprobs[-2]
        verdicts.append(scores.token_logprobs[-2] == max(scores.top_logprobs[-2].values()))
    assert verdicts == [True, False]


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echoed_offsets_point_into_the_text_streamed_or_not(batching_server, max_tokens):
    body = {"prompt": f"🌦 é {COUNTING}", "echo": True, "logprobs": 2, "max_tokens": max_tokens, "temperature": 0}
    whole = unary(batching_server, "completions", **body)
    text, scores = text_of(whole), whole["choices"][0]["logprobs"]
    assert len(scores["tokens"]) == whole["usage"]["total_tokens"] and scores["tokens"][0].startswith("bytes:\\xf0")
    for token, offset in zip(scores["tokens"], scores["text_offset"], strict=True):
        assert offset == 0 if token.startswith("bytes:") else text.startswith(token, offset)
    chunks = [chunk["choices"][0]["logprobs"] for chunk in stream(batching_server, "completions", **body)]
    for column in ("tokens", "text_offset"):
        assert [each for chunk in chunks if chunk for each in chunk[column]] == scores[column]


def test_a_beam_search_gives_its_n_best(batching_server):
    reply = completion(batching_server, prompt=COUNTING, best_of=3, n=2, max_tokens=3, logprobs=1)
    assert reply["choices"][0]["logprobs"]["tokens"] == [" ", "5", ","]
    assert text_of(reply, 0) == " 5," != text_of(reply, 1)


@pytest.mark.parametrize("field", [{"logprobs": True}, {"best_of": 2}])
def test_the_stateful_back_end_refuses_what_it_lacks(stateful_server, field):
    assert refusal(stateful_server, "chat/completions", messages=STORY, **field)["param"] in field
