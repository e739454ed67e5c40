import json
from collections import Counter

import pytest

from scripts.accuracy import aids, breaches, card, compare, results, scores
from scripts.accuracy.cases import Case, sample
from scripts.support.command import ScriptError

CASES = [
    Case(f"{name}_{n}", name, [], []) for name, size in [("big", 300), ("mid", 100), ("few", 4)] for n in range(size)
]
SETTINGS = {"model": "m", "max_tokens": 512}


def ids(cases):
    return [case.id for case in cases]


def test_a_sample_depends_only_on_its_seed():
    assert sample(CASES, 30, seed=1) == sample(reversed(CASES), 30, seed=1)
    assert set(ids(sample(CASES, 30, seed=1))) != set(ids(sample(CASES, 30, seed=2)))


def test_a_sample_is_spread_evenly_as_far_as_categories_last():
    assert Counter(case.category for case in sample(CASES, 30, seed=0)) == {"big": 13, "mid": 13, "few": 4}
    assert sorted(ids(sample(CASES, 9999, seed=0))) == sorted(ids(CASES))


def test_a_larger_sample_extends_a_smaller_one():
    assert sample(CASES, 50, seed=3)[:20] == sample(CASES, 20, seed=3)


def test_no_seed_puts_a_tuning_case_among_the_held_out():
    tuning, held_out = set(ids(sample(CASES, None, 1, "tuning"))), set(ids(sample(CASES, None, 2, "held-out")))
    assert not tuning & held_out
    assert tuning | held_out == set(ids(CASES))
    assert 60 < len(tuning) < 100


def write(folder, kind, category, *rows, tail=""):
    path = folder / kind / results.REGISTRY_NAME / "group" / f"BFCL_v4_{category}_{kind}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows) + tail)
    return path


def answer(case_id, latency=1.0):
    return {"id": case_id, "result": "No.", "latency": latency}


def refusal(case_id, message="Error during inference: Error code: 500"):
    return {"id": case_id, "result": message, "traceback": "..."}


def test_resuming_keeps_answers_and_drops_failed_requests_and_half_lines(tmp_path):
    assert results.resume(tmp_path, SETTINGS) == set()
    path = write(tmp_path, "result", "multiple", answer("a"), refusal("b"), tail='{"id": "c", "res')
    stale_score = write(tmp_path, "score", "multiple", {"accuracy": 1})
    assert results.resume(tmp_path, SETTINGS) == {"a"}
    assert [json.loads(line) for line in path.read_text().splitlines()] == [answer("a")]
    assert not stale_score.exists()


def test_answers_under_other_settings_are_neither_mixed_in_nor_lost(tmp_path):
    results.resume(tmp_path, SETTINGS)
    write(tmp_path, "result", "multiple", answer("a"))
    with pytest.raises(ScriptError, match="another max_tokens"):
        results.resume(tmp_path, SETTINGS | {"max_tokens": 8})
    assert results.resume(tmp_path, SETTINGS) == {"a"}


def test_a_failed_request_is_wrong_though_the_harness_scores_it_right(tmp_path):
    overflow = refusal("c", "Error code: 400 - {'code': 'context_length_exceeded'}")
    write(tmp_path, "result", "live_irrelevance", answer("a"), refusal("b"), overflow)
    write(tmp_path, "score", "live_irrelevance", {"accuracy": 1.0})
    outcomes = results.read_outcomes(tmp_path, [Case(name, "live_irrelevance", [], []) for name in "abc"])
    assert [outcome.failure for outcome in outcomes] == [None, results.REQUEST_ERROR, results.CONTEXT_OVERFLOW]
    total = [cell.strip() for cell in scores.report(outcomes).splitlines()[-1].strip("|").split("|")]
    assert total == ["all", "1 of 3", "33% (6% to 79%)", "1.00", "1", "1", "0"]


def test_each_failure_is_explained(tmp_path):
    write(tmp_path, "result", "parallel", answer("a"))
    write(tmp_path, "score", "parallel", {}, {"id": "a", "error": ["Too few calls."], "error_type": "wrong_count"})
    write(tmp_path, "result", "multi_turn_base", answer("b", latency=[[1, 2], [3]]))
    write(
        tmp_path, "score", "multi_turn_base", {}, {"id": "b", "error": {"error_message": "Odd.", "error_type": "state"}}
    )
    outcomes = results.read_outcomes(tmp_path, [Case("a", "parallel", [], []), Case("b", "multi_turn_base", [], [])])
    assert outcomes[1].seconds == [1, 2, 3]
    assert '- a (wrong_count): Too few calls. Reply: "No."\n- b (state): Odd.' in scores.report(outcomes)


