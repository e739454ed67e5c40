"""The fields that several protocols share, and what they mean."""

from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import (
    AliasChoices,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    field_validator,
)
from pydantic_core import CoreSchema, core_schema

from io_processing.conversation import Conversation, JsonObject, Message, Tool
from ovms_py.api import limits
from ovms_py.api.http.body import RequestModel
from ovms_py.api.http.wire import Json
from ovms_py.api.reply_format import ReplyFormat
from ovms_py.api.thinking import ThinkingFields
from ovms_py.engine.protocol import Sampling
from ovms_py.errors import invalid
from ovms_py.processor.infill import Infill
from ovms_py.text.request import NamedTool, Request, ToolChoice

UINT32_MAX = 2**32 - 1

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]
Name = Annotated[str, Field(min_length=1, max_length=limits.NAME_LENGTH)]
CacheSalt = Annotated[
    str, Field(max_length=limits.NAME_LENGTH, description="Only requests with the same one share cached prefixes.")
]
Count = Annotated[int, Field(ge=1, le=UINT32_MAX)]
# Clients of llama.cpp and LM Studio write "no limit" as -1.
MINUS_ONE_IS_ABSENT = BeforeValidator(lambda given: None if given == -1 else given, json_schema_input_type=int | None)
TokenLimit = Annotated[Count | None, MINUS_ONE_IS_ABSENT]
TokenId = Annotated[int, Field(strict=True, ge=0, le=UINT32_MAX)]
StopString = Annotated[str, Field(max_length=limits.STOP_LENGTH)]
Stops = Annotated[Items[StopString], Field(max_length=limits.STOP_STRINGS)]
Biases = dict[Annotated[int, Field(ge=0, le=UINT32_MAX)], Annotated[float, Field(ge=-100, le=100)]]


def refuse(reason: str, *, even_empty: bool = False) -> BeforeValidator:
    """Marks a known field that cannot be honoured. An empty value usually asks for nothing, and passes."""

    def check(value: object) -> None:
        if value or even_empty:
            raise ValueError(f"not supported: {reason}")

    described = Annotated[None, Field(description=f"Not supported: {reason}.")]
    return BeforeValidator(check, json_schema_input_type=described)


Unsupported = Annotated[None, refuse("the engine has nothing like it")]
OtherGuidance = Annotated[None, refuse("use response_format")]


class ByType:
    """Marks a union of models as chosen by the `type` field.

    The first model is also the one for a missing type. The last is also the one for an unknown type.
    """

    def __get_pydantic_core_schema__(self, union: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        models = get_args(union)
        names = {kind: model.__name__ for model in models for kind in get_args(model.model_fields["type"].annotation)}

        def choose(value: Any) -> Any:
            kind = value.get("type") if isinstance(value, dict) else getattr(value, "type", None)
            return models[0].__name__ if kind is None else names.get(str(kind), models[-1].__name__)

        return core_schema.tagged_union_schema(
            {model.__name__: handler.generate_schema(model) for model in models}, choose
        )

    def __get_pydantic_json_schema__(self, schema: Any, handler: GetJsonSchemaHandler) -> Json:
        return {"anyOf": handler(schema)["oneOf"]}  # by their schemas alone, the models overlap


class TextPart(RequestModel):
    type: Literal["text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"] = "text"
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))

    @field_validator("type", mode="before")
    @classmethod
    def _only_text(cls, kind: Any) -> Any:
        if kind not in get_args(cls.model_fields["type"].annotation):
            raise ValueError(f"not supported: only text can stand here, and this part is of type {kind!r}")
        return kind


class UnknownPart(RequestModel):
    """Ends a union that is chosen by type, and refuses what falls to it."""

    model_config = ConfigDict(json_schema_extra={"not": {}})
    type: str

    @field_validator("type")
    @classmethod
    def _refuse(cls, kind: str) -> str:
        raise ValueError(f"not supported: the type {kind!r}")


Text = str | Items[TextPart]


def joined(text: Text) -> str:
    return text if isinstance(text, str) else "\n".join(part.text for part in text)


class Function(RequestModel):
    name: Name
    description: str = ""
    parameters: Json | None = None
    strict: bool = False

    def tool(self) -> Tool:
        tool = Tool(self.name, self.description, strict=self.strict)
        return replace(tool, parameters=self.parameters) if self.parameters else tool


class ChatTool(RequestModel):
    type: Literal["function"] = "function"
    function: Function


class AllowedTools(RequestModel):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[ChatTool]


class AllowedToolsChoice(RequestModel):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ChatToolChoice = Literal["auto", "none", "required"] | ChatTool | AllowedToolsChoice
NoCalls = Annotated[Literal["auto", "none"], Field(description="This route makes no calls, so none can be demanded.")]
Callers = Annotated[Items[str] | None, Field(description="Without `direct`, the model cannot call the tool.")]


def is_direct(callers: Sequence[str] | None) -> bool:
    """Whether the model itself may call a tool. Its other callers are hosted tools, which are left out."""
    return callers is None or "direct" in callers


def with_chat_tools(request: Request, tools: Sequence[Tool], given: ChatToolChoice) -> Request:
    match given:
        case ChatTool(function=named):
            return with_tools(request, tools, NamedTool(named.name))
        case AllowedToolsChoice(allowed_tools=allowed):
            withheld = excluded_tools([tool.function.name for tool in allowed.tools], tools)
            return with_tools(request, [tool for tool in tools if tool.name not in withheld], allowed.mode, withheld)
        case _:
            return with_tools(request, tools, given)


