"""Regular expressions as rules, and the string formats as regular expressions."""

import re
import warnings
from collections.abc import Sequence
from re import _parser  # type: ignore[attr-defined]  # the only reader of patterns that Python ships
from typing import Any

from io_processing.ebnf.characters import ANY, DIGIT, WORD, Characters, between
from io_processing.ebnf.quoting import Quoting
from io_processing.ebnf.rules import Row, Rules, literal

_Nodes = Sequence[tuple[Any, Any]]

_SPACE = Characters.of(" \t\n\v\f\r\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff") | between("\u2000", "\u200a")
_CATEGORIES = {"DIGIT": DIGIT, "WORD": WORD, "SPACE": _SPACE}
_SINGLE = ("LITERAL", "NOT_LITERAL", "ANY", "IN")
_REPEATS = ("MAX_REPEAT", "MIN_REPEAT")
_UNSUPPORTED = {"ASSERT": "a lookaround", "ASSERT_NOT": "a lookaround", "GROUPREF": "a backreference"}
_WIDE = 26  # a set of this many characters lets in much of a vocabulary
_MOST_PLACES = 2000
_ANY_TEXT: _Nodes = [("MAX_REPEAT", (0, _parser.MAXREPEAT, [("IN", [("NEGATE", None)])]))]

_YEAR = "(?:[1-9][0-9]{3})"
_FOURS = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[1-9][0-9]{_FOURS}|(?:[2468][048]|[13579][26])00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_CLOCK})"
_PERIOD = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
_LABEL = "[A-Za-z0-9]+(?:-+[A-Za-z0-9]+)*"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_GROUP = "[0-9a-fA-F]{1,4}"
_IN_URI = "(?:[A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})"


def _groups(least: int, most: int) -> str:
    return f"(?:{_GROUP}(?::{_GROUP}){{{max(least - 1, 0)},{most - 1}}}){'' if least else '?'}" if most else ""


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(?:(?:[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?|[0-9]+M(?:[0-9]+D)?|[0-9]+D)(?:{_PERIOD})?|{_PERIOD}|[0-9]+W)",
    "email": rf"[\w%+'-]+(?:\.[\w%+'-]+)*@(?:{_LABEL}\.)+[A-Za-z][A-Za-z]+",
    "hostname": rf"{_LABEL}(?:\.{_LABEL})*",
    "ipv4": rf"{_BYTE}(?:\.{_BYTE}){{3}}",
    "ipv6": "|".join([_groups(8, 8), *(f"{_groups(left, left)}::{_groups(0, 7 - left)}" for left in range(8))]),
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_IN_URI}+(?:#{_IN_URI}*)?",
    "uuid": "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


class Pattern:
    """As in a JSON schema, it may match anywhere in the string, unless `whole`. Raises ValueError.

    If `widened`, it does without its lookarounds and their like, and its rules allow more than it matches.
    """

    def __init__(self, source: str, *, whole: bool = False, widened: bool = False) -> None:
        source = re.sub(r"(?<!\\)\(\?<(?=\w+>)", "(?P<", source)  # JavaScript's named groups
        try:
            with warnings.catch_warnings(action="ignore"):
                self._compiled = re.compile(source)
                tree = _parser.parse(source)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"it is not a regular expression that can be read ({error})") from None
        if tree.state.flags & ~(re.UNICODE | re.ASCII):
            raise ValueError("flags are not supported")
        around = () if whole else _ANY_TEXT
        self._adopt(_plain(_widened(tree) if widened else tree, around, around))

    def matches(self, text: str) -> bool:
        return bool(self._compiled.search(text))

    def limit_length(self, least: int, most: int | None) -> bool:
        """Whether it could: one repeated character must be all that varies in length. Raises ValueError."""
        shortest, longest = _width(self._nodes)
        most = _parser.MAXREPEAT if most is None else most
        if least <= shortest and longest <= most:
            return True
        varying = [place for place, node in enumerate(self._nodes) if len(set(_width([node]))) > 1]
        if longest < least or most < shortest:
            raise ValueError("no string of that length matches the pattern")
        kind, value = self._nodes[varying[0]]
        if len(varying) > 1 or str(kind) not in _REPEATS or _width(value[2]) != (1, 1):
            return False
        fixed = shortest - value[0]
        bounds = max(value[0], least - fixed), value[1] if most == _parser.MAXREPEAT else min(value[1], most - fixed)
        nodes = list(self._nodes)
        nodes[varying[0]] = kind, (*bounds, value[2])
        if _places(nodes, 0) > _MOST_PLACES:
            return False
        self._adopt(nodes)
        return True

    def row(self, rules: Rules, quoting: Quoting) -> Row:
        quote = literal(quoting.quote)
        return quote + _Writer(rules, quoting).sequence(self._nodes, quote)

    def _adopt(self, nodes: _Nodes) -> None:
        if _places(nodes, 0) > _MOST_PLACES:
            raise ValueError(f"with its repetitions written out, the pattern is above {_MOST_PLACES} characters long")
        self._nodes: _Nodes = nodes
        self.cost = _places(nodes, _WIDE)  # in walks of the vocabulary


