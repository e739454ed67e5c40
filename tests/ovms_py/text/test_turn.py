"""How a turn is steered in each kind of markup. A script stands in for the engine, which the slow tests use."""

import asyncio
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest

from io_processing import Tool, Vocabulary
from io_processing.output.binding import OutputFormat
from io_processing.output.handover import read_handover
from io_processing.prompt import Prompt
from ovms_py.engine.protocol import Generate, Limits, Sampling, Tokens
from ovms_py.errors import InvalidRequest
from ovms_py.settings import ModelSettings, ServerSettings
from ovms_py.text.grammar.guide import Guide
from ovms_py.text.plan import Aids, choose_aids
from ovms_py.text.request import Request
from ovms_py.text.turn import Turn, TurnPlan
from tests.io_processing.output.replies import Reply

TAGS = "<think> </think> <tool_call> </tool_call> <|start|> <|channel|> <|message|> <|end|> <|return|> <eos>"
VOCABULARY = Vocabulary.of_bytes(TAGS.split())
END = VOCABULARY.require("<eos>")
CALL = '<tool_call>{"name": "stop", "arguments": {}}</tool_call>'
CPU = Limits("CPU", "batching")


class Script:
    """Each task gets the next reply, whole. A token after ¿ has a probability of a half, and any other of 1."""

    def __init__(self, replies, limits):
        self.limits, self.tasks, self._replies = limits, [], iter(replies)

    def switch(self, task):
        self.tasks.append(task)

    def cancel(self):
        pass

    async def next(self):
        ids, logprobs = [], []
        for place, part in enumerate((next(self._replies) + "<eos>").split("¿")):
            ids += (tokens := VOCABULARY.encode(part))
            logprobs += [math.log(0.5) if place else 0] + [0] * (len(tokens) - 1) if tokens else []
        most = self.tasks[-1].max_tokens
        return Tokens(ids[:most], logprobs[:most], "length" if len(ids) > most else "stop")


def play(*replies, parsers=("hermes3", "qwen3"), opening="", max_tokens=5000, limits=CPU, request=None, **aids):
    format = OutputFormat(VOCABULARY, *parsers, [END])
    processor = SimpleNamespace(output_format=format, vocabulary=VOCABULARY)
    ids = [END, *VOCABULARY.encode(opening)]
    prompt = Prompt("", ids, handover=read_handover(format, ids), tools=[Tool("stop")])
    request, script = request or Request(ids), Script(replies, limits)
    script.switch(task := Generate(ids, max_tokens, 0, request.sampling))
    guide = Guide(ModelSettings("model", None), processor, None)
    turn = Turn(TurnPlan(request, prompt, task, Aids(**aids)), script, processor, guide)

    async def read():
        return Reply.of([event async for event in turn.events()])

    reply = asyncio.run(read())
    return reply, turn, [VOCABULARY.text(*task.prompt[len(ids) :]) for task in script.tasks[1:]]


@pytest.mark.parametrize(
    ("parsers", "opening", "thought", "budget", "restart"),
    [
        (("hermes3", "qwen3"), "", "<think>abcdef", 4, "<think>abc\n</think>"),
        (("hermes3", "qwen3"), "<think>", "abcdef", 3, "abc\n</think>"),
        (("hermes3", "qwen3"), "<think>", "abcdef", 0, "\n</think>"),
        (("hermes3", "qwen3"), "<think>", "a🌦bcd", 2, "a🌦\n</think>"),
        (("hermes3", "mistral"), "[THINK]", "abcdef", 3, "abc\n[/THINK]"),
    ],
)
def test_reasoning_is_closed_at_the_budget_and_the_model_may_then_call(parsers, opening, thought, budget, restart):
    reply, turn, restarts = play(thought, CALL, parsers=parsers, opening=opening, thinking_budget=budget)
    assert restarts == [restart + "\n\n"]
    assert reply == Reply(restart.removeprefix("<think>").partition("\n")[0], "", [("stop", "{}")])
    assert turn.end == "stop"


def test_a_reasoning_channel_is_closed_at_the_budget():
    thought, answer = "<|channel|>analysis<|message|>abcdef", "<|channel|>final<|message|>Yes."
    reply, _, restarts = play(thought, answer, parsers=("gptoss", "gptoss"), thinking_budget=4)
    assert restarts == ["<|channel|>analysis<|message|>abc<|end|><|start|>assistant"]
    assert reply == Reply("abc", "Yes.")


