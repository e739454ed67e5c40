import re

import pytest

from io_processing import OutputFormat, TagError, ToolCall
from tests.io_processing.output.replies import Model

PLAIN = {"special": ["</s>"], "added": [], "eos": "</s>"}


def test_a_tag_that_must_be_a_token_is_named_with_its_pieces():
    with pytest.raises(TagError, match=re.escape("[ARGS] must be a single special token")) as raised:
        OutputFormat(Model("mistral").vocabulary, "devstral", None)
    assert "['[AR', 'GS]']" in str(raised.value)


def test_tags_are_listed_with_their_tokens():
    model = Model("qwen3coder", "qwen3")
    assert model.format.tags["<think>"] == model.control["<think>"]
    assert model.format.tags["<function="] is None


def test_aliases_resolve():
    format = Model("qwen3_xml", "deepseek_r1", tags=PLAIN).format
    assert (format.tool_parser, format.reasoning_parser) == ("qwen3coder", "qwen3")


def test_an_unknown_name_gets_a_suggestion_and_the_known_ones():
    with pytest.raises(ValueError, match=r"tool parser 'Devstrall'\. Did you mean devstral\? Known names: .*hermes3"):
        Model("Devstrall", tags=PLAIN)
    with pytest.raises(ValueError, match=r"reasoning parser 'xyz'\. Known names: .*qwen3"):
        Model(None, "xyz", tags=PLAIN)


def test_two_channel_formats_do_not_mix():
    with pytest.raises(ValueError, match="gptoss cannot go with the reasoning parser onyx"):
        Model("gptoss", "onyx")


def test_the_name_mistral_covers_both_generations():
    assert Model("mistral").format.tool_parser == "mistral"
    newer = Model("mistral", tags=PLAIN | {"special": ["</s>", "[TOOL_CALLS]", "[ARGS]"]})
    assert newer.format.tool_parser == "devstral"
    output = '⟦[TOOL_CALLS]⟧f⟦[ARGS]⟧{}⟦[TOOL_CALLS]⟧ [{"name": "g", "arguments": {}}]'
    assert newer.reply(output).calls == [("f", "{}"), ("g", "{}")]


def test_end_tokens_gain_those_of_the_family_and_lose_the_end_of_a_message():
    glm = Model("glm45")
    assert glm.control["<|observation|>"] in glm.format.end_tokens
    onyx = Model("onyx")
    format = OutputFormat(onyx.vocabulary, "onyx", "onyx", [onyx.control["<|eom|>"], 777])
    assert format.end_tokens == {onyx.control["<|eot|>"], 777}


@pytest.mark.parametrize(("family", "pattern"), [("mistral", "[A-Za-z0-9]{9}"), ("granite", "call_[A-Za-z0-9]{24}")])
def test_equal_calls_get_distinct_ids(family, pattern):
    model = Model(family)
    events = model.parser().feed(model.encode("[" + '{"name": "f", "arguments": {}, "id": "same"}, ' * 50))
    ids = {event.id for event in events if isinstance(event, ToolCall)}
    assert len(ids) == 50
    assert all(re.fullmatch(pattern, id) for id in ids)


@pytest.fixture
def installed_package(tmp_path, monkeypatch):
    (tmp_path / "acme_formats.py").write_text(
        "from io_processing.formats import Family, ReasoningFormat, ThinkTags\n"
        "from io_processing.syntaxes import PythonCall\n"
        "TOOLS = Family('acme', PythonCall(start='<do>', end='</do>'))\n"
        "REASONING = ReasoningFormat('acme', ThinkTags('<hm>', '</hm>'))\n"
    )
    metadata = tmp_path / "acme_formats-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-formats\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[ovms_py.tool_parsers]\nacme = acme_formats:TOOLS\ngone = acme_formats:GONE\nodd = acme_formats:REASONING\n"
        "[ovms_py.reasoning_parsers]\nacme = acme_formats:REASONING\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


@pytest.mark.usefixtures("installed_package")
class TestEntryPoints:
    def test_an_installed_format_is_found_by_name(self):
        reply = Model("acme", "acme", tags=PLAIN).reply("<hm>Well.</hm><do>[f(a=1)]</do>")
        assert (reply.reasoning, reply.values) == ("Well.", [("f", {"a": 1})])

    @pytest.mark.parametrize(
        ("name", "message"),
        [("gone", "failed to load from acme_formats:GONE"), ("odd", "must be a Family"), ("acne", "Did you mean acme")],
    )
    def test_a_fault_is_explained(self, name, message):
        with pytest.raises(ValueError, match=message):
            Model(name, tags=PLAIN)
