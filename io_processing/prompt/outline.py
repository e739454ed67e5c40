"""Draft tokens for speculative decoding. An outline is the tokens that a call or a JSON answer has in any case."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, groupby, islice

from io_processing.conversation import Tool, ToolCall
from io_processing.syntaxes import Channels
from io_processing.syntaxes.base import Syntax
from io_processing.vocabulary import Vocabulary, well_formed

_TEXT, _NUMBER = "someword", 918273
_ANY = True  # its token takes the space before it along, so nothing is assumed of how the value begins
_VALUES = re.compile(rf"{_TEXT}|{_NUMBER}|\b[Tt]rue\b".encode())
_MOST_TOOLS, _MOST_KEYS, _DEEPEST = 256, 16, 3
_LONGEST_SAMPLE = 2000  # characters


class Outlines:
    """Thread-safe."""

    def __init__(self, syntax: Syntax | Channels, vocabulary: Vocabulary) -> None:
        self._outline = lru_cache(2 * _MOST_TOOLS)(lambda call: _outline(syntax.write([call]), vocabulary))

    def of(self, tools: Sequence[Tool]) -> list[list[list[int]]]:
        """The outlines of each tool's longest and shortest call. Where the two differ, the model has a choice."""
        calls = dict.fromkeys(_sample_call(tool, is_full) for tool in tools[:_MOST_TOOLS] for is_full in (True, False))
        return [self._outline(call) for call in calls if len(call.name) + len(call.arguments) <= _LONGEST_SAMPLE]


def answer_outlines(schema: object, vocabulary: Vocabulary) -> list[list[list[int]]]:
    """Of the longest and the shortest answer, each indented and on one line, as models write either."""
    samples = (it for is_full in (True, False) if isinstance(it := _sample(schema, _DEEPEST, is_full), dict | list))
    texts = dict.fromkeys(json.dumps(it, indent=indent, ensure_ascii=False) for it in samples for indent in (2, None))
    return [_outline(text, vocabulary) for text in texts if len(text) <= _LONGEST_SAMPLE]


def _sample_call(tool: Tool, is_full: bool) -> ToolCall:
    """In the schema's order, which is the one that models keep. A full one has the optional parameters too."""
    arguments = _sample(tool.parameters, _DEEPEST, is_full)
    return ToolCall(tool.name, json.dumps(arguments if isinstance(arguments, dict) else {}, ensure_ascii=False))


def _outline(sample: str, vocabulary: Vocabulary) -> list[list[int]]:
    """The runs of tokens between the values of a sample."""
    tokens = vocabulary.encode_parts(vocabulary.split(well_formed(sample)))
    pieces = [vocabulary.piece(token) for token in tokens]
    in_values = {at for value in _VALUES.finditer(b"".join(pieces)) for at in range(*value.span())}
    spans = (range(end - len(piece), end) for piece, end in zip(pieces, accumulate(map(len, pieces)), strict=True))
    runs = groupby(zip(tokens, spans, strict=True), lambda pair: in_values.isdisjoint(pair[1]))
    return [[token for token, _ in run] for is_fixed, run in runs if is_fixed]


def _sample(schema: object, depth: int, is_full: bool) -> object:
    match schema:
        case {"properties": dict(properties)} if properties and depth:
            keys = (key for key in islice(properties, _MOST_KEYS) if is_full or _requires(schema, key))
            return {key: _sample(properties[key], depth - 1, is_full) for key in keys}
        case {"type": "array", "items": items} if depth:
            return [_sample(items, depth - 1, is_full)] * (2 if is_full else 1)
        case {"type": "string"}:
            return _TEXT
        case {"type": "integer" | "number"}:
            return _NUMBER
        case _:
            return _ANY


def _requires(schema: object, key: str) -> bool:
    return isinstance(schema, dict) and isinstance(required := schema.get("required"), list) and key in required
