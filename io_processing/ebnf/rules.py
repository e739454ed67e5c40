"""A grammar under construction: plain BNF, in which equal rules are shared and dead ends are pruned."""

import re
from collections.abc import Callable, Hashable, Iterable

MAX_RULES = 20_000

Row = tuple[str, ...]
"""Symbols in a row, each a terminal as EBNF spells it or the name of a rule. Rows are joined with `+`."""

EMPTY: Row = ()
NEVER: Row = ("never",)

_EBNF_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|#.*|\{[\d\s,]*\}|[A-Za-z_][\w.-]*')
_LONGEST_UNROLLED = 128  # XGrammar counts longer repetitions at run time, which can take seconds for each token


class TooManyRules(Exception):
    pass


def literal(text: str) -> Row:
    # XGrammar prints a grammar and reads it again, and then takes a hex digit after \xe9 for part of the escape.
    return tuple(_quoted(piece) for piece in re.split(r"(?<=[^ -~])(?=[0-9A-Fa-f])", text) if piece)


def escaped(code: int) -> str:
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def _quoted(text: str) -> str:
    text = text.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + re.sub("[^ -~]", lambda found: escaped(ord(found[0])), text) + '"'


class Rules:
    def __init__(self) -> None:
        self._alternatives: dict[str, tuple[Row, ...]] = {}
        self._names: dict[Hashable, str] = {}
        self._verbatim: dict[str, str] = {}  # whole definitions, in EBNF
        self._doubtful = {*NEVER}  # rules that are not known to match any finite text
        self._built: dict[Hashable, Row | None] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def choice(self, *rows: Row) -> Row:
        rows = tuple(dict.fromkeys(row for row in rows if NEVER[0] not in row))
        if len(rows) < 2:
            return rows[0] if rows else NEVER
        return self._shared(rows)

    def one_of(self, texts: Iterable[str]) -> Row:
        return self.choice(*map(literal, texts))

    def optional(self, row: Row) -> Row:
        return self.choice(EMPTY, row)

    def named(self, row: Row) -> Row:
        """The row as one symbol, so that using it twice does not write it twice."""
        return row if len(row) < 2 else NEVER if NEVER[0] in row else self._shared((row,))

    def recursive(self, key: Hashable, build: Callable[[], Row]) -> Row:
        """What `build` gives, built once for each key. It may ask for its own key."""
        if key in self._built:
            if (row := self._built[key]) is None:
                row = self._built[key] = (self._new_name(),)
                self._doubtful.update(row)
            return row
        self._built[key] = None
        body = self.named(build())
        if promised := self._built[key]:
            self._define(promised[0], (body,))
        self._built[key] = promised or body
        return promised or body

    def loop(self, *rows: Row, then: Row = EMPTY) -> Row:
        """Any number of the rows, and then `then`."""
        key = "loop", rows, then
        if key not in self._names:
            name = self._names[key] = self._new_name()
            self._define(name, (then, *((*row, name) for row in rows)))
        return (self._names[key],)

    def repeat(self, row: Row, least: int, most: int | None) -> Row:
        """In a number of rules that grows with the logarithm of the bounds."""
        row = self.named(row)
        return self._exactly(row, least) + (self.loop(row) if most is None else self._up_to(row, most - least))

    def separated(self, row: Row, separator: Row, most: int | None = None) -> Row:
        """At least one."""
        row = self.named(row)
        return row + self.repeat(separator + row, 0, None if most is None else most - 1)

    def text_without(self, stops: Iterable[str]) -> Row:
        """Any text that holds none of `stops`. XGrammar has a fast path for this."""
        excludes = ", ".join(map(_quoted, sorted(set(filter(None, stops)))))
        if excludes not in self._names:
            name = self._names[excludes] = self._new_name()
            options = f"stop_eos=true, stop_str=(), loop_after_dispatch=false, excludes=({excludes})"
            self._verbatim[name] = f"{name} ::= TagDispatch({options})"
        return (self._names[excludes],)

    def foreign(self, ebnf: str) -> Row:
        """A client's own grammar, with its rules renamed so that they meet none of ours. Raises ValueError."""
        prefix = self._new_name()
        defined = set(re.findall(r"([A-Za-z_][\w.-]*)\s*::=", ebnf))
        if "root" not in defined:
            raise ValueError("it has no rule named root")

        def rename(token: re.Match[str]) -> str:
            if token[0][0] == "{" and any(int(bound) > _LONGEST_UNROLLED for bound in re.findall(r"\d+", token[0])):
                raise ValueError(f"the repetition {token[0]} is above the limit of {_LONGEST_UNROLLED}")
            return f"{prefix}_{token[0]}" if token[0] in defined else token[0]

        self._verbatim[f"{prefix}_root"] = _EBNF_TOKEN.sub(rename, ebnf)
        return (f"{prefix}_root",)

    def is_possible(self, row: Row) -> bool:
        """Whether any finite text matches. Ask only when no `recursive` rule is being built."""
        while not self._doubtful.isdisjoint(row):
            proven = {name for name in self._doubtful if self._live(name)}
            if not proven:
                return False
            self._doubtful -= proven
        return True

    def ebnf(self, root: Row) -> str:
        """Without dead ends: in one, the engine would mask every token and then pick any."""
        self.is_possible(NEVER)  # which settles every doubt
        self._alternatives["root"] = (root,)
        lines, pending, seen = [], ["root"], {"root"}
        for name in pending:
            rows = self._live(name)
            body = " | ".join(" ".join(row) or '""' for row in rows)
            lines.append(self._verbatim.get(name) or f"{name} ::= {body}")
            for symbol in (symbol for row in rows for symbol in row):
                if symbol[0] not in '"[' and symbol not in seen:
                    seen.add(symbol)
                    pending.append(symbol)
        return "\n".join(lines) + "\n"

    def _exactly(self, row: Row, count: int) -> Row:
        return row * count if count < 3 else self._exactly(self.named(row + row), count // 2) + row * (count % 2)

    def _up_to(self, row: Row, count: int) -> Row:
        if count == 0:
            return EMPTY
        if count < 8 or count % 2 == 0:
            return self.optional(row + self._up_to(row, count - 1))
        return self._up_to(self.named(row + row), count // 2) + self.optional(row)

    def _shared(self, rows: tuple[Row, ...]) -> Row:
        if rows not in self._names:
            self._names[rows] = self._new_name()
            self._define(self._names[rows], rows)
        return (self._names[rows],)

    def _define(self, name: str, rows: tuple[Row, ...]) -> None:
        self._alternatives[name] = rows
        self._doubtful.add(name)
        if self._live(name):
            self._doubtful.remove(name)

    def _live(self, name: str) -> list[Row]:
        return [row for row in self._alternatives.get(name, ()) if self._doubtful.isdisjoint(row)]

    def _new_name(self) -> str:
        self._count += 1
        if self._count > MAX_RULES:
            raise TooManyRules
        return f"r{self._count}"
