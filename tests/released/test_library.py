"""`io_processing` as the parser.md and models.md of release 57a468e show it."""

from dataclasses import fields

import pytest

from io_processing import (
    ArgumentsPiece,
    CallAbandoned,
    CallStart,
    Content,
    OutputFormat,
    OutputParser,
    PiecewiseParser,
    Reasoning,
    TagError,
    Tool,
    ToolCall,
    Vocabulary,
)
from io_processing.formats import Family, ReasoningFormat
from io_processing.syntaxes import Channels, GemmaObject, JsonEnvelope, NameJson, PythonCall, XmlParameters
from io_processing.syntaxes.base import Syntax
from tests.released import acme_formats

PIECES = [b"</s>", b"[TOOL_CALLS]", b"[ARGS]", b"Checking.", b"get_weather", b'{"city": ', b'"Oslo"}']
VOCABULARY = Vocabulary(PIECES, encode=lambda text: [PIECES.index(text.encode())], special=[0, 1, 2], added=[])
DEVSTRAL = OutputFormat(VOCABULARY, tool_parser="devstral", reasoning_parser=None, end_tokens=[0])
TOOLS = [Tool("get_weather")]


@pytest.mark.parametrize("options", [{}, {"guided": True}, {"prefill": True}])
def test_the_example_parses(options):
    parser = OutputParser(DEVSTRAL, prompt=[], tools=TOOLS, **options)
    assert parser.feed([3, 1, 4, 2, 5]) == [Content("Checking.")]
    [call] = parser.feed([6])
    assert call == ToolCall("get_weather", '{"city": "Oslo"}', call.id)
    assert parser.finish(cut=False) == []
    assert (parser.reasoning_tokens, parser.counts.parsed, parser.counts.repaired, parser.counts.broken) == (0, 1, 0, 0)
    assert 0 in DEVSTRAL.end_tokens


def test_arguments_come_in_pieces():
    parser = PiecewiseParser(DEVSTRAL, [], TOOLS)
    start, *pieces, end = parser.feed([1, 4, 2, 5]) + parser.finish(cut=True)[:-1]
    assert (start, end) == (CallStart(name="get_weather", id=start.id), CallAbandoned())
    assert pieces and all(piece == ArgumentsPiece(text=piece.text) for piece in pieces)


def test_a_format_that_cannot_be_bound_raises():
    with pytest.raises(ValueError, match="unknown"):
        OutputFormat(VOCABULARY, "unknown", None)
    with pytest.raises(TagError):
        OutputFormat(Vocabulary.of_bytes([]), acme_formats.TOOLS, acme_formats.REASONING)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Family, "name syntax tokens end_tokens hidden"),
        (ReasoningFormat, "hidden"),
        (JsonEnvelope, "start end array separator name_key arguments_key id_key"),
        (NameJson, "call_start call_end arguments_start name_label margin"),
        (XmlParameters, "name_label key_label"),
    ],
)
def test_a_format_takes_its_options(kind, options):
    assert set(options.split()) <= {field.name for field in fields(kind)}


def test_a_syntax_has_the_methods_to_override():
    assert all(
        map(callable, [Syntax.read_call, Syntax.call_rule, Syntax.write_call, Channels, GemmaObject, PythonCall])
    )


def test_a_package_adds_its_formats(tmp_path, monkeypatch):
    (metadata := tmp_path / "acme_formats-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-formats\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        f"[ovms_py.tool_parsers]\nacme = {acme_formats.__name__}:TOOLS\n"
        f"[ovms_py.reasoning_parsers]\nacme = {acme_formats.__name__}:REASONING\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    vocabulary = Vocabulary.of_bytes(["<calls>"])
    parser = OutputParser(OutputFormat(vocabulary, "acme", "acme"), [], [Tool("f")])
    reply = '<ponder>?</ponder><calls>[{"name": "f", "arguments": {}}]</calls>'
    thought, call = parser.feed(vocabulary.encode(reply)) + parser.finish(cut=False)
    assert (thought, call.name, call.arguments) == (Reasoning("?"), "f", "{}")
