"""Makes the load plan of a model that writes text."""

from dataclasses import dataclass, replace

from ovms_py.engine.genai import configs, devices, kv_cache, vocabulary
from ovms_py.engine.genai.batching.negative_ids import SALTED_TOKENS
from ovms_py.engine.genai.guards import at_admission, at_load
from ovms_py.engine.genai.guards.at_load import BatchingSetup, Decision, first_that_applies
from ovms_py.engine.genai.kv_cache import KvCache
from ovms_py.engine.genai.load_plan import PULL_AGAIN, BatchingPlan, Draft, LoadPlan, rewrite_store
from ovms_py.engine.genai.npu import NpuPlan, plan_npu
from ovms_py.engine.genai.planning.base import BasePlanner
from ovms_py.engine.genai.planning.restrictions import restricted
from ovms_py.engine.genai.rewrites import int8_activations, logits_hook
from ovms_py.engine.genai.rewrites.store import Rewrite
from ovms_py.engine.genai.speculation.proposer import LONGEST_DRAFT
from ovms_py.engine.genai.vision import encoder_hook
from ovms_py.engine.genai.vision import graphs as vision_graphs
from ovms_py.engine.protocol import Limits, Load, Speculation
from ovms_py.errors import SetupError
from ovms_py.kinds import describes_eagle3
from ovms_py.model_files.folder import ModelFolder
from ovms_py.settings import is_npu

_LEAST_SHARED_BYTES = 500_000_000  # of weights; a smaller model's threads lose more by sharing out work than they gain
_VOCABULARY = Rewrite(
    "vocabulary", 1, "the export lacks OpenVINO's tokenizer", vocabulary.graphs_of, copies_weights=False
)


@dataclass(frozen=True)
class Findings:
    """What trying an earlier plan has shown."""

    batching_fault: str | None = None
    misreads_negative_ids: bool = False
    hook_fault: str | None = None


def _refuse_foreign_eagle3(model: ModelFolder, draft: ModelFolder) -> None:
    """It reads the model's hidden states and embeddings, and the engine would fail on their shapes, or crash."""
    sizes = {"hidden_size": draft.config.get("target_hidden_size"), "vocab_size": None}
    for key, target in sizes.items():
        own, wanted = model.text_config.get(key), target or draft.config.get(key)
        if own and wanted and own != wanted:
            raise SetupError(
                f"{draft.path} is an EAGLE3 draft for a model whose {key} is {wanted}, and this one's is {own}. "
                "Choose the draft that was trained for this model."
            )


def _why_no_prompt_scores(plan: BatchingPlan) -> str | None:
    scheduler = plan.setup.scheduler
    if plan.setup.takes_images:
        return "that needs --text_only"
    if scheduler.enable_prefix_caching and not plan.uses_negative_ids:
        return "its prefix cache cannot be bypassed. Serve it with --enable_prefix_caching false"
    if scheduler.enable_prefix_caching and scheduler.max_num_batched_tokens < SALTED_TOKENS:
        return f"--max_num_batched_tokens is below {SALTED_TOKENS}"
    return None


def _is_x86_without_amx() -> bool:
    """Other CPUs have other kernels for grouped weights, and none of those is known to take 16-bit scales."""
    return devices.cpu_integers() not in (devices.Integers.AMX, devices.Integers.OTHER)


