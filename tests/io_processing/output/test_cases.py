"""The model-labelled replies in tests/cases."""

import json

import pytest

from io_processing import ToolCall
from tests.io_processing.output.replies import CASES, TOOLS, Model, Reply

each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])


def play(case, sizes):
    """The model, a fresh parser and the reply's ids."""
    model = Model(case["tool_parser"], case["reasoning_parser"])
    parser = model.parser(case["prompt_tail"], [TOOLS[name] for name in case["tools"]])
    return model, parser, model.encode(case["output"], sizes) + ([model.eos] if case["end"] == "stop" else [])


@each_case
def test_reply_is_as_labelled(case):
    _, parser, ids = play(case, sizes=[4, 1, 7])
    cut = case["end"] == "length"
    reply = Reply.of(parser.feed(ids) + parser.finish(cut=cut))

    expected = dict(case["expect"])
    assert expected.pop("content_contains", "") in reply.content
    found = {
        "reasoning": reply.reasoning.strip(),
        "content": reply.content.strip(),
        "tool_calls": [{"name": name, "arguments": arguments} for name, arguments in reply.values],
        "finish_reason": "length" if cut else "tool_calls" if reply.calls else "stop",
    }
    assert json.dumps({key: found[key] for key in expected}) == json.dumps(expected)  # as text, since True == 1
    assert not (reply.calls and reply.content.isspace())


@each_case
def test_a_byte_at_a_time_gives_the_same_reply_as_all_at_once(case):
    cut = case["end"] == "length"
    _, whole, ids = play(case, sizes=[10_000])
    _, stream, single_bytes = play(case, sizes=[1])
    streamed = [event for token in single_bytes for event in stream.feed([token])] + stream.finish(cut=cut)
    assert Reply.of(streamed) == Reply.of(whole.feed(ids) + whole.finish(cut=cut))


# Nothing shows that the arguments of the last call in these are whole, until the turn ends.
OPEN_ENDED = {"devstral-empty-arguments", "gptoss-preamble-and-two-calls", "glm45-missing-end-tag"}
# An answer without tags is known to be wholly a call only then, too.
OPEN_ENDED |= {"hermes3-bare-json-is-a-call", "hermes3-untagged-envelope", "hermes3-fenced-envelope"}
OPEN_ENDED |= {"gemma4-tool-calls-object"}
# Another syntax's body has to fill the family's tags.
OTHER_BODIES = {"qwen3coder-json-envelope", "hermes3-xml-body", "gemma4-round-brackets", "gemma4-keyword-arguments"}
OTHER_BODIES |= {"gemma4-bare-colon", "gemma4-no-call-word"}
CALL_CLOSERS = ("}", ")", "</function>", "</atem:invoke>")
AFTER_NO_ARGUMENTS = ("[ARGS][TOOL_CALLS]", "<｜tool▁sep｜><｜tool▁call▁end｜>")


@pytest.mark.parametrize("case", [case for case in CASES if case["expect"]["tool_calls"]], ids=lambda case: case["id"])
def test_each_call_is_sent_on_the_token_that_closes_it(case):
    model, parser, ids = play(case, sizes=[1])
    closers = ("</tool_call>",) if case["tool_parser"] == "glm45" else CALL_CLOSERS + AFTER_NO_ARGUMENTS
    closers = model.format.family.syntax.end if case["id"] in OTHER_BODIES else closers
    sent = 0
    for length, token in enumerate(ids, start=1):
        if any(isinstance(event, ToolCall) for event in parser.feed([token])):
            sent += 1
            assert model.vocabulary.text(*ids[:length]).endswith(closers)
    assert sent == len(case["expect"]["tool_calls"]) - (case["id"] in OPEN_ENDED)
