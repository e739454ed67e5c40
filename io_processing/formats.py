"""The model families: how each writes calls and reasoning, and the names that it goes by.

Names are OVMS's where it has one. Aliases are vLLM's and Triton's.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from difflib import get_close_matches
from importlib.metadata import entry_points
from typing import TypeVar

from io_processing.syntaxes import Channels, GemmaObject, JsonEnvelope, NameJson, PythonCall, XmlParameters
from io_processing.syntaxes.base import Syntax


@dataclass(frozen=True)
class ThinkTags:
    open: str
    close: str
    label: str = ""  # a word that follows the opening tag and is no part of the reasoning

    @property
    def tags(self) -> tuple[str, str]:
        return self.open, self.close


@dataclass(frozen=True)
class _Format:
    """A tag is its token if the vocabulary has one, and is text otherwise. Those in `tokens` must have one."""

    name: str
    _: KW_ONLY
    aliases: tuple[str, ...] = ()
    tokens: tuple[str, ...] = ()
    end_tokens: tuple[str, ...] = ()  # they stop generation even if the model's settings forget them
    hidden: tuple[str, ...] = ()  # tags that mean nothing, such as those around an answer; they are dropped from prose


@dataclass(frozen=True)
class Family(_Format):
    """A way of calling tools."""

    syntax: Syntax | Channels
    _: KW_ONLY
    also_reads: tuple[Syntax, ...] = ()  # other forms that its models write
    successor: str = ""  # a family that takes this one's place if the vocabulary has its tokens
    nine_character_ids: bool = False


@dataclass(frozen=True)
class ReasoningFormat(_Format):
    syntax: ThinkTags | Channels


_MISTRAL_ARRAY = JsonEnvelope(start="[TOOL_CALLS]", array=True, separator=", ", bare=True)

_HARMONY = Channels(
    start="<|start|>",
    message="<|message|>",
    end="<|end|>",
    turn_ends=("<|return|>", "<|call|>"),
    channel="<|channel|>",
    constrain="<|constrain|>",
    reasoning_header="<|channel|>analysis",
    content_header="<|channel|>final",
    call_header="<|channel|>commentary to=functions.{} <|constrain|>json",
    tool_prefix="functions.",
)
_HARMONY_TOKENS = ("<|start|>", "<|channel|>", "<|message|>", "<|end|>")

_ATEM = XmlParameters(
    start="<atem:function_calls>",
    end="</atem:function_calls>",
    padding="\n",
    call_start="<atem:invoke",
    call_end="</atem:invoke>",
    name_label=' name="{}">',
    key_start="<atem:parameter",
    key_label=' name="{}">',
    value_end="</atem:parameter>",
    verbatim=True,
)
_ONYX = Channels(
    start="<|start|>",
    message="<|message|>",
    end="<|eom|>",
    turn_ends=("<|eot|>",),
    reasoning_header=" to=self",
    content_header=" to=user",
    call_header=" to={}",
    body=_ATEM,
)
_ONYX_TOKENS = ("<|start|>", "<|message|>", "<|eom|>")

_QWEN_XML = XmlParameters(
    start="<tool_call>",
    end="</tool_call>",
    padding="\n",
    gap="\n",
    call_start="<function=",
    call_end="</function>",
    name_label="{}>",
    key_start="<parameter",
    key_label="={}>",
    value_end="</parameter>",
    margin="\n",
)
_MINICPM_XML = XmlParameters(
    gap="\n",
    call_start="<function",
    call_end="</function>",
    name_label=' name="{}">',
    key_start="<param",
    key_label=' name="{}">',
    value_end="</param>",
    line_break="",
    cdata=True,
)
_GLM_XML = XmlParameters(
    gap="\n",
    call_start="<tool_call>",
    call_end="</tool_call>",
    key_start="<arg_key>",
    key_end="</arg_key>",
    value_start="<arg_value>",
    value_end="</arg_value>",
    verbatim=True,
)
_DEEPSEEK = NameJson(
    start="<｜tool▁calls▁begin｜>",
    end="<｜tool▁calls▁end｜>",
    separator="",
    call_start="<｜tool▁call▁begin｜>",
    call_end="<｜tool▁call▁end｜>",
    arguments_start="<｜tool▁sep｜>",
)

_FAMILIES = (
    Family(
        "hermes3",
        JsonEnvelope(start="<tool_call>", end="</tool_call>", padding="\n", gap="\n"),
        aliases=("hermes",),
        end_tokens=("<|im_end|>",),
    ),
    Family(
        "nemotron_nano_v2",
        JsonEnvelope(start="<TOOLCALL>", end="</TOOLCALL>", array=True, separator=", "),
        aliases=("nemotron_json",),
        end_tokens=("<SPECIAL_12>",),
    ),
    Family(
        "devstral",
        NameJson(call_start="[TOOL_CALLS]", id_start="[CALL_ID]", arguments_start="[ARGS]"),
        also_reads=(_MISTRAL_ARRAY,),
        tokens=("[TOOL_CALLS]", "[ARGS]"),
        end_tokens=("</s>",),
        nine_character_ids=True,
    ),
    Family(
        "mistral",
        _MISTRAL_ARRAY,
        successor="devstral",  # vLLM has one name for both
        tokens=("[TOOL_CALLS]",),
        end_tokens=("</s>",),
        nine_character_ids=True,
    ),
    Family(
        "llama3",
        JsonEnvelope(bare=True, separator="; ", arguments_key="parameters"),
        also_reads=(JsonEnvelope(start="<|python_tag|>", separator="; ", arguments_key="parameters"),),
        aliases=("llama3_json", "llama4_json"),
        end_tokens=("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>"),
    ),
    Family(
        "phi4",
        JsonEnvelope(start="functools", array=True, separator=", "),
        aliases=("phi4_mini_json",),
        end_tokens=("<|end|>",),
    ),
    Family(
        "granite",
        JsonEnvelope(start="<|tool_call|>", bare=True, array=True, separator=", "),
        also_reads=(JsonEnvelope(start="<tool_call>", end="</tool_call>", array=True, separator=", "),),
        end_tokens=("<|end_of_text|>",),
    ),
    Family("deepseek", _DEEPSEEK, aliases=("deepseek_v31",), end_tokens=("<｜end▁of▁sentence｜>",)),
    Family("qwen3coder", _QWEN_XML, aliases=("qwen3_coder", "qwen3_xml"), end_tokens=("<|im_end|>",)),
    Family("minicpm5", _MINICPM_XML, tokens=("<function", "<param"), end_tokens=("<|im_end|>",)),
    Family("glm45", _GLM_XML, aliases=("glm47",), end_tokens=("<|user|>", "<|observation|>", "<|endoftext|>")),
    Family("lfm2", PythonCall(start="<|tool_call_start|>", end="<|tool_call_end|>"), end_tokens=("<|im_end|>",)),
    Family(
        "pythonic",
        PythonCall(bare=True),
        also_reads=(PythonCall(start="<|python_start|>", end="<|python_end|>"),),
        aliases=("llama4_pythonic",),
        end_tokens=("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|eom|>"),
    ),
    Family(
        "gemma4",
        GemmaObject(start="<|tool_call>", end="<tool_call|>", quote='<|"|>'),
        tokens=("<|tool_call>", "<tool_call|>"),
        end_tokens=("<turn|>", "<|tool_response>"),
    ),
    # Whether <|call|> stops generation is left to the model's settings: without it, a turn can hold several calls.
    Family("gptoss", _HARMONY, aliases=("openai",), tokens=_HARMONY_TOKENS, end_tokens=("<|return|>",)),
    Family("onyx", _ONYX, aliases=("muse_glimmer",), tokens=_ONYX_TOKENS, end_tokens=("<|eot|>",)),
)

_THINK = ThinkTags("<think>", "</think>")

_REASONING_FORMATS = (
    ReasoningFormat("qwen3", _THINK, aliases=("deepseek_r1", "deepseek_v3", "glm45", "nemotron_nano_v2")),
    ReasoningFormat("minicpm5", _THINK),
    ReasoningFormat("lfm2", _THINK),
    ReasoningFormat("mistral", ThinkTags("[THINK]", "[/THINK]")),
    ReasoningFormat("gemma4", ThinkTags("<|channel>", "<channel|>", label="thought")),
    ReasoningFormat("gptoss", _HARMONY, aliases=("openai_gptoss",), tokens=_HARMONY_TOKENS, end_tokens=("<|return|>",)),
    ReasoningFormat("onyx", _ONYX, aliases=("muse_glimmer",), tokens=_ONYX_TOKENS, end_tokens=("<|eot|>",)),
)

FAMILIES: Mapping[str, Family] = {family.name: family for family in _FAMILIES}
REASONING_FORMATS: Mapping[str, ReasoningFormat] = {format.name: format for format in _REASONING_FORMATS}

F = TypeVar("F", bound=_Format)


def find_family(name: str | Family) -> Family:
    """By name or alias, built in or installed. A family stands for itself. Raises ValueError."""
    return _find(name, Family, FAMILIES, "tool") if isinstance(name, str) else name


def find_reasoning(name: str | ReasoningFormat) -> ReasoningFormat:
    """By name or alias, built in or installed. A format stands for itself. Raises ValueError."""
    return _find(name, ReasoningFormat, REASONING_FORMATS, "reasoning") if isinstance(name, str) else name


def _find(name: str, kind: type[F], built_in: Mapping[str, F], role: str) -> F:
    known = {alias: format for format in built_in.values() for alias in (format.name, *format.aliases)}
    if name in known:
        return known[name]
    # Only the entry point that is asked for gets loaded, so a faulty package harms no other model.
    installed = entry_points(group=f"ovms_py.{role}_parsers")
    for entry_point in installed.select(name=name):
        try:
            format = entry_point.load()
        except Exception as error:
            raise ValueError(f"the {role} parser {name} failed to load from {entry_point.value}: {error!r}") from error
        if not isinstance(format, kind):
            raise ValueError(f"the {role} parser {name} must be a {kind.__name__}, but {entry_point.value} is not")
        return format
    names = sorted({*known, *installed.names})
    suggestion = "".join(f" Did you mean {close}?" for close in get_close_matches(name.lower(), names, n=1))
    raise ValueError(f"unknown {role} parser {name!r}.{suggestion} Known names: {', '.join(names)}")
