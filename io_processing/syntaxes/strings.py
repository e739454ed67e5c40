"""Quoted strings: where they end, and what their escapes mean."""

import re

from io_processing.symbols.cursor import Cursor, Reading, Tap
from io_processing.symbols.lexer import is_tag
from io_processing.syntaxes.base import BrokenCall

_SHARED = r"""["'\\bfnrt]|u[0-9a-fA-F]{4}"""
_JSON = rf"{_SHARED}|/"
_PYTHON = _SHARED + r"|[av\n]|x[0-9a-fA-F]{2}|U[0-9a-fA-F]{8}|[0-3][0-7]{2}|[0-7]{1,2}|N\{[\w -]{1,100}\}"
_ESCAPE = re.compile(rf"\\(?:{_PYTHON}|/)", re.ASCII)
_REPR = rf"{_SHARED}|x[01]|U000"
_SOUND_JSON, _SOUND_PYTHON, _SOUND_REPR = (
    re.compile(rf"(?:[^\\]++|\\(?:{valid}))*+", re.ASCII) for valid in (_JSON, _PYTHON, _REPR)
)

# A \n that no name goes on from is a line's end, as in `with open(p) as f:\n    data = f.read()`.
_SEPARATOR = r"""\\(?!["']|(?:r\\)?n(?![a-z0-9_.-]))"""
_PLAIN_NAME = r"""[^\s\\"']*+"""
_NAME_WITH_BLANKS = rf"[\w.-]++(?: [\w().-]++){{1,3}}(?<!\.)(?={_SEPARATOR})"
_DRIVE_PATH = re.compile(
    rf"(?:(?<!\w)|(?<=\\[nrt]))[A-Za-z]:(?:{_SEPARATOR}\\?(?:{_NAME_WITH_BLANKS}|{_PLAIN_NAME}))++"
)
_ESCAPE_IN_PROSE = re.compile(r"""\\(?:["'\\nrt]|u[0-9a-fA-F]{4})""")
_PATH_OR_ESCAPE = re.compile(rf"{_DRIVE_PATH.pattern}|(?P<escape>{_ESCAPE_IN_PROSE.pattern})")

# What reads the same however the rest of the string turns out. Half of a surrogate pair waits for the other half.
_OUTSIDE_PATH = r"""(?:(?<![A-Za-z]:)|(?<=\w\w:)(?<!\\[nrt]\w:)|(?=\\["']|(?:\\r)?\\n[^a-z0-9_.-]))"""
_CHARACTER = r"u(?![dD][89abAB])[0-9a-fA-F]{4}|u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_SETTLED_JSON, _SETTLED_PYTHON = (
    re.compile(rf"""(?:[^\\]++|{_OUTSIDE_PATH}\\(?:["'\\nrt]|{_CHARACTER}|[^{initials}]))*+""")
    for initials in ("bfu/", r"bfu/avxUN0-7\n")
)
_SETTLED_WITHOUT_BLANK = {quote: re.compile(rf"(?:[^\\]++|\\{quote})*+") for quote in "\"'"}
_LOOKBEHIND, _LOOKAHEAD = 4, 12  # the most that those patterns need


def read_body(cursor: Cursor, tap: Tap | None = None) -> Reading[str]:
    """From an opening quote to its closing one. Tags in between are text. Raises BrokenCall if the reply ends first."""
    quote = yield from cursor.take()
    has_escapes = not is_tag(quote)
    is_triple = has_escapes and (yield from cursor.take_exactly([quote, quote]))
    closer = [quote] * (3 if is_triple else 1)
    start = cursor.position
    while True:
        yield from cursor.take_while(lambda symbol: symbol != quote and symbol != "\\", tap)
        if (yield from cursor.sees(closer)):
            body = cursor.text_since(start)
            cursor.position += len(closer)
            return body
        if not (symbol := (yield from cursor.take())):
            raise BrokenCall
        if symbol == "\\" and has_escapes:
            symbol += yield from cursor.take()
        if tap:
            tap(symbol)


class GrowingBody:
    """The start of what `unescape` will give. It ends before the first escape whose meaning depends on the rest."""

    def __init__(self, quote: str, *, python: bool) -> None:
        self._settled = _SETTLED_WITHOUT_BLANK[quote]
        self._after_blank = _SETTLED_PYTHON if python else _SETTLED_JSON
        self._before = ""
        self._held: list[str] = []
        self._is_stuck = False

    def extend(self, text: str) -> str:
        """Gives what has become certain."""
        self._held.append(text)
        if self._settled is not self._after_blank and re.search(r"\s", text):
            self._settled, self._is_stuck = self._after_blank, False
        if self._is_stuck:
            return ""
        body, start = self._before + "".join(self._held), len(self._before)
        end = found.end() if (found := self._settled.match(body, start)) else start
        self._before, self._held = body[:end][-_LOOKBEHIND:], [body[end:]]
        self._is_stuck = len(body) - end > _LOOKAHEAD
        return _with_pairs_joined(_ESCAPE_IN_PROSE.sub(_meaning, body[start:end]))


def unescape(body: str, quote: str, *, python: bool) -> str:
    """One invalid escape shows that the string was not escaped with care, and then most of its backslashes stay."""
    if "\\" not in body:
        return body
    if _is_escaped_with_care(body, python=python):
        text = _ESCAPE.sub(_meaning, body)
    elif re.search(r"\s", body):  # prose, a command or source code, which is to keep its lines
        text = _PATH_OR_ESCAPE.sub(lambda found: _meaning(found) if found["escape"] else found[0], body)
    else:  # a path or a pattern
        text = body.replace("\\" + quote, quote)
    return _with_pairs_joined(text)


def _with_pairs_joined(text: str) -> str:
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")


def _is_escaped_with_care(body: str, *, python: bool) -> bool:
    if not (_SOUND_PYTHON if python else _SOUND_JSON).fullmatch(body):
        return False
    # Python can read 'C:\apps\x64', but would never write a bell or a "d" like that.
    return not python or ":\\" not in body or all(map(_SOUND_REPR.fullmatch, _DRIVE_PATH.findall(body)))


def _meaning(escape: re.Match[str]) -> str:
    try:
        return "/" if escape[0] == "\\/" else escape[0].encode().decode("unicode_escape")
    except UnicodeDecodeError:
        raise BrokenCall from None
