"""A reply of the Responses API: a list of output items, and the events that build it."""

import itertools
import json
import re
import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from io_processing import ArgumentsPiece, CallAbandoned, CallStart, Content, Reasoning, ToolCall
from io_processing.vocabulary import well_formed
from ovms_py.api.http.wire import Json, new_id
from ovms_py.api.logprobs import token_entry
from ovms_py.api.openai.choices import SSE_UNTIL_DONE
from ovms_py.api.openai.errors import error_body
from ovms_py.api.openai.responses import compaction
from ovms_py.api.openai.responses.request import ResponsesRequest
from ovms_py.api.openai.responses.tools import Toolbox
from ovms_py.api.replying import Reply
from ovms_py.errors import RequestError, invalid
from ovms_py.text.request import ChoiceEvent, Finished, TokenLogprob

_BODY = r'(?:[^"\\]|\\.)*+'  # of a JSON string
_FIRST_STRING = re.compile(rf'\{{?"{_BODY}": "')
_STRING_SO_FAR = re.compile(_BODY)
_ID_PREFIXES = {
    "tool_search_call": "tsc_",
    "shell_call": "sh_",
    "local_shell_call": "lsh_",
    "apply_patch_call": "apc_",
    "computer_call": "cu_",
}


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens", "cache_write_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class ResponseObject(TypedDict):
    """It also repeats the request's settings."""

    id: str
    object: Literal["response"]
    created_at: int
    completed_at: NotRequired[int]
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    error: dict[Literal["code", "message"], str] | None
    incomplete_details: dict[Literal["reason"], Literal["max_output_tokens"]] | None
    output: Annotated[list[Json], Field(description="Reasoning, messages and calls. Each is also an input item.")]
    usage: ResponseUsage | None
    tools: list[Json]


class _MessageItem:
    """An item that grows with the text it is given. It has one part."""

    id_prefix, index_field = "msg_", "content_index"
    part_event, text_event = "content_part", "output_text"

    def __init__(self, output_index: int) -> None:
        self.id = new_id(self.id_prefix)
        self.place = {"item_id": self.id, "output_index": output_index, self.index_field: 0}
        self.texts: list[str] = []
        self.tokens: list[TokenLogprob] = []

    def item(self, status: str, parts: list[Json]) -> Json:
        return {"id": self.id, "type": "message", "role": "assistant", "status": status, "content": parts}

    def part(self, text: str) -> Json:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": [*map(token_entry, self.tokens)]}

    def text_fields(self, tokens: Sequence[TokenLogprob]) -> Json:
        return {**self.place, "logprobs": [token_entry(token, with_bytes=False) for token in tokens]}


class _ReasoningItem(_MessageItem):
    """The whole reasoning stands in `summary`, where OVMS puts it and where every client looks."""

    id_prefix, index_field = "rs_", "summary_index"
    part_event, text_event = "reasoning_summary_part", "reasoning_summary_text"

    def item(self, status: str, parts: list[Json]) -> Json:
        return {"id": self.id, "type": "reasoning", "status": status, "summary": parts}

    def part(self, text: str) -> Json:
        return {"type": "summary_text", "text": text}

    def text_fields(self, tokens: Sequence[TokenLogprob]) -> Json:
        return self.place


class _OpenCall:
    """The item of a call, from when it is added until it is done."""

    id_prefix, field, event = "fc_", "arguments", "function_call_arguments"

    def __init__(self, item: Json, output_index: int) -> None:
        self._item = item | {"id": new_id(self.id_prefix)}
        self.place = {"item_id": self._item["id"], "output_index": output_index}
        self.texts: list[str] = []

    def opening(self) -> Json:
        return self.finished("") | {"status": "in_progress"}

    def finished(self, text: str) -> Json:
        return self._item | {self.field: text, "status": "completed"}

    def text_in(self, piece: str) -> str:
        """What a piece of the call's JSON arguments adds to the item."""
        return piece

    def rest_of(self, text: str) -> str:
        sent = "".join(self.texts)
        return text.removeprefix(sent) if text.startswith(sent) else ""


