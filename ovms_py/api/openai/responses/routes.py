"""The routes of the Responses API."""

import asyncio
import re
from functools import partial
from typing import Annotated, Literal, cast

from fastapi import Response
from pydantic import TypeAdapter
from typing_extensions import TypedDict

from io_processing.conversation import Message
from ovms_py.api.fields import ByType
from ovms_py.api.http.routing import HttpRequest, json_router
from ovms_py.api.http.wire import Json, JsonResponse, encode, new_id
from ovms_py.api.openai.responses.items import (
    CompactionTrigger,
    History,
    HistoryItem,
    HostedItem,
    ItemReference,
    MessageItem,
    outlasting,
)
from ovms_py.api.openai.responses.reply import (
    CompactedResponse,
    CompactionReply,
    CompactReply,
    ResponseObject,
    ResponsesReply,
)
from ovms_py.api.openai.responses.request import ResponsesRequest
from ovms_py.api.openai.responses.store import ResponseStore, StoredResponse, size_of
from ovms_py.api.openai.responses.tools import Toolbox
from ovms_py.api.replying import respond
from ovms_py.errors import invalid
from ovms_py.text.request import Request

router = json_router()

_REPLICA = {
    "name": "x-replica",
    "in": "header",
    "schema": {"type": "string"},
    "description": "A load balancer's name for this server. It goes into the response's id.",
}
_REPLICA_NAME = re.compile(r"[A-Za-z0-9-]{1,32}")
_OUTPUT_ITEM: TypeAdapter[HistoryItem] = TypeAdapter(Annotated[HistoryItem, ByType()])


class DeletedResponse(TypedDict):
    id: str
    object: Literal["response.deleted"]
    deleted: Literal[True]


@router.post(
    "/responses",
    response_model=ResponseObject,
    responses=ResponsesReply.framing.responses,
    openapi_extra={"parameters": [_REPLICA]},
)
async def create_response(body: ResponsesRequest, http: HttpRequest) -> Response:
    """The next turn of a conversation, as items of reasoning, text and tool calls."""
    store, replica = _store(http), http.headers.get("x-replica", "")
    response_id = new_id(f"resp_{replica}_" if _REPLICA_NAME.fullmatch(replica) else "resp_")
    history = await _history(body, store)

    def prepare() -> tuple[Request, ResponsesReply]:
        tool_updates = [update.tools for update in history.updates if update.tools]
        asked, toolbox = body.updated_by(history), Toolbox(body.tools, history.added, history.found, tool_updates)
        keep = partial(_keep, store, history, size_of(history)) if body.store else None
        reply = (CompactionReply if body.compacts else ResponsesReply)(response_id, asked, toolbox, keep)
        return asked.translate(history.messages, toolbox), reply

    request, reply = await asyncio.to_thread(prepare)
    return await respond(http, body.model, [request], reply)


@router.post("/responses/compact", response_model=CompactedResponse)
async def compact_response(body: ResponsesRequest, http: HttpRequest) -> Response:
    """A few items that stand for a long conversation, with the model's summary of it."""
    history, toolbox = await _history(body, _store(http)), Toolbox(())
    asked = body.model_copy(update={"input": [CompactionTrigger(type="compaction_trigger")], "stream": False})
    reply = CompactReply(new_id("resp_"), asked, toolbox, None)
    reply.retained = [_message_item(message) for message in outlasting(history.messages)]
    return await respond(http, body.model, [await asyncio.to_thread(asked.translate, history.messages, toolbox)], reply)


@router.get("/responses/{response_id}", response_model=ResponseObject)
async def get_response(response_id: str, http: HttpRequest, stream: bool = False) -> Response:
    """A stored response. It cannot be streamed again."""
    if stream:
        raise invalid("stream", "not supported: a response's events are not stored")
    return JsonResponse(_store(http).get(response_id).body)


@router.delete("/responses/{response_id}", response_model=DeletedResponse)
async def delete_response(response_id: str, http: HttpRequest) -> Response:
    """Forget a stored response. Those that followed it keep their own copy of the conversation."""
    _store(http).delete(response_id)
    return JsonResponse(DeletedResponse(id=response_id, object="response.deleted", deleted=True))


def _store(http: HttpRequest) -> ResponseStore:
    return cast(ResponseStore, http.app.state.responses)


async def _history(body: ResponsesRequest, store: ResponseStore) -> History:
    previous = body.previous_response_id
    earlier = store.get(previous, "previous_response_id").history if previous else History()
    return await asyncio.to_thread(earlier.then, _input_items(body, store))


def _input_items(body: ResponsesRequest, store: ResponseStore) -> dict[str, HistoryItem]:
    if isinstance(body.input, str):
        return {"input": MessageItem(role="user", content=body.input)}
    # Without this, a small request could name one long item thousands of times.
    references = [item.id for item in body.input if isinstance(item, ItemReference)]
    if len(set(references)) < len(references):
        raise invalid("input", "an item is referred to more than once")
    if any(isinstance(item, CompactionTrigger) for item in body.input[:-1]):
        raise invalid("input", "a compaction_trigger must be the last item")
    return {
        f"input[{place}]": store.item(item.id) if isinstance(item, ItemReference) else item
        for place, item in enumerate(body.input)
        if not isinstance(item, HostedItem | CompactionTrigger)
    }


def _message_item(message: Message) -> Json:
    content = [{"type": "input_text", "text": message.content}]
    return {"id": new_id("msg_"), "type": "message", "role": message.role, "status": "completed", "content": content}


def _keep(store: ResponseStore, history: History, history_size: int, response: ResponseObject) -> None:
    output = {item["id"]: _OUTPUT_ITEM.validate_python(item) for item in response["output"]}
    turn, body = History().then(output), encode(response)
    size = history_size + size_of(turn) + len(body)
    store.put(StoredResponse(response["id"], body, history.with_reply(output), output, size))
