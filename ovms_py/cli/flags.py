"""The flags, spelled as OVMS spells them. One that is not given is None, so defaults live with the settings."""

import argparse
import difflib
import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

from ovms_py.api import limits
from ovms_py.cli import values
from ovms_py.cli.logs import LEVELS
from ovms_py.kinds import KINDS
from ovms_py.repository.export.conversion import WEIGHT_FORMATS
from ovms_py.settings import ServerSettings

_USAGE = """ovms-py (run | serve | pull | ls | ps | stop | rm) ...    (`ovms-py help` explains these)
       ovms-py [MODE] (--source_model ORG/NAME | --model_path DIR | --config_path FILE) [FLAGS]"""
_DESCRIPTION = "Serves language models on OpenVINO, with reliable tool calls. A mode does something else instead."
_EXAMPLES = """\
examples:
  Pull a ready model and serve it at http://127.0.0.1:8000
    ovms-py --source_model OpenVINO/Qwen3-8B-int4-ov
  Serve a folder on a GPU to other machines, with a key
    ovms-py --model_path my-model --target_device GPU --rest_bind_address 0.0.0.0 --api_key_file key.txt
  Serve several models, and change the list while they run
    ovms-py --pull --source_model OpenVINO/Qwen3-8B-int4-ov
    ovms-py --add_to_config --config_path models --model_name OpenVINO/Qwen3-8B-int4-ov
    ovms-py --config_path models
  Answer an app that insists on its own model name
    ovms-py --source_model OpenVINO/Qwen3-8B-int4-ov --model_name qwen gpt-4o
  Prove this machine's CPU, GPU and NPU, and get the fastest flags
    ovms-py check
  See why a model's tool calls do or do not parse
    ovms-py --inspect_model --model_path my-model

environment:
  API_KEY                     the key, when there is no --api_key_file
  OVMS_MODEL_REPOSITORY_PATH  the default repository; its config.json is the default --config_path
  OVMS_AUDIO_MAX_FILE_SIZE_BYTES
                              the largest file to transcribe, in place of 1 GiB
  HF_TOKEN, HF_ENDPOINT       your token for the model hub, and another hub to pull from
  https_proxy                 the proxy through which to reach the hub
"""

_MODES = {
    "modes for models on disk": {
        "pull": "fetch --source_model and store the model flags in its graph.pbtxt",
        "configure": "store the model flags in the graph.pbtxt of --model_path",
        "list_models": "list the models in the repository",
        "update_model": "bring the stored --model_name up to date with its source, and keep its settings",
        "delete_model": "delete --model_name from the repository",
        "add_to_config": "add --model_name to --config_path",
        "remove_from_config": "take --model_name out of --config_path",
        "inspect_model": "show a model's parsers, tags and a rendered prompt, without loading its weights",
    },
    "modes for the server that runs at --rest_port": {
        "status": "show what is loaded, on which device, in how much memory, and its queue",
        "unload": "take --model_name out of memory until its next request",
    },
    "other modes": {
        "check": "try a model on each device, and recommend flags; also written `ovms-py check`",
        "list_devices": "show the devices that OpenVINO sees",
        "version": "show the versions of ovms-py and OpenVINO",
    },
}

# Launch lines written for OVMS may carry these. Each is accepted, and named in a warning.
WITHOUT_EFFECT = {
    "gRPC is not served; REST is on --rest_port": (
        "port grpc_bind_address grpc_workers grpc_max_threads grpc_memory_quota grpc_channel_arguments"
    ),
    "one event loop serves all connections": "rest_workers",
    "classic models and custom nodes are not served": (
        "batch_size shape layout mean scale color_format precision nireq stateful cpu_extension "
        "idle_sequence_cleanup low_latency_transformation max_sequence_number sequence_cleaner_poll_wait_minutes "
        "custom_node_resources_cleaner_interval_seconds trace_path"
    ),
}

# OVMS takes a value after some switches and none after others. Here every switch takes either.
SWITCH: dict[str, Any] = {"type": values.boolean, "nargs": "?", "const": True, "metavar": "BOOL"}
_PATH: dict[str, Any] = {"type": values.path, "metavar": "PATH"}
_LIST: dict[str, Any] = {"type": values.comma_list, "metavar": "LIST"}
_NAME: dict[str, Any] = {"type": values.name, "metavar": "NAME"}
_COUNT: dict[str, Any] = {"type": values.integer(1), "metavar": "N"}
_SECONDS: dict[str, Any] = {"type": values.seconds, "metavar": "S"}


def _choice(*choices: str) -> dict[str, Any]:
    return {"type": values.one_of(*choices), "metavar": "NAME"}


