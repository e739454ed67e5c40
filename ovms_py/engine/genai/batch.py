"""A continuous-batching pipeline and the jobs in it."""

import itertools
import math
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace

from openvino_genai import ContinuousBatchingPipeline
from openvino_genai.py_openvino_genai import GenerationHandle

from ovms_py.engine.genai import cache, certainty, configs, devices, safe_settings, tuning, vision
from ovms_py.engine.genai.blank_model import CompiledGrammars
from ovms_py.engine.genai.cache_layout import CPU_BLOCK
from ovms_py.engine.genai.guessing import Guessing
from ovms_py.engine.genai.intake import Intake
from ovms_py.engine.genai.ledger import Ledger
from ovms_py.engine.genai.model_files import model_shape
from ovms_py.engine.genai.negative_ids import NegativeIds
from ovms_py.engine.genai.restrictions import restricted, under_prefix_cache
from ovms_py.engine.genai.running import Running
from ovms_py.engine.link import cause
from ovms_py.engine.protocol import Failure, Generate, Limits, Sampling, Tokens
from ovms_py.settings import ModelSettings

_ALIAS_TRIAL = (101, 102, 103)


class Batch:
    def __init__(self, model: ModelSettings, device: str, context_length: int | None) -> None:
        """`model` has been through safe_settings.for_batching."""
        asked, properties = model.scheduler, tuning.properties(model, device)
        size = cache.size_cache(model, device, context_length)
        told = safe_settings.under_intake(model, is_hybrid=size.states is not None)
        scheduler = configs.scheduler_config(told.scheduler)
        scheduler.num_kv_blocks = 0 if scheduler.cache_size else size.blocks
        scheduler.num_linear_attention_blocks = size.states or 0
        if not (model.draft and model.draft.device):  # a draft gets the same properties, and only AUTO knows these
            properties = devices.without_fallback(device) | properties
        self._speculation = configs.add_speculation(properties, told.draft, device)
        self.pipeline = ContinuousBatchingPipeline(tuning.model_path(model, device), scheduler, device, properties)

        self._feed = vision.feed(model, device, properties, stateful=False)
        tokenizer, vocabulary_size = self.pipeline.get_tokenizer(), model_shape(model.path).get("vocab_size")
        self.hides_replies = bool(self._speculation and asked.enable_prefix_caching)
        # Pieces end on an edge of the blocks of whichever device AUTO picks.
        ledger = Ledger(max(size.block_tokens, CPU_BLOCK))
        self._intake = Intake(
            asked.max_num_batched_tokens,
            ledger if asked.enable_prefix_caching else None,
            size.states,
            NegativeIds(vocabulary_size or max(tokenizer.get_vocab().values()) + 1),
            hides_replies=self.hides_replies,
        )
        self._grammars = CompiledGrammars(tokenizer)
        self._unready: dict[int, Generate] = {}
        self._running: list[Running] = []
        self._refused: list[tuple[int, Failure]] = []
        self._request_ids = itertools.count()
        self._may_guess = safe_settings.may_guess(model, device, is_hybrid=size.states is not None)
        self._guessing: Guessing | None = None

        self.complete([configs.TRIAL])
        # The engine tells only the share of its cache in use, so see what share the trial's one block was.
        ledger.capacity = scheduler.num_kv_blocks or round(100 / float(self.pipeline.get_metrics().max_cache_usage))
        limits = Limits(
            device,
            "batching",
            vocabulary_size=vocabulary_size,
            max_running=min(asked.max_num_seqs, size.states or asked.max_num_seqs),
            max_beams=min(asked.max_num_batched_tokens, size.states or asked.max_num_batched_tokens),
            cache_tokens=ledger.capacity * size.block_tokens,
            cache_bytes=size.total_bytes,
            kept_tokens=scheduler.cache_eviction_config.get_max_cache_size() if scheduler.use_cache_eviction else None,
            max_prompt=None if asked.dynamic_split_fuse else asked.max_num_batched_tokens,
            max_prompt_flag="--max_num_batched_tokens",
            speculation=self._speculation,
        )
        self.limits = restricted(limits, model.draft)
        self.reads_negative_ids = False
        if asked.enable_prefix_caching:
            self.reads_negative_ids = self._feed.hashes_signs and self._negative_ids_agree()
            self.limits = under_prefix_cache(self.limits, takes_salts=self.reads_negative_ids)

    @property
    def has_jobs(self) -> bool:
        return bool(self._running or self._intake.waiting or self._unready)

    @property
    def is_steady(self) -> bool:
        """Whether another step may follow without a `read`, as no job is starting or ending."""
        is_changing = self._intake.waiting or self._refused or not self._running
        return not is_changing and all(running.is_mid_reply for running in self._running)

    @property
    def cache_use(self) -> float:
        return float(self.pipeline.get_metrics().cache_usage) / 100 if self.has_jobs else 0.0

    def start(self, job: int, task: Generate) -> None:
        if self._feed.is_ready(task):
            self._intake.accept(job, task, configs.step_width(task, self._speculation))
        else:
            self._unready[job] = task

    def cancel(self, job: int) -> None:
        self._unready.pop(job, None)
        self._intake.waiting.pop(job, None)
        for running in self._running:
            running.is_abandoned |= running.run.job == job

    def step(self) -> None:
        for job in list(self._unready):
            is_idle = not (self._running or self._intake.waiting)
            self.start(job, self._feed.advance(self._unready.pop(job), may_wait=is_idle))
        # A cancelled job holds its cache for one more step, so new jobs sit that step out.
        if not self._drop_abandoned():
            self._admit()
        if guessing := self._lone_guessing():
            guessing.step()
        elif self.pipeline.has_non_finished_requests():
            started = time.perf_counter()
            self.pipeline.step()
            self._intake.time_step(time.perf_counter() - started)
        for running in self._running:
            running.run.blind_steps -= 1

    def read(self) -> list[tuple[int, Tokens | Failure]]:
        outputs: list[tuple[int, Tokens | Failure]] = [*self._refused]
        self._refused.clear()
        for running in self._running:
            run = running.run
            outputs += [(run.job, output) for output in running.read() if not running.is_abandoned]
            if running.ended or not (run.is_reading or running.is_recorded):
                self._intake.record(run, has_left=running.ended)
                running.is_recorded = True
            if running.ended and not running.is_abandoned and (rest := running.rest):
                self.start(run.job, rest)
        self._running = [running for running in self._running if not running.ended]
        for job, output in outputs:
            if isinstance(output, Failure):
                self.cancel(job)
        return outputs

    def complete(self, tasks: Sequence[Generate]) -> list[Tokens]:
        """Run `tasks` together to their ends, in a batch that has no jobs."""
        replies = [Tokens((), ()) for _ in tasks]
        for job, task in enumerate(tasks):
            self.start(job, task)
        while self.has_jobs:
            self.step()
            for job, output in self.read():
                if isinstance(output, Failure):
                    raise RuntimeError(output.message)
                ids, logprobs = [*replies[job].ids, *output.ids], [*replies[job].logprobs, *output.logprobs]
                replies[job] = replace(output, ids=ids, logprobs=logprobs)
        return replies

    def _negative_ids_agree(self) -> bool:
        """Whether the graph reads a negative id as its token, which holds if the vocabulary's size is right."""
        task = replace(configs.TRIAL, prompt=_ALIAS_TRIAL, sampling=Sampling(logprobs=True))
        negative = [*self._intake.ids.ending_negative(_ALIAS_TRIAL[:-1]), _ALIAS_TRIAL[-1]]
        (ours,), (plain,) = self.complete([replace(task, prompt=negative)]), self.complete([task])
        return ours.ids == plain.ids and math.isclose(ours.logprobs[0], plain.logprobs[0], abs_tol=1e-4)

    def _lone_guessing(self) -> Guessing | None:
        """Only a lone job guesses: others would pay for the wider step, and the engine would echo their logits."""
        if not (self._may_guess and len(self._running) == 1) or self._intake.waiting:
            return None
        (running,) = self._running
        if not (running.is_mid_reply and certainty.can_judge(running.run.task)):
            return None
        if not self._guessing or self._guessing.running is not running:
            self._guessing = Guessing(running, self.pipeline, self._intake, self._add)
        return self._guessing

    def _drop_abandoned(self) -> bool:
        dropped = [one for one in self._running if one.is_abandoned and not self._intake.is_exposed(one.run)]
        for running in dropped:
            running.handle.cancel()
            self._intake.record(running.run, has_left=True)
            self._running.remove(running)
        return bool(dropped)

    def _admit(self) -> None:
        for run in self._intake.admit([running.run for running in self._running]):
            try:
                self._running.append(Running(run, self._add(run.task)))
            except RuntimeError as error:
                self._refused.append((run.job, Failure(f"The engine refused this request: {cause(error)}")))

    def _add(self, task: Generate, echo: bool = False) -> GenerationHandle:
        self._grammars.make_room(task.grammar)
        if self._speculation == "draft" and task.sampling.temperature:
            # The engine's rule for sampled drafts favours the draft's words. That of prompt lookup is exact.
            sampling = replace(task.sampling, assistant_confidence_threshold=None, max_ngram_size=1)
            config = configs.generation_config(replace(task, sampling=sampling), "lookup")
        else:
            config = configs.generation_config(task, self._speculation)
        config.echo = echo
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.pipeline.finish_chat()  # or a vision-language pipeline keeps the ids of every prompt
        return self.pipeline.add_request(next(self._request_ids), *self._feed.arguments(task), config)
