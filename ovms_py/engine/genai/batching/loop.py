"""A continuous-batching pipeline, the sequences in it, and the loop that steps it."""

import itertools
import operator
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from statistics import fmean
from typing import Any

from openvino_genai import ContinuousBatchingPipeline

from ovms_py.engine.genai import configs
from ovms_py.engine.genai.batching.admission import Admission
from ovms_py.engine.genai.batching.growth import Growth
from ovms_py.engine.genai.batching.logits import PromptScores
from ovms_py.engine.genai.batching.negative_ids import NegativeIds
from ovms_py.engine.genai.batching.rows import step_with_logits
from ovms_py.engine.genai.batching.sequence import Sequence
from ovms_py.engine.genai.grammars import CompiledGrammars
from ovms_py.engine.genai.load_plan import LoadPlan
from ovms_py.engine.genai.rewrites import logits_hook
from ovms_py.engine.genai.rewrites.draft_hook import StepChange
from ovms_py.engine.genai.speculation.restarting import Restarter
from ovms_py.engine.genai.speculation.widening import Widener, step_with
from ovms_py.engine.link import Link, cause
from ovms_py.engine.protocol import Failure, Generate, Sampling, Tokens
from ovms_py.memory import release_freed_memory

_REPORT_SECONDS = 0.1
_TRIAL_PROMPTS = [(token, token + 1, token + 2) for token in range(101, 125, 3)]
# Between log-probabilities, which a wrong vocab_size moves by 0.3 or more. Rounding moves them too: a GPU changes
# kernels for a shape that it has seen, and an embedding carries its sign in its last bit.
_TOLERANCE = 0.05
_LISTS = ("ids", "logprobs", "top_logprobs", "prompt_logprobs")  # the fields of Tokens that grow with a reply

Trial = Callable[[], bool]


