"""The routes of the Responses API."""

import asyncio
import re
from functools import partial
from typing import Annotated, Literal, cast

from fastapi import Response
from pydantic import TypeAdapter
from typing_extensions import TypedDict

from ovms_py.api.fields import ByType
from ovms_py.api.http.routing import HttpRequest, json_router
from ovms_py.api.http.wire import JsonResponse, encode, new_id
from ovms_py.api.openai.responses.items import History, HistoryItem, HostedItem, ItemReference, MessageItem
from ovms_py.api.openai.responses.reply import ResponseObject, ResponsesReply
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
    previous = body.previous_response_id
    earlier = store.get(previous, "previous_response_id").history if previous else History()
    items = _input_items(body, store)
    response_id = new_id(f"resp_{replica}_" if _REPLICA_NAME.fullmatch(replica) else "resp_")

    def prepare() -> tuple[Request, ResponsesReply]:
        history = earlier.then(items)
        toolbox = Toolbox(body.tools, history.added, history.found)
        keep = partial(_keep, store, history, size_of(history)) if body.store else None
        reply = ResponsesReply(response_id, body, toolbox, keep)
        return body.translate(history.messages, toolbox), reply

    request, reply = await asyncio.to_thread(prepare)
    return await respond(http, body.model, [request], reply)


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


def _input_items(body: ResponsesRequest, store: ResponseStore) -> dict[str, HistoryItem]:
    if isinstance(body.input, str):
        return {"input": MessageItem(role="user", content=body.input)}
    # Without this, a small request could name one long item thousands of times.
    references = [item.id for item in body.input if isinstance(item, ItemReference)]
    if len(set(references)) < len(references):
        raise invalid("input", "an item is referred to more than once")
    return {
        f"input[{place}]": store.item(item.id) if isinstance(item, ItemReference) else item
        for place, item in enumerate(body.input)
        if not isinstance(item, HostedItem)
    }


def _keep(store: ResponseStore, history: History, history_size: int, response: ResponseObject) -> None:
    output = {item["id"]: _OUTPUT_ITEM.validate_python(item) for item in response["output"]}
    turn, body = History().then(output), encode(response)
    size = history_size + size_of(turn) + len(body)
    store.put(StoredResponse(response["id"], body, history.with_reply(turn), output, size))