class LanguagePlanner(BasePlanner):
    def __init__(self, load: Load, findings: Findings) -> None:
        super().__init__(load)
        self._findings = findings
        self._draft_settings = load.settings.draft  # until the plan drops it
        self._takes_images = not load.settings.text_only and load.folder.vision is not None

    def plan(self) -> LoadPlan:
        lookup = self._properties.pop("prompt_lookup", None)
        wants_hook = str(self._properties.pop("logits_hook", True)).lower() != "false"
        setup = self._setup("draft" if self._settings.draft else "lookup" if str(lookup).lower() == "true" else None)
        if not is_npu(self._device):
            for npu_property in ("MAX_PROMPT_LEN", "MIN_RESPONSE_LEN"):
                self._properties.pop(npu_property, None)
        batches, setup = self._choose_backend(setup)
        setup = self._guarded(setup) if batches else setup
        self._decisions += setup.decisions
        self._draft_settings = self._settings.draft if setup.speculation == "draft" else None
        prompt_form, rewrites = self._choose_graph(batches)
        if self._makes_tokenizers():
            rewrites.insert(0, _VOCABULARY)
            self._choose("Tokenizer", f"a copy, {_VOCABULARY.name}", _VOCABULARY.purpose)
        self._choose_arithmetic(rewrites)
        batching = self._batching(setup, prompt_form, is_overridden=lookup is not None) if batches else None
        why_no_hook = self._choose_hook(batching, is_wanted=wants_hook)
        batching = batching and replace(batching, has_hook=not why_no_hook)
        if batching and batching.has_hook and self._folder.graph.group_sizes and _is_x86_without_amx():
            batching = replace(batching, narrow_scales=True)
            self._choose("Scales", "in memory once", "the hook on the logits can mark them so")
        npu = self._npu(setup.speculation) if is_npu(self._device) and not batches else None
        limits = replace(
            self._batching_limits(batching) if batching else self._stateful_limits(npu, setup.speculation),
            vocabulary_size=self._folder.text_config.get("vocab_size"),
            gpu_bytes=devices.discrete_memory(self._device),
            speculation=setup.speculation,
        )
        draft = self._draft(batching) if self._draft_settings else None
        return LoadPlan(
            self._load,
            self._device,
            self._properties,
            restricted(
                limits,
                self._draft_settings,
                caches_prefixes=setup.scheduler.enable_prefix_caching if batching else self._stateful_caches_prefixes(),
                has_negative_ids=bool(batching and batching.uses_negative_ids),
                why_no_hook=why_no_hook,
                why_no_prompt_scores=_why_no_prompt_scores(batching) if batching else None,
            ),
            tuple(self._decisions),
            prompt_form,
            tuple(rewrites),
            draft,
            batching,
            npu,
        )

    def _setup(self, speculation: Speculation) -> BatchingSetup:
        draft = self._load.draft
        if draft:
            draft.check(needs_detokenizer=False)
            if describes_eagle3(draft.config):
                _refuse_foreign_eagle3(self._folder, draft)
        setup = BatchingSetup(
            self._settings.scheduler,
            speculation,
            is_hybrid=self._folder.graph.is_hybrid,
            has_hybrid_draft=bool(draft and draft.graph.is_hybrid),
            has_eagle3_draft=bool(self._settings.draft and self._settings.draft.eagle3_mode),
            takes_images=self._takes_images,
        )
        return setup.without_speculation("that needs --text_only") if self._takes_images else setup

    def _choose_backend(self, setup: BatchingSetup) -> tuple[bool, BatchingSetup]:
        """Whether it batches."""
        is_asked_for, fault = self._settings.asks_for_batching(self._device), self._findings.batching_fault
        if self._folder.graph.ignores_positions:  # with RoPE in few layers, the check at load can miss this
            fault = f"its graph ignores position_ids, which batching needs. {PULL_AGAIN}"
        if not self._folder.graph.has_fused_attention:
            fault = "it has no attention of a kind that the engine can batch"
        if not is_asked_for and is_npu(self._device):
            self._choose("Back end", "stateful", "an NPU needs it")
        elif not is_asked_for and not setup.speculation:
            self._choose("Back end", "stateful", "--pipeline_type asks for it")
        elif fault:
            self._choose("Back end", "stateful, one request at a time", fault, overrules_user=True)
            setup = setup.without_speculation("that needs batching")
        elif not is_asked_for:
            reason = "to speculate, the stateful pipeline would batch behind the scenes, without the guards"
            self._choose("Back end", "batching, one request at a time", reason)
            return True, replace(setup, scheduler=replace(setup.scheduler, max_num_seqs=1))
        else:
            self._choose("Back end", "batching", "it is the default, unless the check at load finds it wrong")
            return True, setup
        return False, setup

    def _guarded(self, setup: BatchingSetup) -> BatchingSetup:
        if setup.is_hybrid:
            decision = Decision("Eviction", "without cache eviction", "recurrent layers lack it", overrules_user=True)
            setup = setup.with_scheduler(decision, cache_eviction_config=None)
        defaults = self._folder.generation_config
        penalises = defaults.get("repetition_penalty") not in (None, 1)
        if setup.has_eagle3_draft and (
            penalises or defaults.get("frequency_penalty") or defaults.get("presence_penalty")
        ):
            setup = setup.without_speculation("its generation_config.json sets a penalty, which EAGLE3 cannot take")
        if setup.scheduler.enable_prefix_caching and setup.scheduler.cache_eviction_config is None:
            if self._findings.misreads_negative_ids:
                setup = setup.without_speculation("its draft tokens could not be kept out of the prefix cache")
            # Nearly every reply would go one token at a time (see HideDraftTokens), which is slower than no drafts.
            if penalises:
                reason = (
                    "its generation_config.json sets a repetition penalty, which needs --enable_prefix_caching false"
                )
                setup = setup.without_speculation(reason)
        for guard in at_load.LOAD_GUARDS:
            setup = guard(setup)
        return setup

    def _choose_graph(self, batches: bool) -> tuple[vision_graphs.PromptForm, list[Rewrite]]:
        if reason := self._folder.why_converted:  # once that is done, the plan is for its conversion
            self._choose("Graph", "a converted copy, which the first load makes", f"the file has {reason}")
        if not self._folder.is_vision_export:
            return "ids", []
        form, rewrite = vision_graphs.choose(self._folder, takes_images=self._takes_images, batches=batches)
        self._choose("Graph", f"a copy, {rewrite.name}", rewrite.purpose)
        if form != "digits":
            return form, [rewrite]
        if obstacle := encoder_hook.obstacle(self._folder, self._device, self._properties):
            self._choose("Images", "encoded again at each turn", obstacle)
            return form, [rewrite]
        self._choose("Images", f"a copy, {encoder_hook.REWRITE.name}", encoder_hook.REWRITE.purpose)
        return form, [rewrite, encoder_hook.REWRITE]

    def _makes_tokenizers(self) -> bool:
        """If for one of a model and its draft, then for both: the engine compares them."""
        draft = self._load.draft if self._draft_settings and not self._draft_settings.eagle3_mode else None
        return any(folder.lacks_openvino_tokenizer for folder in filter(None, (self._folder, draft)))

    def _choose_arithmetic(self, rewrites: list[Rewrite]) -> None:
        if self._device != "CPU":
            return
        integers, draft = devices.cpu_integers(), self._draft_settings
        if integers is devices.Integers.VNNI:
            self._choose_8_bit_activations()
            # A draft model gets the same properties, and only the CPU knows this one.
            suits = self._folder.weights_bytes >= _LEAST_SHARED_BYTES and (not draft or draft.device in (None, "CPU"))
            if suits and "TBB_PARTITIONER" not in self._properties:
                self._properties["TBB_PARTITIONER"] = "AUTO"
                self._choose("Threads", "TBB_PARTITIONER AUTO", "otherwise all threads wait for the slowest")
        # An EAGLE3 draft finds its inputs by the shape of the graph.
        elif (rewrite := int8_activations.REWRITES.get(integers)) and not (draft and draft.eagle3_mode):
            store = rewrite_store(self._load, self._device)
            is_wanted = int8_activations.is_wanted(self._folder, self._properties)
            if is_wanted and (store.has([*rewrites, rewrite]) or int8_activations.suits_folder(self._folder)):
                rewrites.append(rewrite)
                self._choose("Arithmetic", f"a copy, {rewrite.name}", rewrite.purpose)

    def _batching(self, setup: BatchingSetup, prompt_form: str, *, is_overridden: bool) -> BatchingPlan:
        scheduler, draft = setup.scheduler, self._draft_settings
        if not (draft and draft.device):  # a draft model gets the same properties, and only AUTO knows these
            self._properties = devices.without_fallback(self._device) | self._properties
        cache = kv_cache.size_for(self._load, scheduler, self._device, with_draft=bool(draft))
        self._choose("KV cache", f"{cache.blocks * cache.block_tokens} tokens", cache.bound)
        obstacle = self._why_no_growth(setup, cache, prompt_form)
        cache = replace(cache, grows=not obstacle)
        growth = "all of the KV cache, once it is full" if obstacle else "only as much of the KV cache as is reused"
        self._choose("Memory", growth, obstacle or "it is the default")
        guards = tuple(guard for guard in at_admission.ADMISSION_GUARDS if guard.applies(setup))
        if guards:
            self._choose("Guards", ", ".join(guard.__name__ for guard in guards), "the engine has known faults")
        obstacle = self._why_no_proposals(setup, cache, is_overridden)
        is_asked_for = bool(self._settings.enable_draft_tokens)
        self._choose(
            "Speculation",
            f"{'without' if obstacle else 'with'} draft tokens from the request",
            obstacle or ("--enable_draft_tokens asks for them" if is_asked_for else "it is the default"),
            overrules_user=is_asked_for and bool(obstacle),
        )
        return BatchingPlan(
            setup,
            replace(scheduler, **dict(setup.engine_overrides)),
            cache,
            guards,
            max_decode_tokens=min(scheduler.max_num_batched_tokens, cache.states or scheduler.max_num_batched_tokens),
            proposes_drafts=not obstacle,
            # Given digits, the engine looks the ids up itself, and its cache sees only their embeddings.
            uses_negative_ids=scheduler.enable_prefix_caching
            and prompt_form != "digits"
            and not self._findings.misreads_negative_ids,
        )

    def _why_no_growth(self, setup: BatchingSetup, cache: KvCache, prompt_form: str) -> str | None:
        obstacles = {
            "--cache_size is set": setup.scheduler.cache_size,
            "only a CPU's cache grows": self._device != "CPU",
            "the engine cannot grow the recurrent states apart from it": setup.is_hybrid,
            "a draft model or prompt_lookup is set": setup.speculation,
            "growing it needs --text_only": prompt_form != "ids",
            "cache eviction needs a fixed size": setup.scheduler.cache_eviction_config is not None,
            "the engine miscounts the bytes when it grows a cache of under 8 bits": cache.has_narrow_values,
        }
        return first_that_applies(obstacles)

    def _why_no_proposals(self, setup: BatchingSetup, cache: KvCache, is_overridden: bool) -> str | None:
        scheduler, wanted = setup.scheduler, self._settings.enable_draft_tokens
        obstacles = {
            "--enable_draft_tokens is false": wanted is False,
            "a draft model or prompt_lookup is set": is_overridden or self._settings.draft,
            "on a GPU they need --enable_draft_tokens": self._device != "CPU" and not wanted,
            "they need prefix caching": not scheduler.enable_prefix_caching,
            "a recurrent state cannot take back a rejected token": setup.is_hybrid,
            "they need --text_only": setup.takes_images,
            "a step is too small for them": scheduler.max_num_batched_tokens <= cache.block_tokens + LONGEST_DRAFT,
            "sparse attention would take them for a prompt": scheduler.sparse_attention_config is not None,
        }
        return first_that_applies(obstacles)

    def _choose_hook(self, batching: BatchingPlan | None, *, is_wanted: bool) -> str | None:
        """Gives the reason if there is none."""
        obstacle = self._why_no_hook(batching) if is_wanted else "--plugin_config sets logits_hook to false"
        self._choose(
            "Logits",
            f"{'without' if obstacle else 'with'} top_logprobs, logit_bias and a prompt's logprobs",
            obstacle or "the hook on the logits can run here",
            overrules_user=bool(obstacle) and obstacle == self._findings.hook_fault,
        )
        return obstacle

    def _why_no_hook(self, batching: BatchingPlan | None) -> str | None:
        if self._device != "CPU":
            return "only --target_device CPU shows them"
        if not batching:
            return "it runs stateful, without continuous batching"
        scheduler = batching.setup.scheduler
        obstacles = {
            "it is a GGUF file, whose graph the engine builds itself": (
                self._folder.is_gguf and not self._folder.why_converted
            ),
            "a draft model or prompt_lookup is set": batching.setup.speculation,
            "cache eviction hides each token's position": scheduler.cache_eviction_config is not None,
            "sparse attention hides each token's position": scheduler.sparse_attention_config is not None,
        }
        if obstacle := first_that_applies(obstacles) or self._findings.hook_fault:
            return obstacle
        of_model = self._properties.get("MODEL_PROPERTIES", {}).get("language_model", {})
        if not logits_hook.runs_in_callers_thread(configs.plugin_properties(self._properties | of_model)):
            return "--plugin_config asks for more than one stream"
        return None

    def _draft(self, batching: BatchingPlan | None) -> Draft:
        given, folder = self._draft_settings, self._load.draft
        assert given and folder
        device, scheduler, cache = devices.choose(given.device or self._device), given.scheduler, None
        if scheduler and batching:  # the guards hold for both models
            caches = batching.setup.scheduler.enable_prefix_caching
            splits = caches or scheduler.dynamic_split_fuse
            scheduler = replace(scheduler, enable_prefix_caching=caches, dynamic_split_fuse=splits)
            scheduler = replace(scheduler, **dict(batching.setup.engine_overrides))
        if scheduler and scheduler.cache_size:
            alone = Load(self._settings, folder, None, None, self._load.memory)
            cache = kv_cache.size_for(alone, scheduler, device, with_draft=False)
        self._choose("Speculative decoding", f"{folder.path} on {device}", "a draft model is set")
        rewrites = (_VOCABULARY,) if self._makes_tokenizers() and not given.eagle3_mode else ()
        return Draft(folder, device, given.eagle3_mode, scheduler, cache, rewrites)

    def _batching_limits(self, plan: BatchingPlan) -> Limits:
        scheduler, cache = plan.setup.scheduler, plan.kv_cache
        return Limits(
            self._device,
            "batching",
            max_running=min(scheduler.max_num_seqs, cache.states or scheduler.max_num_seqs),
            max_beams=plan.max_decode_tokens,
            cache_tokens=cache.blocks * cache.block_tokens,
            cache_bytes=cache.total_bytes,
            cache_grows=cache.grows,
            block_tokens=cache.block_tokens,
            caches_prefixes=scheduler.enable_prefix_caching,
            max_kv_per_reply=(scheduler.cache_eviction_config or {}).get("max_cache_size"),
            max_prompt=self._settings.longest_prompt(self._device, batches=True),
            max_prompt_flag="--max_num_batched_tokens",
        )

    def _npu(self, speculation: Speculation) -> NpuPlan:
        plan = plan_npu(self._load, self._properties, takes_images=self._takes_images, speculates=bool(speculation))
        self._properties = dict(plan.properties)
        self._decisions += plan.decisions
        return plan

    def _stateful_limits(self, npu: NpuPlan | None, speculation: Speculation) -> Limits:
        limits = Limits(self._device, "stateful", max_prompt_flag="--max_prompt_len")
        if npu:
            return replace(limits, max_prompt=npu.max_prompt, max_total=npu.max_total, cache_bytes=npu.kv_bytes)
        if not speculation:
            self._properties.setdefault("ATTENTION_BACKEND", "SDPA")  # or LLMPipeline batches behind the scenes
        return replace(limits, max_prompt=self._settings.longest_prompt(self._device, batches=False))

    def _stateful_caches_prefixes(self) -> bool:
        """With no regard for salts. Otherwise the pipeline forgets each request when it ends, or is an NPU's."""
        return self._properties.get("ATTENTION_BACKEND", "SDPA") != "SDPA" and not is_npu(self._device)
