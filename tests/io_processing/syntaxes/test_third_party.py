"""Syntaxes as a third party may write them: without a writer, or derived from one of ours."""

from dataclasses import dataclass

import pytest

from io_processing import ToolCall, formats
from io_processing.conversation import Conversation
from io_processing.ebnf.rules import Row, Rules, literal
from io_processing.grammar.demand import Demand, Markup, build
from io_processing.symbols.cursor import Cursor, Reading
from io_processing.syntaxes import JsonEnvelope, literals
from io_processing.syntaxes.base import Attempt, Syntax, read_name
from tests.io_processing.grammar.engine import allowed
from tests.io_processing.output.replies import Model
from tests.io_processing.prompt.templates import PLAIN, WEATHER, builder, calling, result, user


@dataclass(frozen=True, kw_only=True)
class NameThenJson(Syntax):
    def read_call(self, cursor: Cursor, attempt: Attempt) -> Reading[ToolCall]:
        name = yield from read_name(cursor, attempt)
        return ToolCall(name, literals.to_json((yield from literals.read_object(cursor, attempt))))

    def call_rule(self, rules: Rules, name: str, arguments: Row) -> Row:
        return literal(name) + arguments


class Envelope(JsonEnvelope):
    pass


OWN = formats.Family("own", NameThenJson(start="<do>", end="</do>"))
DERIVED = formats.Family("derived", Envelope(start="<do>", end="</do>"))


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.setattr(formats, "FAMILIES", {"own": OWN, "derived": DERIVED})


def test_a_syntax_of_its_own_reads_and_constrains():
    good, bad = '<do>weather{"city": "Oslo"}</do>', '<do>weather{"city": 1}</do>'
    model = Model("own", tags={"special": ["</s>"], "added": [], "eos": "</s>"})
    assert model.reply(good).values == [("weather", {"city": "Oslo"})]
    assert allowed(build(Demand(Markup([OWN.syntax]), [WEATHER], must_call=True)).text, [good, bad]) == [good]


@pytest.mark.parametrize(("family", "layout"), [("own", "<tool_call>[{}]</tool_call>"), ("derived", "<do>{}</do>")])
def test_past_calls_are_shown_by_an_inherited_writer_or_in_the_default_syntax(family, layout):
    text = builder(PLAIN, family).build(Conversation([user("Q"), calling("{}"), result("cold")], [WEATHER])).text
    assert "assistant:" + layout.format('{"name": "weather", "arguments": {}}') in text
