"""The schema of graph.pbtxt. A *calculator* is OVMS's name for the node that serves one kind of model."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import Message

from ovms_py.kinds import EMBEDDINGS, RERANK, SPEECH_TO_TEXT, TEXT, TEXT_TO_SPEECH, Kind

# A field is a scalar type, a tuple of enum names, a nested schema, or a list that holds the schema of a repeated one.
OptionTypes = Mapping[str, Any]


@dataclass(frozen=True)
class Calculator:
    name: str
    options_type: str
    schema: OptionTypes
    graph: str  # the text of a graph.pbtxt with no options set

    @property
    def device_field(self) -> str:
        return "device" if "device" in self.schema else "target_device"


_TEXT_GENERATION: OptionTypes = {
    "models_path": str,
    "device": str,
    "plugin_config": str,
    "pipeline_type": ("LM", "VLM", "LM_CB", "VLM_CB", "AUTO", "OMNI"),
    "max_num_seqs": int,
    "max_num_batched_tokens": int,
    "cache_size": float,
    "cache_interval_multiplier": int,
    "enable_prefix_caching": bool,
    "dynamic_split_fuse": bool,
    "tool_parser": str,
    "reasoning_parser": str,
    "enable_tool_guided_generation": bool,
    "max_tokens_limit": int,
    "best_of_limit": int,
    "max_context": int,
    "text_only": bool,
    "enable_draft_tokens": bool,
    "enable_device_check": bool,
    "draft_models_path": str,
    "draft_device": str,
    "draft_eagle3_mode": bool,
    "draft_max_num_seqs": int,
    "draft_max_num_batched_tokens": int,
    "draft_cache_size": float,
    "draft_dynamic_split_fuse": bool,
    "cache_eviction_config": {
        "start_size": int,
        "recent_size": int,
        "max_cache_size": int,
        "aggregation_mode": ("SUM", "NORM_SUM"),
        "apply_rotation": bool,
        "snapkv_window_size": int,
        "kv_crush_config": {
            "budget": int,
            "anchor_point_mode": ("RANDOM", "ZEROS", "ONES", "MEAN", "ALTERNATING"),
            "rng_seed": int,
        },
    },
    "sparse_attention_config": {
        "mode": ("TRISHAPE", "XATTENTION"),
        "num_last_dense_tokens_in_prefill": int,
        "num_retained_start_tokens_in_cache": int,
        "num_retained_recent_tokens_in_cache": int,
        "xattention_threshold": float,
        "xattention_block_size": int,
        "xattention_stride": int,
    },
}
# OVMS refuses a graph that has these as fields.
OWN_OPTIONS = ("max_context", "text_only", "enable_draft_tokens", "enable_device_check")
WHOLE_IN_OVMS = ("cache_size", "draft_cache_size")  # it refuses a fraction
_COMMON: OptionTypes = {"models_path": str, "target_device": str, "plugin_config": str, "enable_device_check": bool}
_SCORING: OptionTypes = {**_COMMON, "max_context": int}
_RERANK: OptionTypes = {**_SCORING, "max_allowed_chunks": int, "max_position_embeddings": int}
_EMBEDDINGS: OptionTypes = {
    **_SCORING,
    "pooling": ("CLS", "LAST", "MEAN"),
    "normalize_embeddings": bool,
    "truncate": bool,
}
_SPEECH_TO_TEXT: OptionTypes = {**_COMMON, "enable_word_timestamps": bool}  # here they always work
_TEXT_TO_SPEECH: OptionTypes = {
    **_COMMON,
    "voices": [{"name": str, "path": str}],
    "speed_min": float,
    "speed_max": float,
}

_UNARY = """\
  input_stream: "HTTP_REQUEST_PAYLOAD:input"
  output_stream: "HTTP_RESPONSE_PAYLOAD:output"
