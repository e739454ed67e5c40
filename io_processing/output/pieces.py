"""A call that is sent while the model writes it, and how that ends once the whole call has been judged."""

from dataclasses import dataclass

from io_processing.conversation import ToolCall
from io_processing.syntaxes import literals

# Many clients complete partial JSON, and would run half a call. No lenient parser can complete this.
_SPOILER = '"unfinished_call": <it was cut or broken, and must not be run>]'


@dataclass(frozen=True)
class CallStart:
    """Pieces follow, and then either the whole `ToolCall` with this id, or `CallAbandoned`."""

    name: str
    id: str


@dataclass(frozen=True)
class ArgumentsPiece:
    text: str


@dataclass(frozen=True)
class CallAbandoned:
    """The call that had started is not made. Its last piece has made its arguments unreadable."""


CallProgress = CallStart | ArgumentsPiece | CallAbandoned


class OpenCall:
    """What has been sent of a call's arguments. That never includes their closing brace."""

    def __init__(self, name: str, call_id: str) -> None:
        self.name, self.id = name, call_id
        self._pieces: list[str] = []
        self._ending = ""

    def extend(self, text: str, ending: str) -> None:
        """`ending` would close the member that `text` has left open."""
        self._pieces.append(text)
        self._ending = ending

    def rest_of(self, call: ToolCall) -> str | None:
        """The last piece, or None if no piece can make this call of what has been sent."""
        sent = "".join(self._pieces)
        if call.name != self.name:
            return None
        if call.arguments.startswith(sent):
            return call.arguments.removeprefix(sent)
        # The model has given a key a second value. In JSON the later one wins, so the pieces repeat the key too.
        before, after = literals.parse_text(sent + self._ending + "}"), literals.parse_text(call.arguments)
        if not (isinstance(before, dict) and isinstance(after, dict) and before.keys() <= after.keys()):
            return None
        news = {key: value for key, value in after.items() if key not in before or before[key] != value}
        return self._next_member + literals.to_json(news).removeprefix("{") if news else self._ending + "}"

    def spoiler(self) -> str:
        """The last piece of a call that is not made."""
        return self._next_member + _SPOILER

    @property
    def _next_member(self) -> str:
        return "" if self._pieces == ["{"] else self._ending + ", "
