import json
import os
from collections import Counter
from xml.etree import ElementTree

import pytest

from scripts.speed import chart, kernels
from scripts.speed.benchmark import measure
from scripts.speed.timings import LLAMA, SERVER, Series, Timing, report
from scripts.speed.workloads import WORKLOADS, Ask, Batch, Load, Options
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

    def load(self, how):
        self.turns.append(how)
        return self.timing.last**2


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


def test_a_start_has_its_own_row_and_its_request_follows_before_another_engine_starts():
    turns = []
    measured = measure({SERVER: Steady(1, turns), LLAMA: Steady(4, turns)}, [Batch("First", [ASK], after=Load.START)])
    assert turns == [Load.START, 1, Load.START, 4]
    assert [measured.rows[row][LLAMA].durations for row in (Load.START.value, "First")] == [[16], [4]]


def test_a_row_that_is_timed_once_is_compared_with_the_mean_of_its_baseline():
    batches = [Batch("Cold", [ASK], baseline="Warm"), Batch("Warm", [ASK]), Batch("Warm", [ASK])]
    assert " 1.000 " in report(measure({SERVER: Steady(1, [])}, batches))


@pytest.mark.parametrize(
    ("built_with", "cap", "fault"),
    [
        ("AVX_VNNI AVX512 AMX_INT8", "AVX2_VNNI", r"has AVX512, has AMX_INT8\..*NATIVE=OFF.*-DGGML_AVX_VNNI=ON"),
        ("", "AVX2_VNNI", "lacks AVX_VNNI"),
        ("AVX_VNNI", "AVX2", "has AVX_VNNI.*-DGGML_BMI2=ON$"),
    ],
)
def test_a_peer_with_more_or_fewer_instructions_than_a_laptop_is_refused(built_with, cap, fault):
    usual = ["SSE3", "AVX", "AVX2", "F16C", "FMA", "BMI2", "OPENMP", "REPACK"]
    kernels.check_peer(usual + ["AVX_VNNI"] * (cap == "AVX2_VNNI"), cap)
    with pytest.raises(ScriptError, match=fault):
        kernels.check_peer(usual + built_with.split(), cap)


def test_engines_that_read_different_prompts_are_not_compared():
    with pytest.raises(ScriptError, match="same prompts"):
        measure({SERVER: Steady(1, []), LLAMA: Steady(1, [], prompt_tokens=11)}, [Batch("Chat", [ASK])])


def test_throughput_is_all_tokens_over_the_time_of_each_batchs_slowest_request():
    assert Series([[Timing(1, 2, 5, 10), Timing(1, 4, 5, 10)], [Timing(1, 1, 5, 10)]]).tokens_per_second == 6


def test_no_timed_request_repeats_one_that_shares_its_cache():
    batches = [batch for name in WORKLOADS.keys() - {"bfcl"} for batch in WORKLOADS[name].batches(Options(words, 30))]
    asked = [(batch, (str(ask.messages), ask.fields.get("cache_salt"))) for batch in batches for ask in batch.asks]
    counts = Counter(request for _, request in asked)
    assert {counts[request] for batch, request in asked if batch.row} == {1}


def test_each_constraint_has_a_cache_of_its_own_and_its_grammar_is_compiled_beforehand():
    batches = list(WORKLOADS["constraints"].batches(Options(words)))
    salts = {(batch.row, batch.asks[0].fields["cache_salt"]) for batch in batches if batch.row}
    assert len(salts) == len(dict(salts)) == len(set(dict(salts).values())) == 6
    for before, timed in zip(batches[::2], batches[1::2], strict=True):
        assert not before.row
        assert (before.asks[0].tools, before.asks[0].fields) == (timed.asks[0].tools, timed.asks[0].fields)


@pytest.mark.parametrize("name", ["agent", "resume"])
def test_three_conversations_take_turns_and_each_extends_its_own_past(name):
    asks = [batch.asks[0] for batch in WORKLOADS[name].batches(Options(words))]
    assert [ask.conversation for ask in asks] == [0, 1, 2] * (len(asks) // 3)
    for earlier, later in zip(asks, asks[3:], strict=False):
        assert later.messages[:-1][: len(earlier.messages)] == earlier.messages
