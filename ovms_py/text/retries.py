"""Calls that break their tool's schema: what the model is told of them, and which of its new calls replace them."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from io_processing.conversation import Conversation, Message, Tool, ToolCall
from io_processing.prompt.history import merge
from io_processing.validation import Breach, breaches

# These words move a small model's accuracy: score every change with scripts/bfcl.
_SENT = "Sent. Its result will follow. Do not call it again."
_NOT_RUN = "Not run. {} Call again with valid arguments, or, if the user did not give them, say what is missing."
_KEY = re.compile(r'"\w+":')


@dataclass(frozen=True)
class FaultyCall:
    call: ToolCall
    breaches: Sequence[Breach]


@dataclass(eq=False)
class _Held:
    first: ToolCall
    latest: FaultyCall


class CallReview:
    """Judges the calls of one choice, through all of its tries."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self.faulty: list[FaultyCall] = []  # of every try
        self.replaced = 0
        self._tools = tools
        self._sent: list[ToolCall] = []
        self._held: list[_Held] = []
        self._told = 0  # how many of the sent calls a hidden turn has shown

    @property
    def has_sent(self) -> bool:
        return bool(self._sent)

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def admits(self, call: ToolCall, *, may_hold: bool) -> bool:
        """Whether a call of the first try goes out now."""
        if (fault := self._fault(call)) and may_hold:
            self._held.append(_Held(call, fault))
            return False
        self._sent.append(call)
        return True

    def admits_again(self, call: ToolCall) -> bool:
        """Whether a call of a retry goes out, in place of one that is held."""
        if not (held := self._replaced_by(call)):
            return False
        if fault := self._fault(call):
            held.latest = fault
            return False
        self._held = [other for other in self._held if not _is_same(other.first, held.first)]
        self._sent.append(call)
        self.replaced += 1
        return True

    def give_up(self) -> list[ToolCall]:
        """The calls that are still held, as the model first wrote them."""
        calls = [held.first for held in self._held]
        self._sent += calls
        self._held.clear()
        return calls

    def drop_held(self) -> None:
        self._held.clear()

    def with_feedback(self, conversation: Conversation, said: Message) -> Conversation:
        """With the model's last turn, whose text is `said`, and a result for each of its calls."""
        results = [(call, _SENT) for call in self._sent[self._told :]]
        for held in self._held:
            results.append((held.latest.call, _NOT_RUN.format(" ".join(one.message for one in held.latest.breaches))))
        self._told = len(self._sent)
        messages = list(conversation.messages)
        # Without ids, since a call that is still held may stand in two turns.
        turn = replace(said, tool_calls=[replace(call, id="") for call, _ in results])
        if messages[-1].role == "assistant":  # the client had begun the turn
            turn = merge(messages.pop(), turn)
        messages += [turn, *(Message("tool", result) for _, result in results)]
        variables = {**conversation.template_variables, "add_generation_prompt": True}
        return Conversation(messages, conversation.tools, variables)

    def _fault(self, call: ToolCall) -> FaultyCall | None:
        if not (found := breaches(call, self._tools)):
            return None
        self.faulty.append(FaultyCall(call, found))
        return self.faulty[-1]

    def _replaced_by(self, call: ToolCall) -> _Held | None:
        """A model often writes all of its calls again, and may reword one that was sent."""
        sent = [other for other in self._sent if other.name == call.name]
        candidates = [held for held in self._held if call.name in (held.first.name, held.latest.call.name)]
        if not candidates:
            # After a call that was sent, one of another tool is likelier the next step, which must wait for a result.
            known = {tool.name for tool in self._tools}
            candidates = [held for held in self._held if not self._sent or held.first.name not in known]
        if not candidates or any(_is_same(call, other) for other in sent):
            return None
        nearest = max(candidates, key=lambda held: _likeness(call, held.first))
        is_reworded = any(_likeness(call, other) > _likeness(call, nearest.first) for other in sent)
        return None if is_reworded else nearest


def _is_same(one: ToolCall, other: ToolCall) -> bool:
    """But for layout, the order of keys and letter case."""
    return one.name == other.name and _values(one) == _values(other)


def _values(call: ToolCall) -> object:
    try:
        return json.loads(call.arguments.lower())
    except (ValueError, RecursionError):  # too many digits, or nested too deeply
        return call.arguments


def _likeness(one: ToolCall, other: ToolCall) -> float:
    """The share of the words in their values that both have."""
    ours, theirs = ({*re.findall(r"\w+", _KEY.sub("", call.arguments).lower())} for call in (one, other))
    return len(ours & theirs) / max(len(ours | theirs), 1)
