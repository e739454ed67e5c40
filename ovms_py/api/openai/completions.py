"""OpenAI's text completions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Annotated, Literal

from fastapi import Response
from pydantic import Field
from typing_extensions import TypedDict

from io_processing import Content
from io_processing.vocabulary import TextDecoder, Vocabulary
from ovms_py.api import limits
from ovms_py.api.fields import UINT32_MAX, GenerationRequest, Items, NoCalls, TokenId, refuse
from ovms_py.api.http.routing import HttpRequest, json_router, registry_of
from ovms_py.api.http.wire import Json
from ovms_py.api.openai.choices import ChoicesReply, CompletionUsage, Head, StreamOptions
from ovms_py.api.replying import respond
from ovms_py.errors import invalid
from ovms_py.text.choice import ChoiceEvent
from ovms_py.text.language_model import LanguageModel
from ovms_py.text.request import Finished, Request, TokenLogprob

router = json_router()

PromptText = Annotated[str, Field(min_length=1)]
PromptIds = Annotated[Items[TokenId], Field(min_length=1)]
Prompts = Annotated[Items[PromptText | PromptIds], Field(min_length=1, max_length=limits.CHOICES)]


class CompletionRequest(GenerationRequest):
    prompt: PromptText | PromptIds | Prompts
    echo: bool = Field(False, description="Begin each choice with its prompt.")
    max_tokens: int | None = Field(None, ge=0, le=UINT32_MAX, description="0 needs echo.")
    logprobs: int | None = Field(None, ge=0, le=1, description="Either value reports the chosen tokens only.")
    tool_choice: NoCalls = "auto"
    stream_options: StreamOptions = StreamOptions()
    suffix: Annotated[None, refuse("write the model's own fill-in-the-middle tokens into the prompt")] = None

    @property
    def prompts(self) -> Sequence[str | list[int]]:
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else self.prompt  # type: ignore[list-item, return-value]

    def translate(self) -> list[Request]:
        if self.max_tokens == 0 and not self.echo:
            raise invalid("max_tokens", "0 is allowed only with echo")
        if self.echo and self.logprobs is not None:
            raise invalid("logprobs", "not supported with echo: the engine reports none for the prompt")
        if len(self.prompts) * self.n > limits.CHOICES:
            raise invalid("n", f"{len(self.prompts)} prompts would give more than {limits.CHOICES} choices")
        shared = self.request("", logprobs=self.logprobs is not None)
        return [replace(shared, prompt=each) for each in self.prompts]


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: Json | None
    finish_reason: str


class Completion(Head):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: CompletionUsage


class CompletionReply(ChoicesReply):
    id_prefix, chunk_object = "cmpl-", "text_completion"

    def __init__(self, body: CompletionRequest, echoes: Sequence[str]) -> None:
        super().__init__(body.model, body.stream_options, logprobs=body.logprobs is not None)
        self._body, self._echoes = body, echoes
        self._texts: dict[int, list[str]] = defaultdict(list)
        self._offsets: dict[int, int] = defaultdict(int)  # where the next streamed logprob's token starts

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

    def logprobs(self, index: int, tokens: list[TokenLogprob], *, whole: bool) -> Json:
        texts = [token.piece.decode(errors="replace") for token in tokens]
        *offsets, self._offsets[index] = accumulate(map(len, texts), initial=0 if whole else self._offsets[index])
        return {
            "tokens": texts,
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{text: token.logprob} for text, token in zip(texts, tokens, strict=True)],
            "text_offset": offsets,
        }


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
    """The continuation of a text, or of several. No chat template or parser is involved."""
    requests, echoes = body.translate(), []
    if body.echo:
        async with registry_of(http).use(body.model, LanguageModel) as model:
            echoes = await model.tokenizing(lambda: _echoes(body, model.processor.vocabulary))
    return await respond(http, body.model, requests, CompletionReply(body, echoes))