"""
_STREAMING = """\
  input_stream: "LOOPBACK:loopback"
  input_stream: "HTTP_REQUEST_PAYLOAD:input"
  output_stream: "LOOPBACK:loopback"
  output_stream: "HTTP_RESPONSE_PAYLOAD:output"
  input_stream_info { tag_index: "LOOPBACK:0" back_edge: true }
  input_stream_handler {
    input_stream_handler: "SyncSetInputStreamHandler"
    options { [mediapipe.SyncSetInputStreamHandlerOptions.ext] { sync_set { tag_index: "LOOPBACK:0" } } }
  }
"""


def _http(name: str, stem: str, resources: str, streams: str, schema: OptionTypes) -> Calculator:
    graph = f"""\
# OVMS_GRAPH_QUEUE_MAX_SIZE: AUTO
input_stream: "HTTP_REQUEST_PAYLOAD:input"
output_stream: "HTTP_RESPONSE_PAYLOAD:output"
node {{
  name: "{stem}Executor"
  calculator: "{name}"
  node_options {{
    [type.googleapis.com/mediapipe.{stem}CalculatorOptions] {{
    }}
  }}
  input_side_packet: "{resources}"
{streams}}}
"""
    return Calculator(name, f"{stem}CalculatorOptions", schema, graph)


def _scoring(task: str, schema: OptionTypes) -> Calculator:
    name = f"{task.title()}CalculatorOV"
    graph = f"""\
input_stream: "REQUEST_PAYLOAD:input"
output_stream: "RESPONSE_PAYLOAD:output"
node {{
  name: "{task.title()}Executor"
  calculator: "{name}"
  node_options {{
    [type.googleapis.com/mediapipe.{name}Options] {{
    }}
  }}
  input_side_packet: "{task.upper()}_NODE_RESOURCES:{task}_servable"
  input_stream: "REQUEST_PAYLOAD:input"
  output_stream: "RESPONSE_PAYLOAD:output"
}}
"""
    return Calculator(name, f"{name}Options", schema, graph)


CALCULATORS: dict[Kind, Calculator] = {
    TEXT: _http("HttpLLMCalculator", "LLM", "LLM_NODE_RESOURCES:llm", _STREAMING, _TEXT_GENERATION),
    EMBEDDINGS: _scoring("embeddings", _EMBEDDINGS),
    RERANK: _scoring("rerank", _RERANK),
    SPEECH_TO_TEXT: _http("S2tCalculator", "S2t", "STT_NODE_RESOURCES:s2t_servable", _STREAMING, _SPEECH_TO_TEXT),
    TEXT_TO_SPEECH: _http("T2sCalculator", "T2s", "TTS_NODE_RESOURCES:t2s_servable", _UNARY, _TEXT_TO_SPEECH),
}

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = {str: _Field.TYPE_STRING, int: _Field.TYPE_UINT64, bool: _Field.TYPE_BOOL, float: _Field.TYPE_DOUBLE}
_REQUIRED = {"models_path", "start_size", "recent_size", "max_cache_size", "name", "path"}


@cache
def options_message(kind: Kind) -> type[Message]:
    calculator = CALCULATORS[kind]
    file = descriptor_pb2.FileDescriptorProto(name=f"{kind.name}.proto")
    _describe(file.message_type.add(name=calculator.options_type), calculator.schema)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(calculator.options_type))


def _describe(message: descriptor_pb2.DescriptorProto, schema: OptionTypes) -> None:
    for number, (name, option) in enumerate(schema.items(), start=1):
        label = _Field.LABEL_REQUIRED if name in _REQUIRED else _Field.LABEL_OPTIONAL
        if isinstance(option, list):
            label, (option,) = _Field.LABEL_REPEATED, option
        field = message.field.add(name=name, number=number, label=label)
        type_name = name.title().replace("_", "")
        if isinstance(option, tuple):
            field.type, field.type_name = _Field.TYPE_ENUM, type_name
            values = message.enum_type.add(name=type_name).value
            for index, value in enumerate(option):
                values.add(name=value, number=index)
        elif isinstance(option, Mapping):
            field.type, field.type_name = _Field.TYPE_MESSAGE, type_name
            _describe(message.nested_type.add(name=type_name), option)
        else:
            field.type = _SCALARS[option]
