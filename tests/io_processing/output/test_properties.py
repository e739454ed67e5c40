"""What must hold for any reply. For a long fuzz run, set FUZZ_EXAMPLES to some thousands."""

import json
import re
from collections import Counter
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from io_processing import Tool, formats
from io_processing.syntaxes import XmlParameters
from tests.io_processing.output.replies import CASES, MARKED, TAGS, Model, Reply, spelled, write_calls
from tests.io_processing.output.test_slips import BODIES, FRAMES
from tests.support.fuzzing import fuzzed

many = fuzzed(25)
FAMILIES = [*formats.FAMILIES, "hermes"]
each_family = pytest.mark.parametrize("family", FAMILIES)

sizes = st.lists(st.integers(1, 12), min_size=1, max_size=5)
letters = st.characters(codec="utf-8", exclude_characters="⟦⟧")
PUNCTUATION = [*"{}[](),:;=\"'\\<>& \n", "]]>", "true", "None", "12.50"]
TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def reasoner(family):
    if family in formats.REASONING_FORMATS:
        return family
    return "nemotron_nano_v2" if family == "nemotron_nano_v2" else "mistral" if family == "devstral" else "qwen3"


def tags_of(model, *, ends=False):
    tokens = [tag for tag, token in model.control.items() if ends or token not in model.format.end_tokens]
    return [*model.format.tags, *(f"⟦{tag}⟧" for tag in tokens)]


def calls_for(model):
    syntax = model.format.family.syntax
    syntax = getattr(syntax, "body", syntax)
    tags = tags_of(model)
    if isinstance(syntax, XmlParameters):  # With no escapes, a value cannot hold what would end it.
        enders = (syntax.value_end, syntax.call_end, syntax.key_start)
        boundaries = model.format.channels.boundaries if model.format.channels else ()
        tags = [tag for tag in tags if spelled(tag) not in enders and tag.strip("⟦⟧") not in boundaries]
    tags = [tag for tag in tags if tag != '⟦<|"|>⟧']
    texts = st.lists(st.sampled_from(PUNCTUATION + tags) | st.text(letters, max_size=4), max_size=6).map("".join)
    if getattr(syntax, "value_start", ""):  # Nor can it begin with what would be its start tag, doubled.
        texts = texts.filter(lambda text: not spelled(text).startswith(syntax.value_start))
    keys = st.sampled_from(["name", "arguments", "from", "max-age", "città", "都市", "a"])
    scalars = texts | st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
    values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=5)
    names = st.sampled_from(["get_weather", "get-time", "math.sum", "天気"])
    call = st.tuples(names, st.dictionaries(keys, values, max_size=3))
    return st.lists(call, min_size=1, max_size=3, unique_by=lambda call: call[0])


def tool_for(name, arguments):
    properties = {key: {"type": TYPES.get(type(value), "null")} for key, value in arguments.items()}
    return Tool(name, parameters={"type": "object", "properties": properties})


@each_family
def test_written_calls_are_read_back(family):
    model = Model(family)

    @many
    @given(calls_for(model), sizes)
    def check(calls, sizes):
        reply = model.reply(write_calls(model, calls), sizes=sizes, tools=[tool_for(*call) for call in calls])
        assert json.dumps(reply.values, ensure_ascii=False) == spelled(json.dumps(calls, ensure_ascii=False))
        assert reply.content == ""

    check()


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in ("llama3", "pythonic")])
def test_a_slipped_tag_never_costs_a_call_an_argument(family):
    """Up to the last value: once the model has closed a call, that call has been sent."""
    model = Model(family)
    arguments = {"city": "Oslo", "unit": "celsius", "days": 7}
    head, last, tail = write_calls(model, [("get_weather", arguments)]).partition("7")
    syntax = getattr(model.format.family.syntax, "body", None) or model.format.family.syntax
    closers = {
        getattr(syntax, "end", ""),
        getattr(syntax, "call_end", ""),
        *getattr(model.format.channels, "boundaries", ()),
    }
    tags = [f"⟦{tag}⟧" if tag in model.control else tag for tag in model.format.tags]
    parts = re.split(f"({'|'.join(map(re.escape, tags))})", head)
    slips = ["", *(tag for tag in tags if spelled(tag) not in closers)]
    for place, slip, keeps in product(range(1, len(parts), 2), slips, (False, True)):
        output = "".join([*parts[: place + keeps], slip, *parts[place + 1 :], last, tail])
        assert all(found.keys() >= arguments.keys() for _, found in model.reply(output).values), output


@each_family
def test_calls_spelled_out_under_a_grammar_are_read_back(family):
    model = Model(family)
    calls = [("get_weather", {"city": "Tromsø", "days": 3}), ("get_time", {})]
    reply = model.reply(spelled(write_calls(model, calls)), guided=True)
    assert (reply.values, reply.content) == (calls, "")