_TASKS = _choice(*reversed(KINDS), "image_generation")
GROUPS: dict[str, dict[str, tuple[dict[str, Any], str]]] = {
    "what to serve": {
        "source_model": (
            _NAME | {"metavar": "ORG/NAME"},
            "a model on the hub (ORG/NAME@REVISION pins it), its URL, or a PyTorch folder; pulled if need be",
        ),
        "model_path": (_PATH, "a model's folder, or a GGUF file"),
        "model_version_policy": (
            {"type": values.version_policy, "nargs": "?", "metavar": "JSON"},
            'which of the numbered folders in --model_path may be served, as {"specific": {"versions": [1]}}',
        ),
        "config_path": (_PATH, "a config.json that lists models, or its folder"),
        "model_name": (
            _NAME | {"nargs": "+"},
            "the name that clients use, and any aliases (default: ORG/NAME, or the folder's name)",
        ),
        "model_repository_path": (_PATH, "where pulled models are kept (default: models)"),
    },
    "pulling and listing": {
        "weight-format": (
            _choice(*WEIGHT_FORMATS),
            "for a model that must be converted: int8 (default; int4 for an NPU), int4, nf4, fp16, ...",
        ),
        "extra_quantization_params": (
            {"type": values.words, "metavar": "TEXT"},
            'passed to optimum-cli, such as "--sym --group-size 128"',
        ),
        "gguf_filename": (_NAME | {"metavar": "FILE"}, "the GGUF file to pull; of a split one, the first part"),
        "draft_source_model": (_NAME | {"metavar": "ORG/NAME"}, "a small model for speculative decoding"),
        "vocoder": (_NAME | {"metavar": "ORG/NAME"}, "for SpeechT5 (default: microsoft/speecht5_hifigan)"),
        "model_type": (_choice("kokoro", "speecht5"), "kokoro or speecht5, for text2speech (default: detected)"),
        "overwrite_models": (SWITCH, "pull again; your settings and files stay"),
        "trust_remote_code": (SWITCH, "let the model's own code run during conversion"),
        "details": (SWITCH, "have --list_models show kind, architecture, precision, size and revision"),
    },
    "model": {
        "task": (_TASKS, f"{', '.join(reversed(KINDS))} (default: inferred)"),
        "target_device": (
            _NAME | {"type": values.device},
            "CPU, GPU, GPU.1, NPU, AUTO, HETERO:GPU,CPU (default: an Intel GPU if one works, else CPU)",
        ),
        "max_context": (_COUNT | {"type": values.integer(0)}, "a cap on the context, in tokens (default: 0, none)"),
        "plugin_config": ({"type": values.properties, "metavar": "JSON"}, "OpenVINO properties"),
        "cache_dir": (_PATH, "for compiled models (default: /opt/cache if it exists, else your cache folder)"),
        "enable_device_check": (SWITCH, "compare a GPU or an NPU with the CPU at its first load (default: true)"),
    },
    "text generation": {
        "tool_parser": (_NAME, "how the model writes tool calls, or none (default: detected)"),
        "reasoning_parser": (_NAME, "how the model writes reasoning, or none (default: detected)"),
        "enable_tool_guided_generation": (SWITCH, "hold tool calls to their schemas"),
        "chat_template": (_PATH, "a Jinja template to use in place of the model's"),
        "text_only": (SWITCH, "leave out a vision-language model's image encoder, to save memory"),
        "max_tokens_limit": (_COUNT, "the longest reply; a larger max_tokens is lowered to it (default: none)"),
    },
    "tool calls, reasoning and runaway replies, for all models": {
        "tool_call_retries": (
            _COUNT | {"type": values.integer(0, limits.TOOL_CALL_RETRIES)},
            f"further tries after a call that breaks its schema (default: {ServerSettings.tool_call_retries})",
        ),
        "min_tool_call_probability": (
            {"type": values.probability, "metavar": "P"},
            f"answer in words if a call is less likely than this (default: {ServerSettings.min_tool_call_probability})",
        ),
        "thinking_budget_tokens": (
            _COUNT | {"type": values.integer(-1)},
            "close the reasoning after so many tokens (default: -1, never)",
        ),
        "chat_template_kwargs": (
            {"type": values.variables, "metavar": "JSON"},
            """default variables for the chat template, such as '{"enable_thinking": false}'""",
        ),
        "enable_loop_guard": (SWITCH, "end a reply that only repeats itself (default: true)"),
    },
    "memory and speed": {
        "cache_size": ({"type": values.gigabytes, "metavar": "GB"}, "KV cache (default: 0, sized from free memory)"),
        "pipeline_type": (
            _choice("AUTO", "LM_CB", "LM", "VLM_CB", "VLM", "OMNI"),
            "LM_CB or VLM_CB batches requests; LM or VLM, as on an NPU, takes one at a time (default: AUTO)",
        ),
        "max_num_seqs": (_COUNT, "sequences that run together (default: 256)"),
        "max_num_batched_tokens": (_COUNT, "tokens in one step (default: 256)"),
        "enable_prefix_caching": (SWITCH, "reuse the start that prompts share (default: true)"),
        "enable_draft_tokens": (SWITCH, "speculate with tokens from the request (default: true only on a CPU)"),
        "dynamic_split_fuse": (SWITCH, "spread a long prompt over several steps (default: true)"),
        "cache_interval_multiplier": (_COUNT, "OVMS's; it has no effect here"),
        "kv_cache_precision": (_NAME, "such as u8"),
        "max_prompt_len": (_COUNT, "the longest prompt on an NPU (default: 4096)"),
        "model_distribution_policy": (
            _choice("TENSOR_PARALLEL", "PIPELINE_PARALLEL"),
            "TENSOR_PARALLEL or PIPELINE_PARALLEL, over several sockets or devices",
        ),
    },
    "embeddings and rerank": {
        "pooling": (_choice("CLS", "LAST", "MEAN"), "CLS, LAST or MEAN (default: what the model was trained with)"),
        "normalize": (SWITCH, "scale each embedding to length 1 (default: true)"),
        "truncate": (SWITCH, "cut a text that is too long to embed, in place of refusing it"),
        "max_allowed_chunks": (_COUNT, "the most chunks of documents in one request to rerank (default: 10000)"),
        "num_streams": (_COUNT, "OpenVINO's NUM_STREAMS"),
    },
    "network and access": {
        "rest_port": ({"type": values.integer(0, 65535), "metavar": "PORT"}, "(default: 8000)"),
        "rest_bind_address": (_LIST, "addresses to listen on (default: 127.0.0.1)"),
        "api_key_file": (_PATH, "its first line is the key that clients must send"),
        "enable_model_management": (SWITCH, "under `serve`, let clients with the key pull and delete models"),
        "tls_certificate": (_PATH, "serve HTTPS with this certificate chain, in PEM format"),
        "tls_key": (_PATH, "its private key, unless that is in the same file"),
        "allowed_origins": (_LIST, "web origins that may call the server (default: none)"),
        "allowed_methods": (_LIST, "methods that they may use (default: *)"),
        "allowed_headers": (_LIST, "headers that they may send (default: *)"),
        "allow_credentials": (SWITCH, "let them send credentials"),
        "allowed_media_domains": (
            _LIST | {"type": values.hosts, "nargs": "?"},
            "hosts from which a request's images may be fetched, or all (default: none)",
        ),
        "allowed_local_media_path": (
            _PATH | {"nargs": "?"},
            "a folder whose images a request may name (default: none)",
        ),
    },
    "loading and unloading": {
        "load_on_demand": (SWITCH, "load each model at its first request"),
        "idle_unload_seconds": (_SECONDS, "unload a model that was idle this long (default: 0, never)"),
        "max_loaded_models": (
            _COUNT | {"type": values.integer(0)},
            "load on demand, and past this many unload the longest idle (default: 0, no limit)",
        ),
        "warm_prompts": (
            _PATH,
            "chat requests, in JSON or JSON lines, whose tools and instructions to read at each load",
        ),
        "file_system_poll_wait_seconds": (_SECONDS, "between looks for changed files; 0 never looks (default: 1)"),
    },
    "overload and faults": {
        "max_queue_size": (_COUNT | {"type": values.integer(0)}, "requests that may wait for a model (default: 256)"),
        "hang_seconds": (
            _SECONDS | {"type": values.positive_seconds},
            "restart a model stuck this long (default: 60)",
        ),
        "drain_seconds": (_SECONDS, "what running requests get to finish at shutdown (default: 30)"),
    },
    "logs, metrics and replies": {
        "log_level": (_choice(*LEVELS) | {"default": "INFO"}, "TRACE, DEBUG, INFO (default), WARNING or ERROR"),
        "json": (SWITCH, "have check print JSON for a bug report, with no user name or path in it"),
        "log_path": (_PATH, "a file that gets the log too"),
        "metrics_enable": (SWITCH, "serve Prometheus metrics at /metrics"),
        "metrics_list": (_LIST, "only these metrics"),
        "verbose_response": (SWITCH, "add the rendered prompt and the raw output to replies"),
        "stream_tool_arguments": (SWITCH, "stream a call's name first and its arguments in pieces, not in one delta"),
    },
}