def test_an_answer_that_was_never_scored_is_not_right(tmp_path):
    write(tmp_path, "result", "parallel", answer("a"))
    with pytest.raises(ScriptError, match="no score yet"):
        results.read_outcomes(tmp_path, [Case("a", "parallel", [], [])])


@pytest.mark.parametrize(("right", "total", "interval"), [(50, 100, (0.4038, 0.5962)), (0, 10, (0, 0.2775))])
def test_wilson_interval(right, total, interval):
    assert scores.wilson_interval(right, total) == pytest.approx(interval, abs=1e-4)


def test_the_card_prompt_takes_the_tools_and_the_callers_system_message():
    prompt = card.find_prompt('text\nsystem_prompt = Template("""Use\n{{ tools }}.""")\nmore """text""")')
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert card.with_tools(prompt, messages, [{"a": 1}]) == [
        {"role": "system", "content": 'Use\n[{"a": 1}].\n\nBe brief.'},
        {"role": "user", "content": "Hi"},
    ]


@pytest.mark.parametrize(
    ("reply", "calls"),
    [
        ('<tool_call>[{"name": "f", "arguments": {"x": 1}}]</tool_call>', [("f", '{"x": 1}')]),
        ("<tool_call>[]</tool_call>", []),
        ('<tool_call>[{"name": "f"</tool_call>', []),
        ("No tool fits.", []),
    ],
)
def test_calls_are_read_as_the_card_reads_them(reply, calls):
    assert card.read_calls(reply) == calls


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ({"book": '{"seats": 2}'}, []),
        ({"book": '{"seats": "2"}'}, ["book: $.seats: '2' is not of type 'integer'"]),
        ({"book": "{}"}, ["book: $: 'seats' is a required property"]),
        ({"book": '{"seats": 2, "type": "x"}'}, ["book: $: 'type' is not declared"]),
        ({"book": '{"seats"'}, ["book: its arguments are not JSON"]),
        ({"cook": "{}"}, ["cook: there is no such tool"]),
    ],
)
def test_a_call_is_checked_against_its_schema_in_any_turn(tmp_path, call, expected):
    schema = {"type": "object", "properties": {"seats": {"type": "integer"}}, "required": ["seats"]}
    case = Case("a", "multi_turn_base", [], [{"function": {"name": "book", "parameters": schema}}])
    write(tmp_path, "result", case.category, answer("a") | {"result": [["Which train?"], [[call], "Done."]]})
    write(tmp_path, "score", case.category, {})
    [outcome] = results.read_outcomes(tmp_path, [case])
    assert (outcome.breaches, bool(outcome.breach_kinds), outcome.calls) == (expected, bool(expected), 1)


@pytest.mark.parametrize(
    ("arguments", "kinds"),
    [
        ({"stars": 2, "tags": ["a"]}, []),
        ({"stars": "1", "slip": 1}, []),
        ({"stars": "many"}, [breaches.INVALID]),
        ({"stars": 1, "note": None}, [breaches.OWN_DEFAULT]),
        ({"star": 1}, [breaches.MISSING, breaches.UNDECLARED]),
    ],
)
def test_breaches_have_kinds_and_an_impossible_constraint_is_none(arguments, kinds):
    properties = {
        "stars": {"type": "integer", "enum": ["1", "2"]},
        "tags": {"type": "array", "enum": ["a"]},
        "note": {"type": "string", "default": None},
    }
    tool = {"function": {"name": "f", "parameters": {"properties": properties, "required": ["stars", "slip"]}}}
    assert [kind for kind, _ in breaches.faults(Case("a", "multiple", [], [tool]), "f", json.dumps(arguments))] == kinds


