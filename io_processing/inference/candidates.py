"""Fit each syntax to the plain sample calls as a template wrote them, in masked text. The learner tests each fit."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from io_processing.inference.framing import Framing, frame, split_foot, split_head
from io_processing.inference.markup import TAG, leading_blanks, shared_end
from io_processing.inference.samples import ARGUMENTS, FIRST_NAME, ID, NUMBER, NUMBER_KEY, SECOND_NAME, TEXT, TEXT_KEY
from io_processing.syntaxes import GemmaObject, JsonEnvelope, NameJson, PythonCall, XmlParameters
from io_processing.syntaxes.base import Syntax

Span = tuple[int, int]

_NAME = f"(?:{FIRST_NAME}|{SECOND_NAME})"


def candidates(text: str) -> Iterator[Syntax]:
    """`text` holds the plain calls, or the first of them, and nothing else. Fuller descriptions come first."""
    text = re.sub(rf"{ID}\w+|(?<=[\"':=#])\d(?!\w)", ID, text) if not _envelopes(text) else text
    for fit in (_json_envelope, _python_call, _gemma_object, _name_json, _xml_parameters):
        yield from fit(text)


def _json_envelope(text: str) -> Iterator[Syntax]:
    if not (envelopes := _envelopes(text)):
        return
    first, last = envelopes[0][1], envelopes[-1][1]
    arguments_key = next(key for key, value in first.items() if _is_arguments(value))
    name_key = next((key for key, value in first.items() if value == FIRST_NAME), "")
    others = [key for key in first if key not in (name_key, arguments_key)]
    id_key = next((key for key in others if first[key] != last.get(key) or ID in str(first[key])), "")
    framing = _frame(text, [span for span, _ in envelopes], may_be_array=True).with_block()
    yield JsonEnvelope(
        **framing.fields(),
        call_start=framing.head.strip(),
        call_end=framing.foot.strip(),
        bare=not framing.start,
        name_key=name_key,
        arguments_key=arguments_key if name_key else JsonEnvelope.arguments_key,
        id_key=id_key,
    )


def _python_call(text: str) -> Iterator[Syntax]:
    if calls := list(re.finditer(rf"{_NAME}\(\s*{TEXT_KEY}\s*=.*?\)", text, re.DOTALL)):
        framing = _frame(text, [call.span() for call in calls], may_be_array=True).with_block()
        yield PythonCall(**framing.fields(), bare=not framing.start)


def _gemma_object(text: str) -> Iterator[Syntax]:
    if calls := list(re.finditer(rf"call:{_NAME}\{{{TEXT_KEY}:({TAG}){TEXT}.*?\}}", text)):
        yield GemmaObject(**_frame(text, [call.span() for call in calls]).with_block().fields(), quote=calls[0][1])


def _name_json(text: str) -> Iterator[Syntax]:
    objects = [span for span, value in _objects(text) if value == ARGUMENTS]
    names = [text.find(name) for name in (FIRST_NAME, SECOND_NAME) if name in text]
    if not objects or len(objects) != len(names) or objects[0][0] < names[0]:
        return
    framing = _frame(text, [(name, end) for name, (_, end) in zip(names, objects, strict=True)])
    framing = framing.with_outer_tags_as_block()
    call_start, before_name = split_head(framing.head)
    from_name = text[names[0] : objects[0][0]]
    tag = re.search(rf"(?!.*{FIRST_NAME})({TAG})\s*\Z", from_name)
    margin, call_end = split_foot(framing.foot)
    yield NameJson(
        **framing.fields(),
        call_start=call_start,
        call_end=call_end,
        name_label=_label(before_name + (from_name[: tag.start()] if tag else from_name)),
        arguments_start=tag[1] if tag else "",
        margin=margin,
    )


def _xml_parameters(text: str) -> Iterator[Syntax]:
    call = rf"{_NAME}(.*?){TEXT_KEY}(.*?){TEXT}(.*?){NUMBER_KEY}(.*?){NUMBER}"
    if not (calls := list(re.finditer(call, text, re.DOTALL))):
        return
    after_name, after_text_key, after_value, after_number_key = calls[0].groups()
    key_head = shared_end(after_name, after_value).lstrip()
    value_foot = after_value.removesuffix(key_head)
    key_start, before_key = split_head(key_head)
    margin, value_end = leading_blanks(value_foot), value_foot.strip()
    if not (key_start and value_end and after_text_key.strip()):
        return
    line_break = value_foot.removeprefix(margin + value_end)
    spans = [(call.start(), call.end() + len(margin + value_end)) for call in calls]
    framing = _frame(text, spans).with_outer_tags_as_block()
    call_start, before_name = split_head(framing.head)
    key_tags = None if before_key else re.fullmatch(rf"({TAG})\s*({TAG})\s*", after_text_key)
    after_key = "" if key_tags else _with_type_slots(after_text_key, after_number_key).removesuffix(margin)
    for cdata in (False, True):
        yield XmlParameters(
            **framing.fields(),
            call_start=call_start,
            call_end=framing.foot.strip(),
            name_label=_label(before_name + FIRST_NAME + after_name.removesuffix(key_head).rstrip()),
            key_start=key_start,
            key_label=_label(before_key + "{}" + after_key),
            key_end=key_tags[1] if key_tags else "",
            value_start=key_tags[2] if key_tags else "",
            value_end=value_end,
            line_break=line_break,
            margin=margin,
            verbatim=not margin,
            cdata=cdata,
        )


def _frame(text: str, calls: Sequence[Span], *, may_be_array: bool = False) -> Framing:
    between = text[calls[0][1] : calls[-1][0]] if len(calls) > 1 else None
    return frame(text[: calls[0][0]], between, text[calls[-1][1] :], may_be_array=may_be_array)


def _label(text: str) -> str:
    return text.replace(FIRST_NAME, "{}").replace(ID, "{id}")


def _with_type_slots(for_text: str, for_number: str) -> str:
    """What follows a key, with a slot for each word that depends on the value's type."""
    words = zip(re.split(r"(\w+)", for_text), re.split(r"(\w+)", for_number), strict=False)
    return "".join(word if word == other else "{is_string}" if word == "true" else "{type}" for word, other in words)


def _objects(text: str) -> Iterator[tuple[Span, dict[str, Any]]]:
    for brace in re.finditer("{", text):
        with suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
            yield (brace.start(), end), value


def _envelopes(text: str) -> list[tuple[Span, dict[str, Any]]]:
    """The objects that hold both a name, as a key or a value, and the arguments."""
    return [
        (span, value)
        for span, value in _objects(text)
        if any(map(_is_arguments, value.values())) and re.search(_NAME, json.dumps(value))
    ]


def _is_arguments(value: object) -> bool:
    return value in (ARGUMENTS, json.dumps(ARGUMENTS))
