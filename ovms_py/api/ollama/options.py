"""The fields that Ollama's requests share, and what they mean here."""

import math
import re
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from io_processing.conversation import Conversation, Image
from ovms_py.api.fields import (
    UINT32_MAX,
    CacheSalt,
    ConstrainedRequest,
    ConversationFields,
    GenerationRequest,
    Name,
    Stops,
    StopString,
)
from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.wire import Json
from ovms_py.api.logprobs import LogprobFields
from ovms_py.api.thinking import Effort
from ovms_py.processor.infill import Infill
from ovms_py.text.request import Request

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_SPAN = re.compile(rf"(\d++\.?\d*+|\.\d++)({'|'.join(_UNITS)}|$)")
_DURATION = re.compile(rf"[-+]?(?:{_SPAN.pattern})+")
_FOR_EVER = 2**63 / 1e9  # where Go's durations end
_HAS_SCHEME = re.compile(r"(data|https?):", re.IGNORECASE)


def _seconds(given: object) -> float:
    """A number of seconds, or a duration as Go writes it. Below zero means for ever."""
    if isinstance(given, str) and len(given) < 100 and _DURATION.fullmatch(text := given.strip()):
        sign = -1 if text.startswith("-") else 1
        given = sign * sum(float(amount) * _UNITS[unit or "s"] for amount, unit in _SPAN.findall(text))
    if isinstance(given, bool) or not isinstance(given, int | float):
        raise ValueError("give a number of seconds, or a duration such as '10m' or '1h30m'")
    return float(given) if 0 <= given < _FOR_EVER else math.inf


KeepAlive = Annotated[float, PlainValidator(_seconds, json_schema_input_type=float | str)]
_BLANK_IS_ABSENT = BeforeValidator(lambda given: None if given == "" else given)


class Options(RequestModel):
    """Ollama's other options, such as num_ctx and num_gpu, set up its own engine, and are ignored."""

    num_predict: int = Field(-1, le=UINT32_MAX, description="Below 1, no limit.")
    temperature: float | None = Field(None, ge=0, le=100)
    top_k: int | None = Field(None, ge=-1, le=UINT32_MAX)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, lt=1)
    repeat_penalty: float | None = Field(None, ge=0.01, le=100)
    repeat_last_n: int = Field(-1, description="0 turns repeat_penalty off. Otherwise it looks at the whole text.")
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: StopString | Stops = Field([])


class OllamaRequest(RequestModel):
    model: Name
    keep_alive: Annotated[KeepAlive | None, _BLANK_IS_ABSENT] = Field(
        None, description="How long the model stays loaded when idle. Below zero, for ever."
    )


class OllamaGeneration(OllamaRequest, ConversationFields, LogprobFields, ConstrainedRequest):
    stream: bool = True
    format: Annotated[Literal["json"] | Json | None, _BLANK_IS_ABSENT] = Field(None, description="Or a JSON schema.")
    options: Options = Options.model_construct()
    think: bool | Effort | None = None
    truncate: bool = Field(True, description="Leave out the oldest turns of a conversation that does not fit.")
    cache_salt: CacheSalt = ""

    def request(self, prompt: Conversation | Infill | str) -> Request:
        options = self.options
        shared: dict[str, Any] = options.model_dump(include=set(GenerationRequest.model_fields))
        request = GenerationRequest.model_construct(model=self.model, stream=self.stream, **shared).request(
            prompt,
            max_tokens=options.num_predict if options.num_predict > 0 else None,
            repetition_penalty=options.repeat_penalty if options.repeat_last_n else 1.0,
            logit_bias=self.logit_bias,
            logprobs=self.wants_logprobs,
            top_logprobs=self.top_logprobs,
            cache_salt=self.cache_salt,
        )
        return replace(self.with_conversation_fields(request), response_format=self.enforced_format())


def images_of(given: list[str], field: str) -> list[Image]:
    """They stand before the text. Each is bare base64, but some apps pass on a URL that they were given."""
    sources = (image if _HAS_SCHEME.match(image) else f"data:;base64,{image}" for image in given)
    return [Image(source, f"{field}[{index}]") for index, source in enumerate(sources)]