class _OpenCustomCall(_OpenCall):
    """Its input is the text of the string that the arguments begin with. No piece ends inside a key or an escape."""

    id_prefix, field, event = "ctc_", "input", "custom_tool_call_input"
    _has_begun = _is_in_string = False

    def opening(self) -> Json:
        return self.finished("")

    def finished(self, text: str) -> Json:
        return self._item | {self.field: text}

    def text_in(self, piece: str) -> str:
        if not self._has_begun and piece != "{":
            opening = _FIRST_STRING.match(piece)
            self._has_begun, self._is_in_string, piece = True, bool(opening), piece[opening.end() if opening else 0 :]
        if not (self._is_in_string and (body := _STRING_SO_FAR.match(piece))):
            return ""
        self._is_in_string = body.end() == len(piece)
        return well_formed(json.loads(f'"{body[0]}"'))


def _open_call(item: Json, output_index: int) -> _OpenCall | None:
    """None for a kind of call that can only be sent whole."""
    kind = {"function_call": _OpenCall, "custom_tool_call": _OpenCustomCall}.get(item["type"])
    return kind(item, output_index) if kind else None


class ResponsesReply(Reply):
    """`keep` gets the finished response before the client does, so that its id is good at once."""

    framing = SSE_UNTIL_DONE
    can_stream_arguments = True

    def __init__(
        self, response_id: str, body: ResponsesRequest, toolbox: Toolbox, keep: Callable[[ResponseObject], None] | None
    ) -> None:
        self._toolbox, self._keep = toolbox, keep
        self._sequence = itertools.count()
        self._output: list[Json] = []
        self._open: _MessageItem | None = None
        self._call: _OpenCall | None = None
        self._has_undone_item = False
        self._unplaced: list[TokenLogprob] = []  # whose text has not come yet, or never will
        self._response: ResponseObject = {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
            "tools": toolbox.offered(),
        }
        self._response.update(body.repeated())  # type: ignore[typeddict-item]

    def start(self) -> Iterator[Json]:
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def heartbeat(self) -> Iterator[Json]:
        """Codex skips comments, and starts a request again after five minutes without an event."""
        if self._response["status"] == "in_progress":
            yield self._event("in_progress", response=self._response)

    def add(self, index: int, event: ChoiceEvent) -> Iterator[Json]:
        match event:
            case TokenLogprob():
                self._unplaced.append(event)
            case Reasoning(text):
                yield from self._write(_ReasoningItem, text)
            case Content(text):
                yield from self._write(_MessageItem, text)
            case CallStart(name, call_id):
                yield from self._start_call(ToolCall(name, "{}", call_id))
            case ArgumentsPiece(text) if self._call:
                yield from self._extend_call(self._call, self._call.text_in(text))
            case CallAbandoned() if self._call:
                yield from self._abandon_call(self._call)
            case ToolCall():
                yield from self._finish_call(event)
            case Finished(reason):
                if reason == "stop" and all(item["type"] == "reasoning" for item in self._output):
                    yield from self._write(_MessageItem, "")  # agents wait for a message, even an empty one
                yield from self._close("incomplete" if reason == "length" else "completed")

    def end(self) -> Iterator[Json]:
        used = self.generation
        self._response["usage"] = {
            "input_tokens": used.prompt_tokens,
            "input_tokens_details": {"cached_tokens": used.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": used.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": used.reasoning_tokens},
            "total_tokens": used.prompt_tokens + used.completion_tokens,
        }
        if self.generation.finished[0].reason == "length":
            self._response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        elif self._has_undone_item:
            self._response["status"] = "incomplete"
        else:
            self._response |= {"status": "completed", "completed_at": int(time.time())}
        if self._keep:
            self._keep(self._response)
        yield self._event(self._response["status"], response=self.whole())

    def fail(self, error: RequestError) -> Iterator[Json]:
        yield from self._close("incomplete")
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
        # The typed event is flat, but OpenAI's clients raise only where they find an `error` object.
        flat = {"code": error.code or code, "message": error.message, "param": error.param}
        yield {"type": "error", "sequence_number": next(self._sequence), **flat, **error_body(error)}
        self._response |= {"status": "failed", "error": {"code": code, "message": error.message}}
        yield self._event("failed", response=self._response)

    def whole(self) -> Json:
        return {**self._response, **self.verbose()}

    def _write(self, kind: type[_MessageItem], text: str) -> Iterator[Json]:
        item = self._open
        if item is None or type(item) is not kind:
            yield from self._close("completed")
            item = self._open = kind(len(self._output))
            yield self._event("output_item.added", output_index=len(self._output), item=item.item("in_progress", []))
            yield self._event(f"{item.part_event}.added", **item.place, part=item.part(""))
        if text:
            tokens = self._tokens_of(text, is_first=not item.texts) if self._unplaced else []
            item.texts.append(text)
            item.tokens += tokens
            yield self._event(f"{item.text_event}.delta", **item.text_fields(tokens), delta=text)

    def _tokens_of(self, text: str, *, is_first: bool) -> list[TokenLogprob]:
        """An item lists only its text's tokens: not the tags or calls before it, nor those read while it was held."""
        tokens, wanted = self._unplaced, text.encode()
        spelled = b"".join(token.piece for token in tokens)
        at = spelled.rfind(wanted) if is_first else spelled.find(wanted)
        start, end = 0, len(tokens)
        if at >= 0:  # else the text began in a token that an earlier piece has taken
            ends = list(itertools.accumulate(len(token.piece) for token in tokens))
            start, end = bisect_right(ends, at) if is_first else 0, bisect_left(ends, at + len(wanted)) + 1
        self._unplaced = tokens[end:]
        return tokens[start:end]

    def _close(self, status: str) -> Iterator[Json]:
        if item := self._open:
            self._open, text = None, "".join(item.texts)
            yield self._event(f"{item.text_event}.done", **item.text_fields(item.tokens), text=text)
            part = item.part(text)
            yield self._event(f"{item.part_event}.done", **item.place, part=part)
            yield self._done(item.item(status, [part]))

    def _start_call(self, call: ToolCall) -> Iterator[Json]:
        yield from self._close("completed")
        self._call = _open_call(self._toolbox.item(call), len(self._output))
        if self._call:
            yield self._event("output_item.added", output_index=len(self._output), item=self._call.opening())

    def _extend_call(self, call: _OpenCall, text: str) -> Iterator[Json]:
        if text:
            call.texts.append(text)
            yield self._event(f"{call.event}.delta", **call.place, delta=text)

    def _finish_call(self, whole: ToolCall) -> Iterator[Json]:
        if not self._call:
            yield from self._start_call(whole)
        call, self._call, item = self._call, None, self._toolbox.item(whole)
        if call:
            text = item[call.field]
            yield from self._extend_call(call, call.rest_of(text))
            yield self._event(f"{call.event}.done", **call.place, **{call.field: text})
            yield self._done(call.finished(text))
        else:  # a search or a built-in tool, which has no events for its arguments
            item |= {"id": new_id(_ID_PREFIXES[item["type"]]), "status": "in_progress"}
            yield self._event("output_item.added", output_index=len(self._output), item=item)
            yield self._done(item | {"status": "completed"})

    def _abandon_call(self, call: _OpenCall) -> Iterator[Json]:
        """Clients run any item that is done. Broken JSON stops them, but free text cannot break, so it stays open."""
        self._call, item = None, call.finished("".join(call.texts)) | {"status": "incomplete"}
        if isinstance(call, _OpenCustomCall):
            self._output.append(item)
            self._has_undone_item = True
        else:
            yield self._done(item)

    def _done(self, item: Json) -> Json:
        self._output.append(item)
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence), **fields}