# For hints: what our flags are called in vLLM, llama.cpp and Ollama, and advice where we have no such flag.
_ELSEWHERE = {
    "rest_bind_address": "host hostname bind listen address",
    "rest_port": "http_port",
    "source_model or --model_path": "m model",
    "source_model": "hf_repo hf_model model_id",
    "gguf_filename": "hf_file",
    "model_name": "a alias served_model_name",
    "model_repository_path": "download_dir models_dir",
    "max_context": "c ctx ctx_size context context_length context_size max_model_len max_seq_len n_ctx num_ctx",
    "target_device": "device dev gpu ngl gpu_layers n_gpu_layers main_gpu",
    "max_num_seqs": "np parallel max_running_requests",
    "max_num_batched_tokens": "b ub ubatch_size chunked_prefill_size",
    "cache_size": "gpu_memory_utilization kv_cache_memory_bytes mem_fraction_static",
    "kv_cache_precision": "ctk ctv cache_type_k cache_type_v kv_cache_dtype",
    "weight-format": "q quantization quantize dtype",
    "tool_parser": "tool_call_parser",
    "reasoning_parser": "reasoning_format",
    "chat_template": "chat_template_file",
    "chat_template_kwargs": "default_chat_template_kwargs enable_thinking think",
    "thinking_budget_tokens": "reasoning_budget",
    "max_tokens_limit": "n_predict predict num_predict",
    "draft_source_model": "md model_draft speculative_config speculative_model",
    "text_only": "no_mmproj language_model_only",
    "task": "embedding embeddings rerank reranking runner",
    "api_key_file": "api_key",
    "tls_certificate": "ssl_certfile ssl_cert_file certfile tls_cert cert",
    "tls_key": "ssl_keyfile ssl_key_file keyfile",
    "idle_unload_seconds": "keep_alive keepalive sleep_idle_seconds",
    "max_loaded_models": "models_max",
    "metrics_enable": "metrics enable_metrics",
    "log_path": "log_file",
    "log_level": "v verbose debug",
    "list_models": "list ls",
    "update_model": "update upgrade",
    "delete_model": "rm delete",
    "inspect_model": "show",
    "status": "ps",
    "unload": "stop",
}
_ADVICE = {
    "A LoRA adapter is merged into its base when it is pulled: give it as --source_model.": (
        "lora lora_modules lora_path lora_paths lora_scaled enable_lora"
    ),
    "Pin it in the name: --source_model ORG/NAME@REVISION.": "revision",
    "Leave it out: tool calls and the model's own template are always on.": "jinja enable_auto_tool_choice",
    "Set it in each request, or in the model's generation_config.json.": "temp temperature top_k top_p min_p",
    """Use --target_device CPU --plugin_config '{"INFERENCE_NUM_THREADS": 8}'.""": "t threads",
}
_HINTS = {word: f"Did you mean --{flag}?" for flag, words in _ELSEWHERE.items() for word in words.split()} | {
    word: advice for advice, words in _ADVICE.items() for word in words.split()
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"ovms-py: {message.removeprefix('argument ')}\n")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """A flag that is repeated takes its last value."""
    parser = _parser()
    arguments = ["--check" if (place, word) == (0, "check") else word for place, word in enumerate(arguments)]
    given, unknown = parser.parse_known_args(with_values_attached(arguments))
    if unknown:
        word = unknown[0].partition("=")[0]
        parser.error(f"{word} is not a flag. {hint(word)}")
    given.mode, *others = dict.fromkeys(given.modes or [None])
    if others:
        parser.error(f"--{others[0]}: not allowed with --{given.mode}")
    given.model_name, *given.aliases = given.model_name or [None]
    return given