def test_a_memory_that_a_failed_request_spoiled_is_filled_again_but_one_that_overflowed_stands(tmp_path):
    results.resume(tmp_path, SETTINGS)
    overflow = refusal("memory_kv_prereq_2-student-0", "context_length_exceeded")
    filling = answer("memory_kv_prereq_0-customer-0"), refusal("memory_kv_prereq_1-customer-1"), overflow
    write(tmp_path, "result", "memory_kv_prereq", *filling)
    questions = ["memory_kv_0-customer-0", "memory_kv_9-student-0"]
    write(tmp_path, "result", "memory_kv", *map(answer, questions))
    write(tmp_path, "score", "memory_kv", {})
    outcomes = results.read_outcomes(tmp_path, [Case(name, "memory_kv", [], []) for name in questions])
    assert [outcome.failure for outcome in outcomes] == [results.REQUEST_ERROR, None]
    assert results.resume(tmp_path, SETTINGS) == {overflow["id"], questions[1]}


def test_the_aids_are_those_of_the_flags_and_the_requests():
    on = aids.known(["--tool_call_retries", "3", "--min_tool_call_probability", "0.5"], {"tool_call_retries": 1})
    assert aids.describe({"aids": on}) == (
        "tool_call_retries 1, min_tool_call_probability 0.5, thinking_budget_tokens off, enable_loop_guard true"
    )
    assert aids.describe({"aids": aids.known(aids.OFF_FLAGS, {})}) == "none"
    assert aids.describe({"url": "u", "aids": aids.known(None, {"thinking_token_budget": 32})}) == (
        "not known for a server at --url; the requests asked for thinking_budget_tokens 32"
    )


def test_runs_with_other_aids_are_not_mixed_and_an_older_run_is_not_given_any(tmp_path):
    for folder, settings in [(tmp_path / "old", SETTINGS), (tmp_path / "new", SETTINGS | {"aids": {"a": 0}})]:
        results.resume(folder, settings)
        write(folder, "result", "multiple", answer("a"))
    with pytest.raises(ScriptError, match="another aids"):
        results.resume(tmp_path / "new", SETTINGS | {"aids": {"a": 1}})
    assert results.resume(tmp_path / "old", SETTINGS | {"aids": {"a": 1}}) == {"a"}
    assert aids.describe(results.stored_settings(tmp_path / "old")) == "not recorded"


@pytest.mark.parametrize(("wins", "losses", "odds"), [(0, 0, 1), (5, 5, 1), (0, 6, 1 / 32), (9, 1, 22 / 1024)])
def test_the_odds_of_a_split(wins, losses, odds):
    assert compare.odds(wins, losses) == pytest.approx(odds)


def test_two_runs_are_compared_on_the_cases_that_they_share():
    def side(**failures):
        return {name: results.Outcome(name, "live_simple", (), it, f"{it}!") for name, it in failures.items()}

    report = compare.report(side(a=None, b="ours", c=None, d=None), side(a=None, b=None, c="theirs", e=None))
    assert "Only the first misses:\n- b: ours!\n\nOnly the second misses:\n- c: theirs!" in report
    assert report.splitlines()[-1].replace(" ", "") == "|all|3|2|2|1|1|1.00|0and0|"


def test_what_became_of_the_other_sides_breaches():
    def outcome(name, failure, calls, *kinds):
        return name, results.Outcome(name, "multiple", (), failure, "", kinds[:1], kinds, calls)

    missing, invalid = breaches.MISSING, breaches.INVALID
    before = dict(outcome(name, "wrong", 1, missing) for name in "abcde")
    before |= dict([outcome("f", "wrong", 1, missing, invalid), outcome("g", None, 1, invalid), outcome("h", None, 1)])
    after = dict(
        [
            outcome("a", None, 0),
            outcome("b", "wrong", 1),
            outcome("c", "wrong", 0),
            outcome("d", "wrong", 1, invalid),
            outcome("e", results.REQUEST_ERROR, 0),
            outcome("f", "wrong", 2),
            outcome("g", None, 1),
            outcome("h", "wrong", 1),
        ]
    )
    rows = compare.report(after, before).replace(" ", "").splitlines()
    assert {"|missingargument|6|1|0|2|1|1|1|", "|invalidvalue|2|0|1|1|0|0|0|", "|any|7|1|1|2|1|1|1|"} <= set(rows)
    older = {"a": results.Outcome("a", "multiple", breaches=["f: wrong"])}
    assert "score it again" in compare.report(after, older)