class CompactionReply(ResponsesReply):
    """Its only item holds what the model wrote. A summary that was cut makes the response incomplete, with no item."""

    _summary = ""

    def add(self, index: int, event: ChoiceEvent) -> Iterator[Json]:
        if isinstance(event, Content):
            self._summary += event.text
        elif isinstance(event, Finished) and event.reason == "stop":
            if not (summary := self._summary.strip()):
                raise RequestError("The model wrote no summary. Try again.", code="compaction_failed")
            item = {"id": new_id("cmp_"), "type": "compaction", "encrypted_content": compaction.packed(summary)}
            yield self._event("output_item.added", output_index=0, item=item)
            yield self._done(item)


class CompactedResponse(TypedDict):
    id: str
    object: Literal["response.compaction"]
    created_at: int
    output: Annotated[list[Json], Field(description="The next request's input begins with these items.")]
    usage: ResponseUsage | None


class CompactReply(CompactionReply):
    """As the route for compaction answers. Its output replaces the input, so it repeats what outlasts a summary."""

    retained: Sequence[Json] = ()

    def whole(self) -> Json:
        if not self._output:
            raise invalid("input", "the context has no room left for the summary; compact the conversation sooner")
        whole = super().whole()
        shared = {name: whole[name] for name in ("id", "created_at", "usage")}
        return shared | {"object": "response.compaction", "output": [*self.retained, *self._output]}
