"""`<function=get_weather><parameter=city>Oslo</parameter></function>` and its kin.

This is not XML: nothing is escaped, a value is raw text, and its type comes from the tool's schema.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass

from io_processing.conversation import ToolCall
from io_processing.ebnf.notation import JSON, Notation, gap
from io_processing.ebnf.quoting import Quoting
from io_processing.ebnf.rules import EMPTY, NEVER, Row, Rules, literal
from io_processing.symbols.cursor import END, Cursor, Reading, Tap
from io_processing.symbols.lexer import is_blank, is_tag
from io_processing.syntaxes import labels, literals, slips
from io_processing.syntaxes.base import Attempt, BrokenCall, Syntax, at_end_of_call, checked_name, read_name
from io_processing.syntaxes.parameter_types import ParameterTypes
from io_processing.syntaxes.previews.preview import Preview
from io_processing.syntaxes.previews.raw import RawValue

_SLIPPED_LABEL = re.compile(r"""<?(?:[\w:]*+(?: name)?=)?["']?([^"'=<]+)["']?""")


@dataclass(frozen=True, kw_only=True)
class XmlParameters(Syntax):
    """A call is `call_start NAME line_break PARAMETER... call_end`, and each parameter is

        key_start KEY [key_end line_break value_start] margin VALUE margin value_end line_break

    `name_label` and `key_label` show how NAME and KEY are written, with {} in their place.
    """

    name_label: str = "{}"
    key_start: str
    key_label: str = "{}"
    key_end: str = ""
    value_start: str = ""
    value_end: str
    line_break: str = "\n"
    margin: str = ""
    verbatim: bool = False  # otherwise one newline at each end of a value is layout
    cdata: bool = False  # a value may be wrapped in <![CDATA[...]]>

    @property
    def inner_tags(self) -> tuple[str, ...]:
        return self.key_start, self.key_end, self.value_start, self.value_end

    def read_call(self, cursor: Cursor, attempt: Attempt) -> Reading[ToolCall]:
        name = yield from self._name(cursor, attempt)
        types = ParameterTypes.of(name, attempt)
        arguments: dict[str, literals.Value] = {}
        if (yield from slips.sees_arguments(cursor, name, attempt)):
            arguments, attempt.repaired = (yield from literals.read_object(cursor, attempt)), True
        awaited, preview = types.names - arguments.keys(), Preview(name, attempt)
        while key := (yield from self._next_key(cursor, attempt, awaited)):
            awaited.discard(key)
            if not arguments:
                preview.start()
            shown = RawValue(preview, types, key) if preview.is_on and key not in arguments else None
            yield from self._open_value(cursor, attempt)
            text = yield from self._value(cursor, attempt, key, awaited, shown)
            if attempt.repaired and _holds_parameter(text, key, awaited):
                raise BrokenCall
            arguments.setdefault(key, types.convert(key, text))
            if shown:
                preview.value(arguments[key])
        if not (yield from cursor.accept(self.call_end)):
            # A tag and one unknown word, with nothing to close them, are more likely prose.
            if not (yield from self._at_next_part(cursor, attempt)) or not (arguments or name in attempt.tools):
                raise BrokenCall
            if (yield from self._sees_rest_of_call(cursor)):
                raise BrokenCall
            attempt.repaired = True
        return slips.call_with(name, arguments, attempt)

    def write_call(self, call: ToolCall) -> str:
        written = labels.write(self.name_label, call.name) + self.line_break
        for key, value in json.loads(call.arguments).items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            if self.cdata and any(character in text for character in "<&\n"):
                text = f"<![CDATA[{text}]]>"
            written += self.key_start + labels.write(self.key_label, key, value)
            written += self.key_end + self.line_break + self.value_start if self.key_end else ""
            written += self.margin + text + self.margin + self.value_end + self.line_break
        return written

    @property
    def notation(self) -> Notation:
        # Either of the last two would tell the reader that the value's end tag is missing.
        stops = self.value_end, self.key_start + labels.lead(self.key_label), self.call_end
        values = Notation(quotings=(Quoting("", stops, has_escapes=False),), python_words=True, members=JSON)
        return _Parameters(tags=self, bare_keys=True, members=values)

    def call_rule(self, rules: Rules, name: str, arguments: Row) -> Row:
        head = literal(self.call_start) + labels.rule(rules, self.name_label, literal(name))
        return head + arguments + literal(self.call_end)

    def _name(self, cursor: Cursor, attempt: Attempt) -> Reading[str]:
        yield from slips.skip_tags(cursor, self.call_start)
        if self.name_label == "{}":
            return (yield from self._name_before_key(cursor, attempt)) or (yield from read_name(cursor, attempt))
        name = checked_name((yield from _attribute(cursor, self.call_start, self.name_label)), attempt)
        half = name[: len(name) // 2]  # Where tools are offered as NAME.*, models write NAME.NAME.
        return half if name == f"{half}.{half}" and half in attempt.tools and name not in attempt.tools else name

    def _name_before_key(self, cursor: Cursor, attempt: Attempt) -> Reading[str]:
        """A name that runs into its first key, if only one split gives a listed tool and its parameter. Else ""."""
        yield from cursor.take_while(is_blank)
        start = cursor.position
        text = yield from cursor.take_while(lambda symbol: len(symbol) == 1 and symbol not in "\n{(")
        runs_on = self.key_end and (yield from cursor.peek()) == self.key_end
        names = [name for name in attempt.tools if text.startswith(name)] if runs_on else []
        names = [name for name in names if text[len(name) :].strip() in ParameterTypes.of(name, attempt).names]
        name = names[0] if len(names) == 1 else ""
        cursor.position = start + len(name)
        return name

    def _next_key(self, cursor: Cursor, attempt: Attempt, awaited: Collection[str]) -> Reading[str]:
        """The next parameter's key, or "" if the parameters end here."""
        start, upcoming = cursor.position, (yield from cursor.upcoming())
        if upcoming == self.call_end:
            return ""
        if upcoming == self.key_start and (key := (yield from self._key(cursor))):
            return key
        broke_at, cursor.position = cursor.position, start
        if (key := (yield from self._slipped_key(cursor, attempt, awaited))) and key in awaited:
            attempt.repaired = True
            return key
        cursor.position = broke_at
        if key or upcoming == self.key_start:
            raise BrokenCall
        return ""

    def _slipped_key(self, cursor: Cursor, attempt: Attempt, awaited: Collection[str]) -> Reading[str]:
        """A key with a tag that is missing, doubled or the wrong one, or "" if what is next is no key."""
        closers = self.value_end, self.call_end, self.end, *attempt.boundaries
        if is_tag(tag := (yield from cursor.upcoming())) and tag not in closers:
            yield from slips.skip_tags(cursor, tag, *self.openers, self.key_start, self.key_end, self.value_start)
        yield from cursor.take_while(is_blank)
        label = yield from cursor.take_while(lambda symbol: len(symbol) == 1 and symbol not in ">\n")
        key = found[1] if (found := _SLIPPED_LABEL.fullmatch(label.strip())) else ""
        if self.key_end:
            is_key = (yield from cursor.upcoming()) in (self.key_end, self.value_start or self.key_end)
        else:  # Here only the schema tells a key from text, or from the name of the next call.
            is_key = key in awaited and key not in attempt.tools and (yield from cursor.take_exactly(">"))
        return key if is_key else ""

    def _open_value(self, cursor: Cursor, attempt: Attempt) -> Reading[None]:
        """Read up to the value. Without its start tag, it has to be plain text that its own end tag closes."""
        if not self.key_end or (yield from cursor.accept(self.value_start)):
            return
        surplus = (self.key_start, self.value_end) if self.value_start else ()
        attempt.repaired |= bool((yield from slips.skip_tags(cursor, self.key_end, *surplus)))
        if self.value_start and not (yield from cursor.accept(self.value_start)):
            yield from cursor.take_exactly(self.line_break)
            start, text = cursor.position, (yield from cursor.take_while(lambda symbol: not is_tag(symbol)))
            if not text.strip() or (yield from cursor.peek()) != self.value_end:
                raise BrokenCall
            cursor.position, attempt.repaired = start, True

    def _key(self, cursor: Cursor) -> Reading[str]:
        """The key, or "" if it is malformed."""
        yield from cursor.accept(self.key_start)
        if not self.key_end:
            return (yield from _attribute(cursor, self.key_start, self.key_label))
        key = yield from cursor.take_while(lambda symbol: not is_tag(symbol))
        return key.strip() if (yield from cursor.accept(self.key_end)) else ""

    def _value(
        self, cursor: Cursor, attempt: Attempt, key: str, awaited: Collection[str], shown: RawValue | None
    ) -> Reading[str]:
        """A value may quote any tag, so a tag ends it only if what follows fits the rest of the call."""
        tap = shown.extend if shown else None
        if self.cdata and (yield from cursor.upcoming()) == "<" and (text := (yield from self._cdata(cursor, tap))):
            return text.removesuffix("]]>")
        start, opens_twice = cursor.position, (yield from cursor.peek()) == self.value_start
        tap = None if opens_twice else tap
        if shown and not self.verbatim:
            shown.margin = "\n"
        quoted: set[str] = set()
        tag, is_example = "", False
        while True:
            run = yield from cursor.take_while(lambda symbol: not is_tag(symbol), tap)
            is_example |= tag == self.call_start and bool(run.strip())  # The value shows a call, name and all.
            end, tag = cursor.position, (yield from cursor.peek())
            if tag == END or tag in attempt.boundaries:
                raise BrokenCall
            if tag == self.value_end:
                yield from cursor.take()
                # Of two end tags in a row, the first is text only if the value has opened a tag for it to close.
                if run.endswith(self.margin) and quoted.isdisjoint((self.key_start, self.value_start)):
                    yield from cursor.accept(self.value_end)
                closes = yield from self._follows_value(cursor, attempt, awaited)
            else:
                in_place = run.endswith(self.margin) or self.value_end in quoted
                closes = in_place and not is_example and (yield from self._shows_missing_end(cursor, attempt, awaited))
            cursor.position = end
            if closes:
                break
            quoted.add((yield from cursor.take()))
            if tap:
                tap(tag)

        text = cursor.text_since(start)
        ends = yield from slips.skip_tags(cursor, self.value_end)
        attempt.repaired |= ends != 1
        if not ends:
            if self.value_end in quoted or (self.verbatim and text[-1:].isspace()):
                raise BrokenCall  # where the value ended would be a guess
            text = _without_misspelled_end(text, key)
        if opens_twice and self.value_end not in quoted:
            text, attempt.repaired = text.removeprefix(self.value_start), True
        return text if self.verbatim else text.removeprefix("\n").removesuffix("\n")

    def _cdata(self, cursor: Cursor, tap: Tap | None) -> Reading[str]:
        """The inside of a CDATA section and its closing brackets, or "" if the value is not one."""
        start = cursor.position
        yield from cursor.take_while(is_blank)
        if not (yield from cursor.take_exactly("<![CDATA[")):
            cursor.position = start
            return ""
        start = cursor.position
        while True:
            yield from cursor.take_while(lambda symbol: symbol != "]", tap)
            bracket = cursor.position
            if not (yield from cursor.take_exactly("]]>")):
                if not (yield from cursor.take()):
                    raise BrokenCall
            elif (yield from cursor.upcoming()) == self.value_end:
                text = cursor.text_since(start)
                yield from slips.skip_tags(cursor, self.value_end)
                return text
            if tap:
                tap(cursor.text_since(bracket))

    def _follows_value(self, cursor: Cursor, attempt: Attempt, awaited: Collection[str]) -> Reading[bool]:
        if (yield from cursor.upcoming()) in (self.key_start, self.call_end, END):
            return True
        if (yield from self._at_next_part(cursor, attempt)):
            return True
        return bool((yield from self._slipped_key(cursor, attempt, awaited)))

    def _shows_missing_end(self, cursor: Cursor, attempt: Attempt, awaited: Collection[str]) -> Reading[bool]:
        """Whether the tool's next parameter starts here, or the call ends, though the value has not been closed."""
        if (yield from cursor.peek()) == self.key_start:
            return (yield from self._key(cursor)) in awaited
        return (yield from cursor.take()) == self.call_end and (yield from self._at_next_part(cursor, attempt))

    def _sees_rest_of_call(self, cursor: Cursor) -> Reading[bool]:
        """Whether the opening tag that is next begins no call, since a piece of a parameter follows it."""
        start, seen = cursor.position, False
        if (yield from slips.skip_tags(cursor, *self.openers)):
            name = yield from cursor.take_while(lambda symbol: not is_tag(symbol))
            tag = yield from cursor.peek()
            seen = tag != END and tag in self.inner_tags and not (tag == self.key_start and name.strip())
        cursor.position = start
        return seen

    def _at_next_part(self, cursor: Cursor, attempt: Attempt) -> Reading[bool]:
        """Whether what comes next can only follow a call."""
        if not (yield from at_end_of_call(cursor)):
            return False
        return cursor.at_stop or (yield from cursor.peek()) in {*self.openers, self.end, *attempt.boundaries}


