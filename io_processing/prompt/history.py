"""Mend the calls and results that clients send back, before any template sees them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby

from io_processing.conversation import Message, ToolCall


def mend(messages: Sequence[Message]) -> list[Message]:
    """Give each call an id and an object for arguments, and each result its call's id, name and place in line."""
    spare_ids = (f"call{number:05}" for number in count(1))
    mended: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            mended += _paired(list(run), mended[-1].tool_calls if mended else (), spare_ids)
            continue
        for message in run:
            calls = [
                ToolCall(call.name, _as_object(call.arguments), call.id or next(spare_ids))
                for call in message.tool_calls
            ]
            # Some protocols send a turn's text and each of its calls as messages of their own.
            if mended and mended[-1].tool_calls and message.role == "assistant":
                mended[-1] = merge(mended[-1], replace(message, tool_calls=calls))
            else:
                mended.append(replace(message, tool_calls=calls))
    return mended


def merge(first: Message, second: Message) -> Message:
    content = paragraphs(first.content, second.content)
    shift = len(content) - len(second.content)
    return replace(
        first,
        content=content,
        images=[*first.images, *(replace(image, at=image.at + shift) for image in second.images)],
        reasoning=paragraphs(first.reasoning, second.reasoning),
        tool_calls=[*first.tool_calls, *second.tool_calls],
    )


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _as_object(arguments: str) -> str:
    """What is no JSON object is kept as the value of one, so that the model still sees what it wrote."""
    try:
        value = json.loads(arguments) if arguments.strip() else None
    except (ValueError, RecursionError):
        return json.dumps({"arguments": arguments}, ensure_ascii=False)
    if isinstance(value, dict):
        return arguments
    if isinstance(value, str):  # encoded twice
        return _as_object(value)
    return "{}" if value in (None, []) else f'{{"arguments": {arguments}}}'


def _paired(results: list[Message], calls: Sequence[ToolCall], spare_ids: Iterator[str]) -> list[Message]:
    """Most templates print no ids, so order alone tells the model which result is whose."""
    places: dict[str, list[int]] = {}
    for place, call in reversed(list(enumerate(calls))):
        places.setdefault(call.id, []).append(place)
    answers: dict[int, Message] = {}
    unplaced = []
    for result in results:
        if places.get(result.tool_call_id):
            answers[places[result.tool_call_id].pop()] = result
        else:
            unplaced.append(result)
    open_places = (place for place in range(len(calls)) if place not in answers)
    strays = []
    for result in unplaced:
        if not result.tool_call_id and (free := next(open_places, None)) is not None:
            answers[free] = result
        else:
            strays.append(replace(result, tool_call_id=result.tool_call_id or next(spare_ids)))
    paired = [replace(answers[at], tool_call_id=calls[at].id, name=calls[at].name) for at in sorted(answers)]
    return paired + strays
