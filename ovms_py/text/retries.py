"""Calls and answers that break their schema: what the model is told, and which of its new calls replace them."""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from io_processing.conversation import Conversation, Message, Tool, ToolCall
from io_processing.prompt.history import merge
from io_processing.validation import Breach, breaches

# These words move a small model's accuracy: score every change with scripts/bfcl.
_SENT = "Sent. Its result will follow. Do not call it again."
_NOT_RUN = "Not run. {} Call again with valid arguments, or, if the user did not give them, say what is missing."
_MISFIT = "That answer does not fit its schema. {} Write the whole answer again, with that corrected."
_KEY = re.compile(r'"\w+":')


@dataclass(frozen=True)
class FaultyCall:
    call: ToolCall
    breaches: Sequence[Breach]


@dataclass(frozen=True)
class _Sent:
    call: ToolCall
    in_place_of: ToolCall | None = None


@dataclass(eq=False)
class _Held:
    first: ToolCall
    latest: FaultyCall


class CallReview:
    """Judges the calls of one choice, through all of its tries."""

    def __init__(self, tools: Sequence[Tool], unchecked: Collection[str] = ()) -> None:
        self.faulty: list[FaultyCall] = []  # of every try
        self._tools, self._unchecked = tools, unchecked
        self._sent: list[_Sent] = []
        self._held: list[_Held] = []
        self._of_other_tools: list[ToolCall] = []  # in the retry that is under way
        self._told = 0  # how many of the sent calls a hidden turn has shown

    @property
    def has_sent(self) -> bool:
        return bool(self._sent)

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    @property
    def replaced(self) -> int:
        return sum(sent.in_place_of is not None for sent in self._sent)

    def admits(self, call: ToolCall, *, may_hold: bool) -> bool:
        """Whether a call of the first try goes out now."""
        if (fault := self._fault(call)) and may_hold:
            self._held.append(_Held(call, fault))
            return False
        self._sent.append(_Sent(call))
        return True

    def admits_again(self, call: ToolCall) -> bool:
        """Whether a call of a retry goes out now, in place of one that is held."""
        candidates = [held for held in self._held if call.name in (held.first.name, held.latest.call.name)]
        if not candidates:
            self._of_other_tools.append(call)
        return self._replaces(call, candidates)

    def end_retry(self) -> Iterator[ToolCall]:
        """A call of another tool goes out only now, if the model has not mended the held one instead."""
        calls, self._of_other_tools = self._of_other_tools, []
        known = {tool.name for tool in self._tools}
        for call in calls:
            # After a call that was sent, it is likelier the next step, which must wait for a result.
            if self._replaces(call, [held for held in self._held if not self._sent or held.first.name not in known]):
                yield call

    def yields_to(self, words: str) -> bool:
        """Drop the held calls for a retry's words, unless those are one of the calls again, without its markup."""
        for name in {held.latest.call.name for held in self._held}:
            if f"{name}(" in words or "{" in words.partition(name)[2]:
                return False
        self._held.clear()
        return True

    def give_up(self) -> list[ToolCall]:
        """The calls that are still held, as the model first wrote them."""
        calls = [held.first for held in self._held]
        self._sent += map(_Sent, calls)
        self._held.clear()
        return calls

    def with_feedback(self, conversation: Conversation, said: Message) -> Conversation:
        """With the model's last turn, whose text is `said`, and a result for each of its calls."""
        results = [(sent.call, _SENT) for sent in self._sent[self._told :]]
        for held in self._held:
            results.append((held.latest.call, _NOT_RUN.format(" ".join(one.message for one in held.latest.breaches))))
        self._told = len(self._sent)
        # Without ids, since a call that is still held may stand in two turns.
        turn = replace(said, tool_calls=[replace(call, id="") for call, _ in results])
        return _continued(conversation, turn, [Message("tool", result) for _, result in results])

    def _fault(self, call: ToolCall) -> FaultyCall | None:
        if call.name in self._unchecked or not (found := breaches(call, self._tools)):
            return None
        self.faulty.append(FaultyCall(call, found))
        return self.faulty[-1]

    def _replaces(self, call: ToolCall, candidates: Sequence[_Held]) -> bool:
        held = max(candidates, key=lambda held: _share_kept(held.first, call), default=None)
        if not held or self._is_repeat(call, held.first):
            return False
        if fault := self._fault(call):
            held.latest = fault
            return False
        self._held.remove(held)
        self._sent.append(_Sent(call, held.first))
        return True

    def _is_repeat(self, call: ToolCall, held: ToolCall) -> bool:
        """A model often writes all of its calls again, and may reword one that was sent. In doubt, it has."""
        for sent in self._sent:
            was_written_twice = sent.in_place_of and _is_same(sent.in_place_of, held)
            if sent.call.name == call.name and not was_written_twice:
                kept = _share_kept(sent.in_place_of or sent.call, call)
                if _is_same(sent.call, call) or 0 < kept >= _share_kept(held, call):
                    return True
        return False


def with_correction(conversation: Conversation, said: Message, found: Sequence[Breach]) -> Conversation:
    """With the model's answer, and what is wrong with it."""
    return _continued(conversation, said, [Message("user", _MISFIT.format(" ".join(one.message for one in found)))])


def _continued(conversation: Conversation, turn: Message, feedback: Sequence[Message]) -> Conversation:
    messages = list(conversation.messages)
    if messages[-1].role == "assistant":  # the client had begun the turn
        turn = merge(messages.pop(), turn)
    variables = {**conversation.template_variables, "add_generation_prompt": True}
    return Conversation([*messages, turn, *feedback], conversation.tools, variables)


def _is_same(one: ToolCall, other: ToolCall) -> bool:
    """But for layout, the order of keys and letter case."""
    return one.name == other.name and _values(one) == _values(other)


def _values(call: ToolCall) -> object:
    try:
        return json.loads(call.arguments.lower())
    except (ValueError, RecursionError):  # too many digits, or nested too deeply
        return call.arguments


def _share_kept(earlier: ToolCall, later: ToolCall) -> float:
    """Of the words in the earlier call's values. Words that the later one adds do not count, as they may mend it."""
    before, after = ({*re.findall(r"\w+", _KEY.sub("", call.arguments).lower())} for call in (earlier, later))
    return len(before & after) / max(len(before), 1)
