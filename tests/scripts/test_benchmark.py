import json
import os
from xml.etree import ElementTree

import pytest

from scripts.speed import chart
from scripts.speed.benchmark import measure
from scripts.speed.timings import LLAMA, SERVER, Series, Timing, report
from scripts.speed.workloads import WORKLOADS, Ask, Batch, Options
from scripts.support.command import ScriptError

ASK = Ask([{"role": "user", "content": "Hi"}], max_tokens=4)


class Steady:
    """Takes the same time over every request."""

    pid = os.getpid()

    def __init__(self, seconds, turns, prompt_tokens=10):
        self.timing, self.turns = Timing(seconds / 2, seconds, prompt_tokens, 4), turns

    def run(self, asks):
        self.turns.append(self.timing.last)
        return [self.timing for _ in asks]


def words(ask):
    return len(json.dumps(ask.messages).split())


def test_engines_alternate_and_warm_ups_are_not_counted():
    turns = []
    batches = [Batch(None, [ASK]), Batch("Chat", [ASK]), Batch("Chat", [ASK])]
    measured = measure({SERVER: Steady(1, turns), LLAMA: Steady(4, turns)}, batches)
    assert turns == [1, 4, 4, 1, 1, 4]
    assert measured.rows["Chat"][SERVER].durations == [1, 1]
    assert measured.peak_bytes[SERVER] > 10_000_000
    assert "0.250 (0.25 to 0.25)" in report(measured)
    bars = ElementTree.fromstring(chart.draw(measured)).findall("{*}rect[@x]")
    assert int(bars[1].get("width")) == 4 * int(bars[0].get("width"))


def test_the_peer_counts_with_its_fastest_flags():
    engines = {SERVER: Steady(1, []), f"{LLAMA} -fa on": Steady(4, []), f"{LLAMA} -fa off": Steady(2, [])}
    assert " 0.500 " in report(measure(engines, [Batch("Chat", [ASK])]))


def test_a_row_is_compared_with_its_baseline():
    class Quickening(Steady):
        def run(self, asks):
            return [Timing(1, self.turns.pop(0), 10, 4)]

    batches = [Batch("Cold", [ASK]), Batch("Resumed", [ASK], baseline="Cold")]
    assert " 0.125 " in report(measure({SERVER: Quickening(1, [8, 1])}, batches))


def test_engines_that_read_different_prompts_are_not_compared():
    with pytest.raises(ScriptError, match="same prompts"):
        measure({SERVER: Steady(1, []), LLAMA: Steady(1, [], prompt_tokens=11)}, [Batch("Chat", [ASK])])


def test_throughput_is_all_tokens_over_the_time_of_each_batchs_slowest_request():
    assert Series([[Timing(1, 2, 5, 10), Timing(1, 4, 5, 10)], [Timing(1, 1, 5, 10)]]).tokens_per_second == 6


def test_no_request_is_repeated():
    batches = [batch for name in WORKLOADS.keys() - {"bfcl"} for batch in WORKLOADS[name].batches(Options(words, 30))]
    asked = [json.dumps(ask.messages) for batch in batches for ask in batch.asks]
    assert len(set(asked)) == len(asked)


@pytest.mark.parametrize("name", ["agent", "resume"])
def test_three_conversations_take_turns_and_each_extends_its_own_past(name):
    asks = [batch.asks[0] for batch in WORKLOADS[name].batches(Options(words))]
    assert [ask.conversation for ask in asks] == [0, 1, 2] * (len(asks) // 3)
    for earlier, later in zip(asks, asks[3:], strict=False):
        assert later.messages[:-1][: len(earlier.messages)] == earlier.messages