def test_reasoning_within_the_budget_is_left_alone_and_a_second_block_gets_no_new_one():
    assert play("<think>ab</think>A long answer.", thinking_budget=9)[::2] == (Reply("ab", "A long answer."), [])
    assert play("<think>abcd", "<think>efgh", "Yes.", thinking_budget=3)[0] == Reply("ab", "Yes.")


@pytest.mark.parametrize("lack", [{"max_tokens": 5}, {"limits": replace(CPU, max_prompt=5)}], ids=str)
def test_reasoning_goes_on_if_there_is_no_room_to_restart(lack):
    reply, _, restarts = play("<think>abcd", thinking_budget=3, **lack)
    assert (reply, restarts) == (Reply("abcd"), [])


@pytest.mark.parametrize(
    ("parsers", "written", "restart", "content"),
    [
        (("hermes3", "qwen3"), f"¿{CALL}", "", "No."),
        (("hermes3", "qwen3"), f"<think>¿Hm.</think>\n¿{CALL}", "<think>Hm.</think>\n", "No."),
        (("hermes3", "qwen3"), f"¿Well. ¿{CALL}", "Well. ", "Well. No."),
        (("hermes3", "qwen3"), '<tool_call>[¿{"name": "stop", "arguments": {}}]</tool_call>', "", "No."),
        (("hermes3", "qwen3"), '¿{"name": "stop", "arguments": {}}', "", "No."),
        (("pythonic", None), "¿[stop()]", "", "No."),
        (
            ("gptoss", "gptoss"),
            "<|channel|>¿commentary to=functions.stop<|message|>{}",
            "<|channel|>final<|message|>",
            "No.",
        ),
    ],
)
def test_an_unlikely_call_gives_way_to_words(parsers, written, restart, content):
    reply, turn, restarts = play(written, "No.", parsers=parsers, min_call_probability=0.6)
    assert (reply.content, reply.calls, restarts) == (content, [], [restart])
    assert (turn.withheld.name, turn.withheld.probability) == ("stop", pytest.approx(0.5))
    assert turn.spent > len(turn.tokens)
    assert play(written, parsers=parsers, min_call_probability=0.4)[0].calls == [("stop", "{}")]


def test_only_the_opening_of_the_first_call_is_weighed():
    written = CALL.replace("stop", "¿stop").replace("{}", "¿{}") + "¿" + CALL
    assert len(play(written, min_call_probability=0.9)[0].calls) == 2


def test_a_withheld_call_does_not_come_back_after_the_words():
    reply, turn, _ = play(f"¿{CALL}", f"No.{CALL} More.", min_call_probability=0.6)
    assert (reply, turn.end) == (Reply("", "No."), "stop")


def test_text_that_looked_like_a_stop_string_is_sent_once_before_a_withheld_call():
    request = Request([], stop=["Well, then"])
    assert play(f"Well,¿{CALL}", "no.", request=request, min_call_probability=0.6)[0].content == "Well,no."


def test_a_loop_ends_for_its_length_and_a_table_goes_on():
    reply, turn, _ = play("It began well. " + "And so on. " * 300, ends_loops=True)
    assert (turn.end, len(reply.content) // 100) == ("length", 10)
    for text in ("".join(f"| {row} | no | no | no | no |\n" for row in range(120)), "a" * 1000):
        assert play(text, ends_loops=True)[0].content.strip() == text.strip()


def test_a_loop_runs_to_min_tokens():
    _, turn, _ = play("ab" * 1500, request=Request([], Sampling(min_tokens=2048)), ends_loops=True)
    assert len(turn.tokens) == 2048


@pytest.mark.parametrize(
    ("sampling", "limits"),
    [(Sampling(), replace(CPU, conflicts={("logprobs",): "not here"})), (Sampling(best_of=2), CPU)],
)
def test_only_the_requests_own_demand_is_refused(sampling, limits):
    prompt, server = Prompt("", [], tools=[Tool("stop")]), ServerSettings(min_tool_call_probability=0.9)
    assert choose_aids(Request([]), prompt, server, CPU).min_call_probability == 0.9
    assert choose_aids(Request([], sampling), prompt, server, limits).min_call_probability == 0
    with pytest.raises(InvalidRequest):
        choose_aids(Request([], sampling, min_tool_call_probability=0.9), prompt, server, limits)