def with_tools(request: Request, tools: Sequence[Tool], choice: ToolChoice, withheld: Iterable[str] = ()) -> Request:
    """`choice` picks among `tools`. `withheld` names the client's other tools, which must not be called."""
    assert isinstance(request.prompt, Conversation)
    if isinstance(choice, NamedTool):
        withheld = {*withheld, *excluded_tools([choice.name], tools)}
    if choice == "required" and not tools:
        raise invalid("tool_choice", "a call is required, but the request has no tool that the model can call")
    conversation = replace(request.prompt, tools=tools)
    return replace(request, prompt=conversation, tool_choice=choice, withheld_tools=frozenset(withheld))


def excluded_tools(allowed: Sequence[str], tools: Sequence[Tool]) -> set[str]:
    """The names of the tools that are not among `allowed`."""
    listed = {tool.name for tool in tools}
    for name in allowed:
        if name not in listed:
            raise invalid("tool_choice", f"{name!r} is not among the tools that the model can call")
    return listed.difference(allowed)


class ConstrainedRequest(ReplyFormat):
    """Other servers' ways to constrain a reply. What is not enforced is refused, or the client would rely on it."""

    logit_bias: Annotated[Biases, Field(max_length=limits.BIASED_TOKENS), BeforeValidator(lambda it: it or {})] = Field(
        {}, description="By token id, what to add to its logit."
    )
    allowed_token_ids: Unsupported = None
    bad_words: Unsupported = None
    logits_processors: Unsupported = None
    custom_logit_processor: Unsupported = None
    stop_regex: Annotated[None, refuse("use stop")] = None
    allowed_tools: Annotated[None, refuse("it belongs in tool_choice")] = None
    guided_json: OtherGuidance = None
    guided_regex: OtherGuidance = None
    guided_choice: OtherGuidance = None
    guided_grammar: OtherGuidance = None
    structured_outputs: OtherGuidance = None
    structural_tag: OtherGuidance = None
    grammar: OtherGuidance = None
    ebnf: OtherGuidance = None
    regex: OtherGuidance = None


class GenerationRequest(ConstrainedRequest):
    """How to generate. A field that Sampling also has goes to it under the same name."""

    model: Name
    stream: bool = False
    max_tokens: TokenLimit = Field(None, description="-1 means no limit.")
    min_tokens: int = Field(0, ge=0, le=UINT32_MAX)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=UINT32_MAX, description="-1 and 0 both mean all tokens.")
    min_p: float | None = Field(None, ge=0, lt=1)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="-1 draws a fresh one, as does leaving it out.")
    ignore_eos: bool = False
    stop: StopString | Stops = Field([])
    stop_token_ids: Items[TokenId] = Field([], max_length=limits.STOP_TOKENS)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    n: int = Field(1, ge=1, le=limits.CHOICES)
    best_of: int = Field(1, ge=1, le=limits.CHOICES, description="Above 1, the width of a beam search.")
    length_penalty: float = Field(1.0, ge=-100, le=100)
    num_assistant_tokens: Count | None = None
    assistant_confidence_threshold: float | None = Field(None, gt=0, le=1)
    max_ngram_size: int | None = Field(None, ge=1, le=1024)
    cache_salt: CacheSalt = ""

    def request(self, prompt: Conversation | Infill | str | Sequence[int], **sampling: Any) -> Request:
        """`sampling` holds the values that a protocol spells in its own way."""
        if self.n > self.best_of > 1:
            raise invalid("n", f"a beam search of width {self.best_of} (best_of) cannot give {self.n} choices")
        values = {name: getattr(self, name) for name in _SAME_NAME}
        values["top_k"] = -1 if self.top_k == 0 else self.top_k
        values["seed"] = None if self.seed in (None, -1) else values["seed"] & UINT32_MAX
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        return Request(
            prompt,
            Sampling(**values | sampling),
            n=self.n,
            stop=[text for text in stop if text],
            include_stop=self.include_stop_str_in_output,
            response_format=self.enforced_format(),
            skip_special_tokens=self.skip_special_tokens,
            stream=self.stream,
        )


_SAME_NAME = [field.name for field in fields(Sampling) if field.name in GenerationRequest.model_fields]


class ConversationFields(ThinkingFields):
    """What every route takes that renders the chat template."""

    chat_template_kwargs: Json = Field({}, description="Variables for the chat template.")
    parallel_tool_calls: bool = True
    tool_call_retries: int | None = Field(
        None, ge=0, le=limits.TOOL_CALL_RETRIES, description="Further tries after a call that breaks its schema."
    )
    min_tool_call_probability: float | None = Field(
        None, ge=0, le=1, description="Under tool_choice auto, the model answers in words if a call is less likely."
    )

    def conversation(
        self, messages: Sequence[Message], variables: JsonObject, *, prefill: bool = False
    ) -> Conversation:
        return Conversation(messages, (), {**variables, **self.chat_template_kwargs}, prefill)

    def with_conversation_fields(self, request: Request) -> Request:
        return replace(
            request,
            parallel_tool_calls=self.parallel_tool_calls,
            tool_call_retries=self.tool_call_retries,
            min_tool_call_probability=self.min_tool_call_probability,
            thinking_budget=self.thinking_budget(),
        )


class ConversationRequest(ConversationFields, GenerationRequest):
    chat_template: Annotated[None, refuse("a template is never taken from a request; see --chat_template")] = None
    stream_tool_arguments: bool | None = Field(
        None, description="Stream a call's name first, and its arguments in pieces. The default is the server's."
    )

    def request(self, prompt: Conversation | Infill | str | Sequence[int], **sampling: Any) -> Request:
        request = self.with_conversation_fields(super().request(prompt, **sampling))
        return replace(request, stream_arguments=self.stream_tool_arguments)