class Batching:
    def __init__(self, plan: LoadPlan, passes: Callable[[Trial], bool] = operator.call) -> None:
        """`passes` runs the trial of widening, unless it remembers the verdict."""
        assert plan.batching
        self._plan, self._weights_bytes = plan.batching, plan.load.folder.weights_bytes
        scheduler = configs.scheduler_config(self._plan.engine_scheduler, self._plan.kv_cache)
        folder = plan.graph_folder(logits_hook.REWRITE) if self._plan.has_hook else plan.graph_folder()
        may_widen = self._plan.has_hook and self._plan.proposes_drafts
        compiling = logits_hook.compiling(with_draft_hook=may_widen, with_narrow_scales=self._plan.narrow_scales)
        with compiling as extensions:
            options = plan.pipeline_options(extensions if self._plan.has_hook else ())
            self.pipeline = ContinuousBatchingPipeline(folder, scheduler, plan.device, options)

        tokenizer = self.pipeline.get_tokenizer()
        self._negative_ids = NegativeIds(plan.limits.vocabulary_size or max(tokenizer.get_vocab().values()) + 1)
        self._admission = Admission(self._plan, self._negative_ids)
        self._input = plan.prompt_input()
        self._grammars = CompiledGrammars(tokenizer)
        self._encoding: dict[int, Generate] = {}  # jobs whose images are not yet encoded
        self._running: list[Sequence] = []
        self._ended: list[tuple[int, Tokens | Failure]] = []  # of jobs that no sequence reports for
        self._request_ids = itertools.count()
        self._speculator: Widener | Restarter | None = None

        self._widens = False  # the trial makes its own changes to its steps
        self._widens = may_widen and passes(self._widening_works)
        self.complete([replace(configs.WARMUP, prompt=[0] * plan.limits.min_prompt)])
        # Given gigabytes or no size, the engine tells only the share in use: see what the trial's one block was.
        metrics = self.pipeline.get_metrics()
        cache = self._plan.kv_cache
        one_block = float(metrics.cache_usage if cache.grows else metrics.max_cache_usage)
        self._admission.index.capacity = blocks = scheduler.num_kv_blocks or round(100 / one_block)
        if cache.grows:
            self._block_bytes, blocks = metrics.cache_size_in_bytes // blocks, cache.blocks
            self._admission.growth = Growth(cache, caches_prefixes=scheduler.enable_prefix_caching)
        self.limits = replace(plan.limits, cache_tokens=blocks * self._plan.kv_cache.block_tokens)

    def serve(self, link: Link) -> None:
        while True:
            if self.has_jobs:
                link.poll()
            else:
                link.wait_for_work()
            while link.cancelled:
                self.cancel(link.cancelled.pop())
            while link.started:
                job, task = link.take()
                assert isinstance(task, Generate)
                self.start(job, task)
            self._step_until_report(link)
            link.send(*self.report(), cache_use=self._cache_use)

    @property
    def has_jobs(self) -> bool:
        return bool(self._running or self._admission.waiting or self._encoding or self._ended)

    def start(self, job: int, task: Generate) -> None:
        if not self._input.is_ready(task):
            self._encoding[job] = task
        elif task.sampling.prompt_logprobs:
            self._go_on_scoring(job, self._admission.new_scores(task))
        else:
            self._admission.add(job, task)

    def cancel(self, job: int) -> None:
        self._encoding.pop(job, None)
        self._admission.waiting.pop(job, None)
        for sequence in self._running:
            sequence.is_cancelled |= sequence.job == job

    def step(self) -> None:
        for job in list(self._encoding):
            is_idle = not (self._running or self._admission.waiting)
            self.start(job, self._input.advance(self._encoding.pop(job), may_wait=is_idle))
        # A cancelled sequence holds its blocks for one more step, so new ones sit that step out.
        if not self._drop_cancelled():
            self._admit()
        if speculator := self._lone_speculator():
            speculator.step()
        elif self.pipeline.has_non_finished_requests():
            if self._speculator:
                self._speculator.interrupt()
            self._step_engine()
        for sequence in self._running:
            sequence.prefill_steps -= 1

    def report(self) -> list[tuple[int, Tokens | Failure]]:
        """What each job has got since the last call. Sequences that have ended leave."""
        outputs: list[tuple[int, Tokens | Failure]] = []
        for sequence in self._running.copy():
            reported = [output for output in sequence.report() if not sequence.is_cancelled]
            outputs += [(sequence.job, output) for output in reported]
            if sequence.is_running:
                self._admission.record_prefill(sequence)
                continue
            self._remove(sequence)
            if sequence.is_cancelled or any(isinstance(output, Failure) for output in reported):
                continue
            if rest := sequence.rest:
                self._admission.add_again(sequence, rest)
            elif sequence.prompt_scores and sequence.job not in self._admission.waiting:
                self._go_on_scoring(sequence.job, sequence.prompt_scores)
        outputs, self._ended = [*outputs, *self._ended], []
        for job, output in outputs:
            if isinstance(output, Failure):
                self.cancel(job)
        return outputs

    def complete(self, tasks: Iterable[Generate]) -> list[Tokens]:
        """Run `tasks` together to their ends, while there are no other jobs."""
        replies = []
        for job, task in enumerate(tasks):
            self.start(job, task)
            replies.append(Tokens((), ()))
        while self.has_jobs:
            self.step()
            for job, output in self.report():
                if isinstance(output, Failure):
                    raise RuntimeError(output.message)
                joined: dict[str, Any] = {
                    name: [*getattr(replies[job], name), *getattr(output, name)] for name in _LISTS
                }
                replies[job] = replace(output, **joined)
        return replies

    def reads_negative_ids(self) -> bool:
        """Whether the graph computes for a negative id what it does for its token. That needs the right vocab_size.

        The likeliest token's probability is compared and not the token, which rounding can change where two tie.
        """
        task = replace(configs.WARMUP, sampling=Sampling(logprobs=True))
        negative = [(*self._negative_ids.ending_negative(ids[:-1]), ids[-1]) for ids in _TRIAL_PROMPTS]
        ours, plain = (self.complete(replace(task, prompt=ids) for ids in each) for each in (negative, _TRIAL_PROMPTS))
        errors = [abs(one.logprobs[0] - other.logprobs[0]) for one, other in zip(ours, plain, strict=True)]
        return fmean(errors) <= _TOLERANCE

    def hook_works(self) -> bool:
        """Whether the hook is called, with the very logits that the sampler then reads."""
        sampling = Sampling(logit_bias={(token := _TRIAL_PROMPTS[0][0]): 1000}, logprobs=True)
        try:
            [reply] = self.complete([Generate(_TRIAL_PROMPTS[-1], 1, 0, sampling)])
        except RuntimeError:
            return False
        return reply.ids == [token]

    def _widening_works(self) -> bool:
        """Whether a step that is replayed gives what the model does. Not every graph can take a step of no tokens."""
        *prompt, token = ids = _TRIAL_PROMPTS[-2]
        task = Generate(ids, 1, 0, Sampling(logit_bias={token: 1000}, logprobs=True))
        try:
            [expected] = self.complete([task])
            self.start(0, replace(task, prompt=prompt, max_tokens=2))
            [row] = step_with(StepChange(len(prompt) - 1, [token]), self.step)
            step_with(StepChange(len(prompt), replayed=row), self.step)
            [(_, reply)] = self.report()
        except (RuntimeError, ValueError):
            self.cancel(0)
            self.complete([])
            return False
        return isinstance(reply, Tokens) and abs(reply.logprobs[-1] - expected.logprobs[0]) <= _TOLERANCE

    def _go_on_scoring(self, job: int, scores: PromptScores) -> None:
        if (missing := scores.first_missing) is not None:
            self._admission.add_scoring(job, scores, missing)
        elif scores.request.max_tokens:
            self._admission.add_scored(job, scores)
        else:
            for choice in range(scores.request.choices):
                self._ended.append((job, Tokens((), finish="length", choice=choice, prompt_logprobs=scores.in_order)))

    def _step_engine(self) -> None:
        started = time.perf_counter()
        if self._plan.has_hook and any(map(self._needs_hook, self._running)):
            alone = not self._plan.engine_scheduler.dynamic_split_fuse
            step_with_logits(self._step_pipeline, self._running, prefills_alone=alone)
        else:
            self._step_pipeline()
        for guard in self._admission.guards:
            guard.after_step(time.perf_counter() - started)
        if self._admission.growth:
            self._note_growth()

    def _step_pipeline(self) -> None:
        """The CPU plugin hides an exception in a step. It shows only in that the hook has not run."""
        runs = logits_hook.LogitsHook.runs
        self.pipeline.step()
        missed_hook = self._plan.has_hook and runs == logits_hook.LogitsHook.runs
        if missed_hook and self.pipeline.get_metrics().scheduled_requests:
            raise RuntimeError("A step failed inside the model's graph, and left the last step's logits.")

    def _needs_hook(self, sequence: Sequence) -> bool:
        """A beam search shows its progress only to the hook, which must know it once another sequence needs its rows.

        A cache that grows overwrites prefixes often, and only the hook shows how much of a prompt was still there.
        """
        counts_cached = bool(self._admission.growth and sequence.cached and sequence.is_prefilling)
        return sequence.needs_logits or sequence.is_beam_search or counts_cached

    def _note_growth(self) -> None:
        for grower in (one for one in self._running if one.reserves and one.is_running):  # the step had no room for it
            grower.handle.cancel()
        blocks = self.pipeline.get_metrics().cache_size_in_bytes // self._block_bytes
        if blocks != self._admission.index.capacity:
            self._admission.index.capacity = blocks
            release_freed_memory()  # of the cache before it was copied

    @property
    def _cache_use(self) -> float:
        """Of the size that the cache may reach."""
        used = float(self.pipeline.get_metrics().cache_usage) / 100 * self._admission.index.capacity
        return min(1.0, used * self.limits.block_tokens / (self.limits.cache_tokens or 1)) if self.has_jobs else 0.0

    def _step_until_report(self, link: Link) -> None:
        """Quick steps share a report, because waking the server and its clients takes a core from the engine.

        A first token, an ending and a message from the server never wait.
        """
        due = time.monotonic() + _REPORT_SECONDS
        self.step()
        while self._is_only_decoding() and time.monotonic() < due and not link.has_message():
            self.step()

    def _is_only_decoding(self) -> bool:
        is_changing = self._admission.waiting or self._ended or not self._running
        return not is_changing and all(sequence.is_decoding for sequence in self._running)

    def _lone_speculator(self) -> Widener | Restarter | None:
        """Only a lone sequence speculates: others would pay for the wider step."""
        if not (self._plan.proposes_drafts and len(self._running) == 1) or self._admission.waiting:
            return None
        (sequence,), block = self._running, self._plan.kv_cache.block_tokens
        if not (Widener if self._widens else Restarter).suits(sequence):
            return None
        if self._speculator and self._speculator.sequence is sequence:
            return self._speculator
        if self._widens:
            self._speculator = Widener(sequence, block, self._weights_bytes, self._step_engine)
        else:
            self._speculator = Restarter(sequence, block, self._step_pipeline, self._resubmit)
        return self._speculator

    def _drop_cancelled(self) -> bool:
        dropped = [one for one in self._running if one.is_cancelled and self._admission.may_cancel(one)]
        for sequence in dropped:
            sequence.handle.cancel()
            self._remove(sequence)
        return bool(dropped)

    def _remove(self, sequence: Sequence) -> None:
        self._admission.record_exit(sequence)
        self._running.remove(sequence)

    def _admit(self) -> None:
        for sequence in self._admission.admit(self._running.copy()):
            try:
                self._submit(sequence)
            except RuntimeError as error:
                self._ended.append((sequence.job, Failure(f"The engine refused this request: {cause(error)}")))
            else:
                self._running.append(sequence)

    def _resubmit(self, sequence: Sequence, task: Generate, echo: bool) -> None:
        """Give the only running sequence another task."""
        sequence.handle.cancel()
        self.pipeline.step()  # with nothing to run, it only frees the blocks
        self._admission.record_exit(sequence)
        sequence.restart(task)
        self._admission.record_start(sequence)
        self._submit(sequence, echo)

    def _submit(self, sequence: Sequence, echo: bool = False) -> None:
        self._grammars.make_room(sequence.task.grammar)
        config = configs.generation_config(sequence.task, self._plan.setup.speculation)
        config.echo = echo or sequence.echoes
        for guard in self._admission.guards:
            guard.configure(config)
        if sequence.reserves:
            config = configs.reserving_config(sequence.reserves)
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.pipeline.finish_chat()  # or a vision-language pipeline keeps the ids of every prompt
        prompt = self._input.arguments(sequence.task)
        sequence.handle = self.pipeline.add_request(next(self._request_ids), *prompt, config)
        if sequence.is_cancelled:  # a checkpoint's holder
            sequence.handle.cancel()