@dataclass(frozen=True, kw_only=True)
class _Parameters(Notation):
    tags: XmlParameters

    def comma(self, rules: Rules) -> Row:
        return gap(rules)

    def object(self, rules: Rules, members: Row, *, or_empty: bool = False) -> Row:
        return gap(rules) + rules.choice(members + gap(rules), EMPTY if or_empty else NEVER)

    def key(self, rules: Rules, name: str) -> Row:
        return literal(name)

    def member(self, rules: Rules, key: Row, value: Row) -> Row:
        tags = self.tags
        head = literal(tags.key_start) + labels.rule(rules, tags.key_label, key) + literal(tags.key_end)
        head += gap(rules) + literal(tags.value_start) if tags.value_start else EMPTY
        return head + literal(tags.margin) + value + literal(tags.margin + tags.value_end)


def _without_misspelled_end(text: str, key: str) -> str:
    """Models close a value with `</city>` or `</paramter>` at times."""
    found = re.search(r"</([\w-]+)>\s*\Z", text)
    return text[: found.start()] if found and (found[1] == key or found[1].startswith("param")) else text


def _holds_parameter(text: str, key: str, awaited: Collection[str]) -> bool:
    """Whether a value has run over a misspelled end, as in `Oslo</city><days>3`."""
    following = re.findall(rf"</(?:{re.escape(key)}|param[\w-]*+)>\s*+(<[^<>]*+)>", text)
    return any((found := _SLIPPED_LABEL.fullmatch(label)) and found[1] in awaited for label in following)


def _attribute(cursor: Cursor, tag: str, form: str) -> Reading[str]:
    """The word in the rest of a tag such as `<parameter=city>` or `<param name="city">`, or "" if there is none."""
    if not re.fullmatch(r"""[^\s=>]+( name)?=["']?\{\}["']?>""", tag + form):  # models mix these forms up
        return (yield from labels.read(cursor, form))
    rest = yield from cursor.take_while(lambda symbol: len(symbol) == 1 and symbol not in "<>\n")
    label, _, word = (tag + rest).partition("=")
    if label.split()[1:] not in ([], ["name"]) or "=" in word or not (yield from cursor.take_exactly(">")):
        return ""
    return word.strip().strip("\"'")
