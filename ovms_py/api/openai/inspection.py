"""What `inspect: true` adds to a chat completion: the tokens behind it, and what the parser made of them."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Literal

from pydantic import BaseModel, Field

from io_processing.vocabulary import Vocabulary
from ovms_py.api.http.wire import Json
from ovms_py.text.generation import Generation


class TokenRun(BaseModel):
    """A control token, ordinary tokens that spell one, or other text."""

    kind: Literal["control", "spelled", "text"]
    text: str
    id: int | None = Field(description="Of the control token that it is or spells.")


class FaultyCall(BaseModel):
    """A call that broke its tool's schema."""

    name: str
    arguments: str
    messages: list[str]


class WithheldCall(BaseModel):
    """A call that the model began with less than `min_tool_call_probability`."""

    name: str
    probability: float


class Inspection(BaseModel):
    prompt: list[TokenRun]
    images: int = Field(description="In the prompt. Those that the model cannot see are left out of it.")
    reply: list[TokenRun] = Field(description="All that the model wrote for the first choice, in its first try.")
    retries: list[list[TokenRun]] = Field(description="What it wrote in each hidden turn after that.")
    breaches: list[FaultyCall]
    withheld_call: WithheldCall | None
    tool_parser: str | None
    broken_calls: int = Field(description="Calls of the first choice that were cut or unreadable, and became content.")
    first_token_seconds: float | None = Field(description="From the start of the request, time in the queue included.")
    last_token_seconds: float | None


def inspection(generation: Generation) -> Json:
    vocabulary, choice = generation.processor.vocabulary, generation.choices[0]
    first, *retries = choice.turns
    counts = first.reader.parser.counts
    return Inspection(
        prompt=list(token_runs(generation.prompts[0].ids, vocabulary)),
        images=len(generation.prompts[0].images),
        reply=list(token_runs(first.tokens, vocabulary)),
        retries=[list(token_runs(turn.tokens, vocabulary)) for turn in retries],
        breaches=[
            FaultyCall(name=it.call.name, arguments=it.call.arguments, messages=[one.message for one in it.breaches])
            for it in choice.review.faulty
        ],
        withheld_call=WithheldCall(**vars(first.withheld)) if first.withheld else None,
        tool_parser=generation.processor.output_format.tool_parser,
        broken_calls=counts.broken if counts else 0,
        first_token_seconds=generation.first_token_seconds,
        last_token_seconds=generation.last_token_seconds,
    ).model_dump()


def token_runs(ids: Iterable[int], vocabulary: Vocabulary) -> Iterator[TokenRun]:
    control_ids = vocabulary.special.union(vocabulary.control_tokens.values())
    for is_control, tokens in groupby(ids, control_ids.__contains__):
        if is_control:
            yield from (TokenRun(kind="control", text=vocabulary.text(token), id=token) for token in tokens)
            continue
        # Decoded together, since a character or a spelling may span tokens.
        for index, text in enumerate(vocabulary.split(vocabulary.text(*tokens))):
            if index % 2:
                yield TokenRun(kind="spelled", text=text, id=vocabulary.control_tokens[text])
            elif text:
                yield TokenRun(kind="text", text=text, id=None)
