"""OpenAI's text completions."""

import codecs
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Literal

from fastapi import Response
from pydantic import Field
from typing_extensions import TypedDict

from io_processing import Content
from io_processing.vocabulary import TextDecoder, Vocabulary
from ovms_py.api import limits
from ovms_py.api.fields import MINUS_ONE_IS_ABSENT, UINT32_MAX, GenerationRequest, Items, NoCalls, TokenId
from ovms_py.api.http.routing import HttpRequest, json_router, registry_of
from ovms_py.api.http.wire import Json
from ovms_py.api.logprobs import finite
from ovms_py.api.openai.choices import ChoicesReply, CompletionUsage, Head, StreamOptions
from ovms_py.api.replying import respond
from ovms_py.errors import InvalidRequest, invalid
from ovms_py.processor.infill import Infill
from ovms_py.text.language_model import LanguageModel
from ovms_py.text.plan import check_features
from ovms_py.text.request import ChoiceEvent, Finished, PromptLogprobs, Request, TokenLogprob

router = json_router()

PromptIds = Annotated[Items[TokenId], Field(min_length=1)]
Prompts = Annotated[Items[str | PromptIds], Field(min_length=1, max_length=limits.CHOICES)]
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
_OWN_NAMES = {"top_logprobs": "logprobs", "prompt_logprobs": "echo"}  # of Sampling's fields


class CompletionRequest(GenerationRequest):
    prompt: str | PromptIds | Prompts
    suffix: str = Field("", description="The text after the cursor. The model writes what belongs before it.")
    echo: bool = Field(False, description="Begin each choice with its prompt.")
    max_tokens: Annotated[Annotated[int, Field(ge=0, le=UINT32_MAX)] | None, MINUS_ONE_IS_ABSENT] = Field(
        None, description="0 needs echo, and -1 means no limit."
    )
    logprobs: int | None = Field(
        None, ge=0, le=limits.TOP_LOGPROBS, description="List the chosen token, and so many of the likeliest."
    )
    tool_choice: NoCalls = "auto"
    stream_options: StreamOptions = StreamOptions()

    @property
    def prompts(self) -> Sequence[str | list[int]]:
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else self.prompt  # type: ignore[list-item, return-value]

    def translate(self) -> list[Request]:
        if self.max_tokens == 0 and not self.echo:
            raise invalid("max_tokens", "0 is allowed only with echo")
        if len(self.prompts) * self.n > limits.CHOICES:
            raise invalid("n", f"{len(self.prompts)} prompts would give more than {limits.CHOICES} choices")
        scores = self.logprobs is not None
        shared = self.request(
            "", logprobs=scores, top_logprobs=self.logprobs or 0, prompt_logprobs=scores and self.echo
        )
        return [replace(shared, prompt=self._with_suffix(each)) for each in self.prompts]

    def _with_suffix(self, prompt: str | list[int]) -> Infill | str | list[int]:
        if not self.suffix:
            if not prompt:
                raise invalid("prompt", "it may be empty only before a suffix")
            return prompt
        if self.echo:
            raise invalid("suffix", "it cannot go with echo")
        if not isinstance(prompt, str):
            raise invalid("suffix", "it needs a prompt of text, not of token ids")
        return Infill(prompt, self.suffix)


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: Json | None
    finish_reason: str


class Completion(Head):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: CompletionUsage


class _Offsets:
    """Where each token starts in a choice's text. One that begins inside a character starts with that character."""

    def __init__(self, vocabulary: Vocabulary, *, skip_special: bool) -> None:
        self._vocabulary, self._skip_special = vocabulary, skip_special
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._length = 0

    def of_prompt(self, pieces: Sequence[bytes], echo: str) -> list[int]:
        """The text may lack what the tokenizer put before it: a special token, or a space."""
        text, at, offsets = echo.encode(), 0, []
        for piece in pieces:
            shown = piece
            if not text.startswith(piece, at):
                shown = b"" if self._is_special(piece) else piece if at else piece.removeprefix(b" ")
            at += len(shown)
            offsets.append(min(self._advance(shown), len(echo)))
        self._utf8.reset()
        self._length = len(echo)
        return offsets

    def of_next(self, piece: bytes) -> int:
        return self._advance(b"" if self._skip_special and self._is_special(piece) else piece)

    def _advance(self, shown: bytes) -> int:
        start = self._length
        self._length += len(self._utf8.decode(shown))
        return start

    def _is_special(self, piece: bytes) -> bool:
        return self._vocabulary.control_tokens.get(piece.decode(errors="replace")) in self._vocabulary.special


