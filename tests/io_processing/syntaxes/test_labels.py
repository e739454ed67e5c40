"""Keys and labels other than the built-in families' own, with replies spelled out in full."""

import pytest

from io_processing import OutputFormat, ToolCall
from io_processing.formats import Family
from io_processing.syntaxes import JsonEnvelope, NameJson, XmlParameters
from tests.io_processing.output.replies import Model, Reply
from tests.io_processing.output.test_work import steps

NUMBERED = NameJson(call_start="<go>", call_end="</go>", name_label="fn.{}:{id}", arguments_start="", margin=")")
HINTED = XmlParameters(
    call_start="<go",
    call_end="</go>",
    name_label=' to="{}" n="{id}">',
    key_start="<set",
    key_label=' key="{}" text="{is_string}" type="{type}">',
    value_end="</set>",
    line_break="",
)
RENAMED = JsonEnvelope(start="<go>", end="</go>", name_key="tool", arguments_key="with", id_key="n")
KEYED = JsonEnvelope(start="<go>", end="</go>", name_key="")
CALL = ToolCall("get_weather", '{"city": "7", "days": 3}')


def model_of(syntax):
    model = Model("hermes")
    model.format = OutputFormat(model.vocabulary, Family("acme", syntax), None, [model.eos])
    return model


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        (NUMBERED, f"<go>fn.get_weather:0{CALL.arguments})</go>"),
        (RENAMED, f'<go>{{"tool": "get_weather", "with": {CALL.arguments}}}</go>'),
        (KEYED, f'<go>{{"get_weather": {CALL.arguments}}}</go>'),
        (
            HINTED,
            '<go to="get_weather" n="0"><set key="city" text="true" type="string">7</set>'
            '<set key="days" text="false" type="integer">3</set></go>',
        ),
    ],
)
def test_a_call_is_written_and_read_however_the_tokens_fall(syntax, text):
    assert syntax.write([CALL]) == text
    for size in (1, 2, 7, 500):
        assert model_of(syntax).reply(text, sizes=(size,)) == Reply(calls=[(CALL.name, CALL.arguments)])


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        (NUMBERED, "<go> fn.get_time:a-12\n{}</go>"),
        (HINTED, "<go  to='get_time' n='41' ></go>"),
        (RENAMED, '<go>{"n": 4, "with": {}, "tool": "get_time"}</go>'),
        (KEYED, '<go>{"name": "get_time", "arguments": {}}</go>'),
    ],
)
def test_blanks_quotes_and_ids_may_differ(syntax, text):
    assert model_of(syntax).reply(text) == Reply(calls=[("get_time", "{}")])


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        (NUMBERED, "The tag <go> opens a call, and </go> ends it."),
        (HINTED, '<go to="get_weather" n="0"><set the city to>Oslo</set></go>'),
        (KEYED, '<go>{"get_weather": {}, "city": "Oslo"}</go>'),
        (RENAMED, '<go>{"tool": "get_weather", "with": {}, "arguments": {"city": "Oslo"}}</go>'),
    ],
)
def test_what_does_not_fit_comes_back_whole(syntax, text):
    assert model_of(syntax).reply(text) == Reply(content=text)


@pytest.mark.parametrize(("start", "repeated"), [("", '<go to="f'), ('<go to="', "x>"), ('<go to="f" n="1">', "<set ")])
def test_labels_that_never_end_take_linear_work(start, repeated):
    model = model_of(HINTED)
    assert steps(model, start + repeated * 2000) < 11 * steps(model, start + repeated * 200)