class _Writer:
    """Works from the end backwards, so that every rule runs on to the end of the string."""

    def __init__(self, rules: Rules, quoting: Quoting) -> None:
        self._rules, self._quoting = rules, quoting

    def sequence(self, nodes: _Nodes, then: Row) -> Row:
        for kind, value in reversed(nodes):
            if str(kind) in _SINGLE:
                then = self._quoting.step(self._rules, _characters(kind, value), then)
            elif str(kind) in _REPEATS:
                then = self._repeat(*value, then=self._rules.named(then))
            else:
                then = self._rules.named(then)
                then = self._rules.choice(*(self.sequence(branch, then) for branch in value[1]))
        return then

    def _repeat(self, least: int, most: int, body: _Nodes, *, then: Row) -> Row:
        rest = then
        if most != _parser.MAXREPEAT:
            for _ in range(most - least):
                rest = self._rules.choice(then, self.sequence(body, rest))
        elif len(body) == 1 and str(body[0][0]) in _SINGLE:
            rest = self._rules.loop(*self._quoting.spellings(_characters(*body[0])), then=then)
        else:
            key = repr(body), self._quoting, then

            def again() -> Row:
                return self._rules.choice(then, self.sequence(body, self._rules.recursive(key, again)))

            rest = self._rules.recursive(key, again)
        for _ in range(least):
            rest = self.sequence(body, rest)
        return rest


def _plain(nodes: _Nodes, before: _Nodes | None = None, after: _Nodes | None = None) -> _Nodes:
    """Nothing but characters, repeats and branches.

    Where `nodes` reach an end of the pattern, `before` and `after` are what stands there if no anchor does.
    """
    nodes = _ungrouped(nodes)
    if before is not None and nodes and str(nodes[0][1]) in ("AT_BEGINNING", "AT_BEGINNING_STRING"):
        return _plain(nodes[1:], (), after)
    if after is not None and nodes and str(nodes[-1][1]) in ("AT_END", "AT_END_STRING"):
        return _plain(nodes[:-1], before, ())
    plain: list[tuple[Any, Any]] = []
    for place, (kind, value) in enumerate(nodes):
        if str(kind) == "BRANCH":
            ends = before if place == 0 else None, after if place == len(nodes) - 1 else None
            plain.append((kind, (None, [_plain(branch, *ends) for branch in value[1]])))
            before, after = before if ends[0] is None else None, after if ends[1] is None else None
        elif str(kind) in _REPEATS:
            plain.append((kind, (*value[:2], _plain(value[2]))))
        elif str(kind) in _SINGLE:
            plain.append((kind, value))
        elif str(kind) == "AT":
            raise ValueError("a word boundary, or an anchor in the middle, is not supported")
        else:
            raise ValueError(f"{_UNSUPPORTED.get(str(kind), 'this kind of group or repetition')} is not supported")
    return [*(before or ()), *plain, *(after or ())]


def _widened(nodes: _Nodes, *, at_start: bool = True, at_end: bool = True) -> _Nodes:
    """Without lookarounds, word boundaries and anchors in the middle. A backreference becomes any text."""
    nodes = [(kind, value) for kind, value in _ungrouped(nodes) if not str(kind).startswith("ASSERT")]
    kept: list[tuple[Any, Any]] = []
    for place, (kind, value) in enumerate(nodes):
        is_first, is_last = at_start and place == 0, at_end and place == len(nodes) - 1
        if str(kind) == "BRANCH":
            kept.append((kind, (None, [_widened(branch, at_start=is_first, at_end=is_last) for branch in value[1]])))
        elif str(kind) in _REPEATS:
            body = _widened(value[2], at_start=False, at_end=False)
            kept += [(kind, (*value[:2], body))] if body else []
        elif str(kind) == "GROUPREF":
            kept += _ANY_TEXT
        elif str(kind) != "AT" or (is_first and "BEGINNING" in str(value)) or (is_last and "END" in str(value)):
            kept.append((kind, value))
    return kept


def _ungrouped(nodes: _Nodes) -> _Nodes:
    flat: list[tuple[Any, Any]] = []
    for kind, value in nodes:
        if str(kind) == "SUBPATTERN" and any(value[1:3]):
            raise ValueError("flags are not supported")
        flat += _ungrouped(value[3]) if str(kind) == "SUBPATTERN" else [(kind, value)]
    return flat


def _characters(kind: Any, value: Any) -> Characters:
    match str(kind):
        case "LITERAL":
            return Characters.of(chr(value))
        case "NOT_LITERAL":
            return ~Characters.of(chr(value))
        case "RANGE":
            return Characters.spanning([value])
        case "ANY":
            return ANY - Characters.of("\n\r")
        case "CATEGORY":
            named = _CATEGORIES[str(value).rpartition("_")[2]]
            return ~named if "_NOT_" in str(value) else named
    is_negated = str(value[0][0]) == "NEGATE"
    listed = Characters.spanning(span for item in value[is_negated:] for span in _characters(*item).ranges)
    return ~listed if is_negated else listed


def _width(nodes: _Nodes) -> tuple[int, int]:
    """The lengths of the shortest and the longest match."""
    shortest = longest = 0
    for kind, value in nodes:
        least = most = 1
        if str(kind) in _REPEATS:
            least, most = (count * width for count, width in zip(value, _width(value[2]), strict=False))
        elif str(kind) == "BRANCH":
            widths = [_width(branch) for branch in value[1]]
            least, most = min(width[0] for width in widths), max(width[1] for width in widths)
        shortest, longest = shortest + least, min(longest + most, _parser.MAXREPEAT)
    return shortest, longest


def _places(nodes: _Nodes, size: int) -> int:
    """How many sets of at least `size` characters there are, once the repetitions are written out."""
    count = 0
    for kind, value in nodes:
        if str(kind) in _REPEATS:
            copies = value[0] + 1 if value[1] == _parser.MAXREPEAT else value[1]
            count += copies * max(_places(value[2], size), not size)
        elif str(kind) == "BRANCH":
            count += sum(_places(branch, size) for branch in value[1])
        else:
            count += len(_characters(kind, value)) >= size
    return count