class CompletionReply(ChoicesReply):
    id_prefix, chunk_object = "cmpl-", "text_completion"

    def __init__(self, body: CompletionRequest, echoes: Sequence[str]) -> None:
        super().__init__(body.model, body.stream_options, logprobs=body.logprobs is not None)
        self._body, self._echoes = body, echoes
        self._texts: dict[int, list[str]] = defaultdict(list)
        self._offsets: dict[int, _Offsets] = defaultdict(
            lambda: _Offsets(self.generation.processor.vocabulary, skip_special=body.skip_special_tokens)
        )

    async def prepare(self, model: LanguageModel, requests: Sequence[Request]) -> Sequence[Request]:
        sampling = requests[0].sampling
        try:
            check_features(requests[0], model.engine.available().limits, guided=bool(requests[0].response_format))
        except InvalidRequest as error:
            if sampling.top_logprobs == 1 and not sampling.prompt_logprobs:
                # Clients send `logprobs: 1` for those of the chosen tokens. Any other conflict will come up again.
                return [replace(request, sampling=replace(sampling, top_logprobs=0)) for request in requests]
            if error.param in _OWN_NAMES:
                raise invalid(_OWN_NAMES[error.param], error.message.removeprefix(f"{error.param}: ")) from None
            raise
        if sampling.prompt_logprobs:
            tokens = sum([await model.count_tokens(request) for request in requests])
            if (count := tokens * self._body.n * max(1, sampling.top_logprobs)) > limits.LOGPROBS:
                raise invalid("echo", f"the prompts would have {count} logprobs, over the limit of {limits.LOGPROBS}")
        return requests

    def deltas(self, index: int, event: ChoiceEvent) -> Iterator[Json]:
        texts = self._texts[index]
        if self._body.echo and not texts:
            texts.append(self._echoes[index // self._body.n])
            yield {"text": texts[0]}
        match event:
            case Content(text):
                texts.append(text)
                yield {"text": text}
            case Finished(reason):
                yield {"text": "", "finish_reason": reason}

    def whole(self) -> Json:
        choices: list[CompletionChoice] = [
            {
                "index": index,
                "text": "".join(self._texts[index]),
                "logprobs": self.all_logprobs(index),
                "finish_reason": end.reason,
            }
            for index, end in sorted(self.generation.finished.items())
        ]
        reply: Completion = {**self.head, "object": "text_completion", "choices": choices, "usage": self.usage()}
        return {**reply, **self.verbose()}

    def scored_tokens(self, index: int, event: ChoiceEvent) -> Iterator[Json]:
        match event:
            case PromptLogprobs(first_piece, rest):
                pieces = [first_piece, *(token.piece for token in rest)]
                start, *offsets = self._offsets[index].of_prompt(pieces, self._echoes[index // self._body.n])
                yield dict(zip(_COLUMNS, (_spelled(first_piece), None, None, start), strict=True))
                yield from map(_entry, rest, offsets)
            case TokenLogprob(piece):
                yield _entry(event, self._offsets[index].of_next(piece))

    def logprobs(self, entries: list[Json]) -> Json:
        return {column: [entry[column] for entry in entries] for column in _COLUMNS}


def _entry(token: TokenLogprob, offset: int) -> Json:
    top: dict[str, float] = {}
    for each in (*token.top, token):  # of two that are spelled alike, the likelier comes first and stays
        top.setdefault(_spelled(each.piece), finite(each))
    return dict(zip(_COLUMNS, (_spelled(token.piece), finite(token), top, offset), strict=True))


def _spelled(piece: bytes) -> str:
    """A piece that is not whole characters is written in bytes, as U+FFFD would make all such pieces one key."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def _echoes(body: CompletionRequest, vocabulary: Vocabulary) -> list[str]:
    def decoded(ids: Sequence[int]) -> str:
        decoder = TextDecoder(vocabulary, skip_special=body.skip_special_tokens, continues=False)
        return decoder.feed(ids) + decoder.finish()

    texts = [prompt if isinstance(prompt, str) else decoded(prompt) for prompt in body.prompts]
    if (length := body.n * sum(map(len, texts))) > limits.ECHOED_LENGTH:
        raise invalid("echo", f"the choices would repeat {length} characters, over the limit of {limits.ECHOED_LENGTH}")
    return texts


@router.post("/completions", response_model=Completion, responses=CompletionReply.framing.responses)
async def create_completion(body: CompletionRequest, http: HttpRequest) -> Response:
    """The continuation of each text, or what belongs before a suffix. No chat template or parser is involved."""
    requests, echoes = body.translate(), []
    if body.echo:
        async with registry_of(http).use(body.model, LanguageModel) as model:
            echoes = await model.tokenizing(lambda: _echoes(body, model.processor.vocabulary))
    return await respond(http, body.model, requests, CompletionReply(body, echoes))
