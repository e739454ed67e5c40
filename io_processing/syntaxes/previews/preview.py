"""The JSON of a call's arguments, as far as it is certain while the model is still writing them.

A preview judges nothing. It stops at whatever it cannot foresee, and the rest is sent when the call has been read.
"""

from dataclasses import dataclass, field

from io_processing.syntaxes import literals
from io_processing.syntaxes.base import ARGUMENT_KEYS, LOOSE_ARGUMENT_KEYS, Attempt, Audience
from io_processing.syntaxes.literals import Value
from io_processing.syntaxes.parameter_types import ParameterTypes, Place


@dataclass
class _Level:
    closer: str
    place: Place
    length: int = 0
    keys: set[str] = field(default_factory=set)


class Preview:
    """Spells the arguments as `literals.to_json` will. Before `start` and after a stop, its methods do nothing."""

    def __init__(self, name: str, attempt: Attempt) -> None:
        self._name, self._attempt = name, attempt
        self._audience: Audience | None = None
        self._types = ParameterTypes.of(name, attempt)
        self._place = self._types.arguments  # of the last key's value
        self._levels = [_Level("}", self._place)]
        self._key = ""  # as JSON; it waits for its value, so that what is sent can always be closed
        self._shown: int | None = None  # how many characters of the open string
        self._may_be_envelope = False

    @property
    def is_on(self) -> bool:
        return self._audience is not None

    def start(self) -> None:
        """Only a listed name is sure enough to be a call's."""
        audience = self._attempt.audience
        if audience and self._name in self._attempt.tools and audience.start_call(self._name):
            self._audience = audience
            self._write("{")

    def key(self, key: str) -> None:
        level = self._levels[-1]
        # A whole envelope may stand where only its inside belongs. Its first member shows whether this can be one.
        is_first = self.is_on and len(self._levels) == 1 and not level.keys
        is_wrapper = is_first and key in (*ARGUMENT_KEYS, *LOOSE_ARGUMENT_KEYS)
        if key in level.keys or (is_wrapper and key not in self._types.names):
            self._audience = None
        self._may_be_envelope = is_first and key == "name"
        level.keys.add(key)
        self._place = level.place.member(key)
        self._key = literals.to_json(key) + ": "

    def text(self, text: str) -> None:
        """More of a value that is a string. `value` ends it."""
        if text and self.is_on and not self._may_be_envelope:
            opening = self._lead() + '"' if self._shown is None else ""
            self._shown = (self._shown or 0) + len(text)
            self._write(opening + literals.to_json(text)[1:-1])

    def value(self, value: Value) -> None:
        """A whole value. Raises BrokenCall at one that the schema does not settle."""
        shown, self._shown = self._shown, None
        if self._may_be_envelope and value == self._name:
            self._audience = None
        elif shown is not None and isinstance(value, str):
            self._write(literals.to_json(value[shown:])[1:])
        elif self.is_on:
            self._write(self._lead() + literals.to_json(self._next_place.fitted(value)))

    def open(self, brackets: str) -> None:
        """A value that is an object or an array."""
        lead, self._may_be_envelope = self._lead(), False
        self._levels.append(_Level(brackets[1], self._next_place))
        self._write(lead + brackets[0])

    def close(self) -> None:
        self._write(self._levels.pop().closer)

    @property
    def _next_place(self) -> Place:
        level = self._levels[-1]
        return level.place.item if level.closer == "]" else self._place

    def _lead(self) -> str:
        level, key, self._key = self._levels[-1], self._key, ""
        level.length += 1
        return key if level.length == 1 else ", " + key

    def _write(self, text: str) -> None:
        if self._audience:
            closers = "".join(level.closer for level in self._levels[:0:-1])
            self._audience.write_arguments(text, closers if self._shown is None else '"' + closers)
