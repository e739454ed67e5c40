"""Past responses, kept in memory within bounds."""

import sys
from dataclasses import dataclass
from weakref import WeakValueDictionary

from cachetools import LRUCache

from ovms_py.api import limits
from ovms_py.api.openai.responses.items import History, HistoryItem
from ovms_py.errors import NotFound

_OBJECT_BYTES = 400  # about what a message or a call takes beyond its text


@dataclass(frozen=True)
class StoredResponse:
    id: str
    body: bytes  # as it was sent
    history: History  # the whole conversation up to its end, less the instructions
    output: dict[str, HistoryItem]  # by id
    size: int


def size_of(history: History) -> int:
    """In bytes. Responses of one conversation share its text, but each must count it, as any may outlive the rest."""
    messages = history.messages
    texts = [text for each in messages for text in (each.content, each.reasoning, each.tool_call_id)]
    calls = [call for each in messages for call in each.tool_calls]
    texts += [text for call in calls for text in (call.name, call.arguments, call.id)]
    texts += [image.source for each in messages for image in each.images]
    texts += [each.model_dump_json() for each in (*history.added, *history.found, *history.updates)]
    return sum(map(sys.getsizeof, texts)) + _OBJECT_BYTES * (len(messages) + len(calls))


class ResponseStore:
    """Past either bound, the response that was used longest ago is dropped."""

    def __init__(self, max_count: int = limits.STORED_RESPONSES, max_bytes: int = limits.STORED_BYTES) -> None:
        self._max_count, self._max_bytes = max_count, max_bytes
        self._responses: LRUCache[str, StoredResponse] = LRUCache(max_bytes, lambda response: response.size)
        self._owners: WeakValueDictionary[str, StoredResponse] = WeakValueDictionary()  # of each output item

    def put(self, response: StoredResponse) -> None:
        if response.size <= self._max_bytes:  # or it would push out all the others, and then itself
            self._responses[response.id] = response
            self._owners.update(dict.fromkeys(response.output, response))
        if len(self._responses) > self._max_count:
            self._responses.popitem()

    def get(self, response_id: str, param: str | None = None) -> StoredResponse:
        if response_id not in self._responses:
            raise self._gone("response", response_id, param)
        return self._responses[response_id]

    def item(self, item_id: str) -> HistoryItem:
        if not (owner := self._owners.get(item_id)):
            raise self._gone("item", item_id, "input")
        return self.get(owner.id).output[item_id]

    def delete(self, response_id: str) -> None:
        del self._responses[self.get(response_id).id]

    def _gone(self, kind: str, missing: str, param: str | None) -> NotFound:
        message = (
            f"No {kind} with the id {missing[:100]!r} is stored. "
            f"The server keeps the last {self._max_count} responses, up to {self._max_bytes // 2**20} MiB and until it "
            "restarts, and none made with store: false. Send the whole conversation as input instead."
        )
        code = "previous_response_not_found" if param == "previous_response_id" else f"{kind}_not_found"
        return NotFound(message, param=param, code=code)