@each_family
def test_the_description_of_a_family_gives_the_form_that_its_models_write(family):
    model = Model("hermes3" if family == "hermes" else family)
    written = [
        (write_calls(model, [(call["name"], call["arguments"]) for call in calls]), case["output"])
        for case in CASES
        if case["tool_parser"] == model.format.tool_parser and (calls := case["expect"]["tool_calls"])
    ]
    assert any(ours in theirs for ours, theirs in written)


def soups_for(model, family):
    """Tags, punctuation, and pieces of real replies that are spliced at random."""
    outputs = [case["output"] for case in CASES if case["tool_parser"] == family]
    outputs += [FRAMES.get(family, "BODY").replace("BODY", body) for body in BODIES]
    pieces = [re.findall(r"⟦.*?⟧|\w+|.", output, re.DOTALL) for output in outputs]
    pieces = [row for row in pieces if all(tag in model.control for tag in MARKED.findall("".join(row)))]
    excerpts = st.builds(
        lambda row, start, length: "".join(row[start:][:length]),
        st.sampled_from(pieces),
        st.just(0) | st.integers(0, 40),
        st.integers(1, 90),
    )
    parts = excerpts | st.sampled_from(tags_of(model, ends=True)) | st.sampled_from([*PUNCTUATION, "Ж", "Ю", "🌧"])
    return st.lists(parts, max_size=12).map("".join)


@pytest.mark.parametrize("family", ["hermes3", "lfm2"])
def test_a_word_with_an_invalid_escape_arrives_as_written(family):
    model = Model(family)

    @many
    @given(st.lists(st.sampled_from([*"aC:/.01é", *(f"\\{letter}" for letter in "\\abfnrtuxUN1/")])).map("".join))
    def check(word):
        written = write_calls(model, [("f", {"a": "WORD"})]).replace("WORD", word + "\\d")
        assert model.reply(written).values == [("f", {"a": word + "\\d"})]

    check()


def refuse(constant):
    raise ValueError(constant)


@each_family
def test_soup_gives_one_sound_reply_however_it_is_cut_and_grouped(family):
    model = Model(family, reasoner(family))

    @many
    @given(soups_for(model, family), sizes, st.integers(1, 9), st.booleans(), st.booleans())
    def check(soup, sizes, group, cut, guided):
        parser, ids = model.parser(guided=guided), model.encode(soup, sizes)
        events = [event for start in range(0, len(ids), group) for event in parser.feed(ids[start : start + group])]
        reply = Reply.of(events + parser.finish(cut=cut))

        assert reply == model.reply(soup, cut=cut, guided=guided, sizes=[10_000])
        assert parser.counts.parsed == len(reply.calls)
        assert not (reply.calls and reply.content.isspace())
        for name, arguments in reply.calls:
            assert name.encode() and isinstance(json.loads(arguments.encode(), parse_constant=refuse), dict)

    check()


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in ("gptoss", "onyx")])
def test_soup_without_a_call_comes_back_whole(family):
    model = Model(family)
    dropped = {*TAGS[family]["special"]} - {*model.format.tags} | {model.vocabulary.text(model.eos)}

    @many
    @given(soups_for(model, family), sizes, st.booleans())
    def check(soup, sizes, cut):
        reply = model.reply(soup, sizes=sizes, cut=cut)
        text = MARKED.sub(lambda tag: "" if tag[1] in dropped else tag[1], soup)
        if not reply.calls and not re.search(r"\[\s*]|(?:>|CALLS])\s*\[\s*$", text):  # an empty array leaves nothing
            assert reply.content == text

    check()


@each_family
def test_prose_among_soup_is_never_lost_or_doubled(family):
    model = Model(family, reasoner(family))

    @many
    @given(soups_for(model, family), st.booleans())
    def check(soup, cut):
        reply = model.reply(soup, cut=cut)
        found = Counter(reply.reasoning + reply.content + "".join(map("".join, reply.calls)))
        # Within a call or a header, a repeated key, an id or a content type may be dropped.
        may_drop = bool(reply.calls or model.format.channels)
        for letter in "ЖЮ":
            assert found[letter] <= soup.count(letter) if may_drop else found[letter] == soup.count(letter)

    check()


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in ("gptoss", "onyx", "llama3", "pythonic")])
def test_prose_around_calls_is_kept(family):
    model = Model(family)
    call = write_calls(model, [("get_weather", {"city": "Oslo"})])
    prose = st.text("Ж <>{}[]\"'\n,;", max_size=8).map("Ж{}Ж".format)

    @many
    @given(st.lists(prose, min_size=2, max_size=4), sizes)
    def check(texts, sizes):
        reply = model.reply(call.join(texts), sizes=sizes)
        assert (reply.content, len(reply.calls)) == ("".join(texts), len(texts) - 1)

    check()