def with_values_attached(arguments: Sequence[str]) -> list[str]:
    """The value of one flag looks like a flag, which argparse accepts only after an equals sign."""
    arguments = list(arguments)
    while "--extra_quantization_params" in arguments[:-1]:
        index = arguments.index("--extra_quantization_params")
        arguments[index : index + 2] = ["=".join(arguments[index : index + 2])]
    return arguments


def hint(word: str) -> str:
    name = word.lstrip("-").replace("-", "_").lower()
    if name in _HINTS:
        return _HINTS[name]
    known = list(itertools.chain(*_MODES.values(), *GROUPS.values()))
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
    close = close or [flag for flag in known if len(name) > 3 and name in flag]
    return f"Did you mean --{close[0]}?" if close else "--help lists the flags."


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="ovms-py",
        usage=_USAGE,
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        allow_abbrev=False,
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=30),
    )
    for title, modes in _MODES.items():
        group = parser.add_argument_group(title)
        for mode, text in modes.items():
            group.add_argument(f"--{mode}", dest="modes", action="append_const", const=mode, help=text)
    for title, flags in GROUPS.items():
        group = parser.add_argument_group(title)
        for name, (kind, text) in flags.items():
            group.add_argument(f"--{name}", help=text, **kind)
    for names in WITHOUT_EFFECT.values():
        for name in names.split():
            parser.add_argument(f"--{name}", nargs="?", const="", help=argparse.SUPPRESS)
    return parser
