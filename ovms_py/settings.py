"""What to serve and how, whether it came from flags, config.json or graph.pbtxt."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ovms_py.kinds import TEXT, Kind

NPU_PROMPT = 4096  # tokens, unless MAX_PROMPT_LEN is set. The time to compile grows with it
NPU_CACHING = "NPUW_LLM_ENABLE_PREFIX_CACHING"
_NPU_FIRST = re.compile(r"(\w+:(-[^,]*,)*)?NPU", re.IGNORECASE)


def is_npu(device: str | None) -> bool:
    """Whether it names an NPU, alone or as the first of a list such as AUTO:NPU,CPU."""
    return bool(_NPU_FIRST.match((device or "").replace(" ", "")))


def _streams_as_text(properties: Mapping[str, Any]) -> dict[str, Any]:
    """The GPU plugin refuses a number for NUM_STREAMS, which is how OVMS's export script stores it."""
    return {
        name: _streams_as_text(value) if isinstance(value, dict) else str(value) if name == "NUM_STREAMS" else value
        for name, value in properties.items()
    }


@dataclass(frozen=True)
class SchedulerSettings:
    """The two mappings hold the fields of OVMS's messages of the same name, with enum values as names."""

    max_num_seqs: int = 256
    max_num_batched_tokens: int = 256
    cache_size: float = 0  # in GB; 0 sizes the cache from the model and the free memory
    enable_prefix_caching: bool = True
    dynamic_split_fuse: bool = True
    cache_interval_multiplier: int | None = None
    cache_eviction_config: Mapping[str, Any] | None = None
    sparse_attention_config: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class DraftSettings:
    path: Path
    device: str | None = None
    eagle3_mode: bool = False
    scheduler: SchedulerSettings | None = None


@dataclass(frozen=True)
class ModelSettings:
    """`None` means automatic."""

    name: str
    path: Path  # a folder, or a GGUF file
    kind: Kind = TEXT
    device: str | None = None
    plugin_config: Mapping[str, Any] = field(default_factory=dict)  # also CACHE_DIR, MAX_PROMPT_LEN, prompt_lookup
    pipeline_type: Literal["AUTO", "LM", "LM_CB"] = "AUTO"
    scheduler: SchedulerSettings = field(default_factory=SchedulerSettings)
    draft: DraftSettings | None = None
    enable_draft_tokens: bool | None = None  # the server's own speculative decoding, which is on only for a CPU
    enable_device_check: bool = True  # compare a GPU or an NPU with the CPU at its first load
    repeats_checks: bool = False  # whatever the checks at an earlier load found
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    enable_tool_guided_generation: bool | None = None
    chat_template: Path | None = None
    text_only: bool = False  # leave a vision-language model's image encoder out
    max_context: int | None = None
    max_tokens_limit: int | None = None
    best_of_limit: int = 20
    pooling: Literal["CLS", "LAST", "MEAN"] | None = None  # in place of the model's own
    normalize: bool = True
    truncate: bool = False
    max_allowed_chunks: int = 10_000  # in one request to rerank
    voices: Mapping[str, Path] = field(default_factory=dict)  # by name, beside those in the model's voices/
    speed_min: float = 0.25  # what a request for speech may ask for
    speed_max: float = 4.0

    @property
    def paths(self) -> list[Path]:
        return [self.path, *([self.draft.path] if self.draft else [])]

    def properties_for(self, device: str) -> dict[str, Any]:
        """`plugin_config`, with what is nested under this device lifted to the top, where GenAI looks for it."""
        chosen = dict(self.plugin_config)
        nested = dict(chosen.pop("DEVICE_PROPERTIES", {}))
        if is_npu(device):  # a machine has one, whatever it is called
            nested = {"NPU" if is_npu(name) else name: value for name, value in nested.items()}
            device = "NPU"
        chosen |= nested.pop(device, None) or nested.pop(device.partition(".")[0], {})
        return _streams_as_text(chosen | ({"DEVICE_PROPERTIES": nested} if nested else {}))

    def asks_for_batching(self, device: str) -> bool:
        return self.pipeline_type == "LM_CB" if is_npu(device) else self.pipeline_type != "LM"

    def longest_prompt(self, device: str, *, batches: bool) -> int | None:
        """In tokens, if the back end has a limit of its own."""
        if batches:
            return None if self.scheduler.dynamic_split_fuse else self.scheduler.max_num_batched_tokens
        return int(self.properties_for(device).get("MAX_PROMPT_LEN", NPU_PROMPT * is_npu(device))) or None


@dataclass(frozen=True)
class Catalog:
    """The models to serve, and the listed ones that cannot be served, each with the reason."""

    models: Sequence[ModelSettings]
    refused: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ServerSettings:
    addresses: Sequence[str] = ("127.0.0.1",)
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    tls_certificate: Path | None = None
    tls_key: Path | None = None  # unless it is in the certificate's file
    allowed_origins: Sequence[str] = ()
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False
    allowed_media_domains: Sequence[str] = ()  # hosts from which a request's images may be fetched, or "all"
    allowed_local_media_path: Path | None = None
    max_audio_bytes: int = 2**30  # of a file to transcribe
    metrics_enable: bool = False
    metrics_list: Sequence[str] = ()  # empty means all
    verbose_response: bool = False
    enable_loop_guard: bool = True  # end a reply that only repeats itself
    # A request may say otherwise to these five.
    stream_tool_arguments: bool = False
    tool_call_retries: int = 2  # after a call that breaks its tool's schema
    min_tool_call_probability: float = 0  # of a call's opening tag, under tool_choice auto
    thinking_budget_tokens: int = -1  # -1 is no budget
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    config_path: Path | None = None
    # Under `ovms-py serve`, the folder whose models are all served. They take turns in memory if they do not all fit.
    repository: Path | None = None
    enable_model_management: bool = False  # clients with the key may pull and delete, as all may on loopback
    poll_seconds: float = 1  # between looks at config_path or the repository; 0 never looks
    load_on_demand: bool = False
    idle_unload_seconds: float = 0  # 0 never unloads
    max_loaded_models: int = 0  # 0 is no limit; any other needs load_on_demand
    warm_prompts: Path | None = None  # a file of chat requests, which each model reads once it has loaded
    max_queue_size: int = 256  # requests that may wait, for each model
    hang_seconds: float = 60  # a worker that is silent and idle for this long is restarted
    drain_seconds: float = 30  # what SIGTERM leaves running requests

    @property
    def has_one_model(self) -> bool:
        """Then the server has no use without it. With a list of models, one that fails does not stop the others."""
        return not (self.config_path or self.repository)

    def url(self, address: str, port: int) -> str:
        """Where this machine reaches a server that listens on `address`."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.strip("[]"), address.strip("[]"))
        return f"{'https' if self.tls_certificate else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
