"""What a list of items comes to: messages, and the tools that arrived among them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from io_processing.conversation import Message
from ovms_py.api.content import assistant_turn
from ovms_py.api.openai.responses.items import AddedToolsItem, MessageItem, SearchOutputItem, SpokenItem
from ovms_py.api.openai.responses.tools import AnyTool
from ovms_py.text.request import question_among


@dataclass(frozen=True)
class History:
    messages: Sequence[Message] = ()
    added: Sequence[AnyTool] = ()  # to be listed with the request's own
    found: Sequence[AnyTool] = ()  # described in the messages

    def then(self, items: Mapping[str, SpokenItem]) -> "History":
        """Each item stands under the field that holds it."""
        added, found = list(self.added), list(self.found)
        has_answered = any(message.role == "assistant" for message in self.messages)
        spoken: list[tuple[str, SpokenItem]] = []
        for field, item in items.items():
            has_answered |= item.role == "assistant"
            if isinstance(item, AddedToolsItem) and not has_answered:  # so there is no cached prompt to spare
                added += item.tools
                continue
            if isinstance(item, AddedToolsItem | SearchOutputItem):
                found += item.tools
            spoken.append((field, item))
        question = question_among([item.role for _, item in spoken])
        pieces = [
            item.message(field, is_question=place == question) if isinstance(item, MessageItem) else item.message(field)
            for place, (field, item) in enumerate(spoken)
        ]
        return History([*self.messages, *_turns(pieces)], added, found)

    def closed_by(self, turn: "History") -> "History":
        """As it is stored. Its images are named anew, as the next request's will stand in the same fields."""
        messages = [_as_stored(message, place) for place, message in enumerate(self.messages)]
        return replace(self, messages=[*messages, *turn.messages])


def _as_stored(message: Message, place: int) -> Message:
    field = f"previous_response_id.messages[{place}].images"
    images = [replace(image, field=f"{field}[{index}]") for index, image in enumerate(message.images)]
    return replace(message, images=images) if images else message


def _turns(pieces: Iterable[Message]) -> list[Message]:
    turns: list[list[Message]] = []
    for piece in pieces:
        last = turns[-1][-1] if turns else None
        # One reply never has two texts in a row, nor reasoning after its text: those are two replies.
        if last and last.role == piece.role == "assistant" and (piece.tool_calls or not last.content):
            turns[-1].append(piece)
        else:
            turns.append([piece])
    return [assistant_turn(turn) if turn[0].role == "assistant" else turn[0] for turn in turns]
