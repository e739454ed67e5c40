"""How a model is to be loaded, as `planning/` has decided. The back ends read it."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import openvino_genai

from ovms_py.engine.genai import configs, devices
from ovms_py.engine.genai.guards import at_admission
from ovms_py.engine.genai.guards.at_load import BatchingSetup, Decision
from ovms_py.engine.genai.kv_cache import KvCache
from ovms_py.engine.genai.npu import NpuPlan
from ovms_py.engine.genai.rewrites.store import Rewrite, RewriteStore
from ovms_py.engine.genai.vision import encoder_hook
from ovms_py.engine.genai.vision import graphs as vision_graphs
from ovms_py.engine.genai.vision.embeddings import EmbeddingInput
from ovms_py.engine.genai.vision.inputs import IdInput
from ovms_py.engine.genai.vision.sheets import SheetInput
from ovms_py.engine.genai.vision.token_ids import DigitInput
from ovms_py.engine.protocol import Limits, Load
from ovms_py.model_files.folder import ModelFolder
from ovms_py.settings import SchedulerSettings

PULL_AGAIN = "A new export may mend that: pull it again with --overwrite_models"


@dataclass(frozen=True)
class Draft:
    """A draft model."""

    folder: ModelFolder
    device: str
    is_eagle3: bool
    scheduler: SchedulerSettings | None  # None shares the model's, and its KV cache
    kv_cache: KvCache | None
    rewrites: tuple[Rewrite, ...] = ()


@dataclass(frozen=True)
class BatchingPlan:
    setup: BatchingSetup
    engine_scheduler: SchedulerSettings  # what the engine is told, given that admission sizes its steps
    kv_cache: KvCache
    guards: tuple[type[at_admission.Guard], ...]
    max_decode_tokens: int  # in decoding tokens
    proposes_drafts: bool  # whether the server's own speculative decoding is on
    uses_negative_ids: bool  # for salts, and to hide draft tokens
    has_hook: bool = False  # on the logits
    narrow_scales: bool = False  # which that hook applies


@dataclass(frozen=True)
class LoadPlan:
    load: Load
    device: str
    properties: Mapping[str, Any]  # OpenVINO's
    limits: Limits
    decisions: tuple[Decision, ...]
    prompt_form: vision_graphs.PromptForm = "ids"
    rewrites: tuple[Rewrite, ...] = ()  # each is applied to the result of the one before
    draft: Draft | None = None
    batching: BatchingPlan | None = None
    npu: NpuPlan | None = None
    parallel_properties: Mapping[str, Any] = field(default_factory=dict)  # added for Whisper's further pipelines

    def graph_folder(self, *further: Rewrite) -> Path:
        """What the engine is to load: the model, or its rewritten copy, which this makes if need be."""
        return rewrite_store(self.load, self.device).provide([*self.rewrites, *further])

    def key(self) -> str:
        """Changes with all that could change what is compiled or computed: weights, settings, engine and driver."""
        properties = {name: value for name, value in self.properties.items() if name != "CACHE_DIR"}
        facts: list[object] = [openvino_genai.get_version(), self.load.folder.digest, self.device, properties]
        facts += [devices.identity(self.device), [(rewrite.name, rewrite.version) for rewrite in self.rewrites]]
        facts += [self.limits.speculation, self.draft and self.draft.folder.digest]
        if self.batching:
            facts += [asdict(self.batching.engine_scheduler), self.batching.proposes_drafts]
            facts += ["narrow scales"] if self.batching.narrow_scales else []
        elif not self.load.settings.kind.writes_text:
            facts.append(self.load.context_length)  # an NPU compiles for one length
        return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()[:24]

    def prompt_input(self) -> IdInput:
        if self.prompt_form == "embeddings":
            return EmbeddingInput(self.load.folder, self.device, self.properties)
        if self.prompt_form == "sheets":
            return SheetInput(self.load.folder, self.device, self.properties)
        if encoder_hook.REWRITE in self.rewrites:
            return encoder_hook.KeptImagesInput(self.load.folder, self.properties)
        return DigitInput(self.load.folder) if self.prompt_form == "digits" else IdInput()

    def pipeline_options(self, extensions: Sequence[object] = ()) -> dict[str, Any]:
        """The properties, and with them the graphs' Python operations and the engine's own speculative decoding."""
        if encoder_hook.REWRITE in self.rewrites:
            extensions = [*extensions, encoder_hook.extension()]
        options = {**self.properties, **({"extensions": list(extensions)} if extensions else {})}
        if draft := self.draft:
            path = rewrite_store(replace(self.load, folder=draft.folder), self.device).provide(draft.rewrites)
            model = configs.draft_model(path, draft.device, draft.scheduler, draft.kv_cache, draft.is_eagle3)
            return options | {"draft_model": model}
        return options | ({"prompt_lookup": True} if self.limits.speculation else {})


def rewrite_store(load: Load, device: str) -> RewriteStore:
    return RewriteStore(load.folder, load.settings.properties_for(device).get("CACHE_DIR"))
