"""Continuous batching, for CPUs and GPUs: all running jobs share each step."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass

from openvino_genai import ContinuousBatchingPipeline, GenerationStatus
from openvino_genai.py_openvino_genai import GenerationHandle

from ovms_py.engine import cache, devices, genai, tuning
from ovms_py.engine.blank_model import CompiledGrammars
from ovms_py.engine.files import model_shape
from ovms_py.engine.link import Link, cause
from ovms_py.engine.messages import Failure, Generate, Limits, Output, Tokens
from ovms_py.settings import ModelSettings

_CPU_BLOCK, _GPU_BLOCK = 32, 16  # tokens in a cache block
_REPORT_SECONDS = 0.1


@dataclass
class _Running:
    task: Generate
    handle: GenerationHandle
    written: int = 0
    ended: bool = False

    @property
    def is_mid_reply(self) -> bool:
        return self.written > 0 and self.handle.get_status() == GenerationStatus.RUNNING

    def read(self) -> Iterator[Output]:
        status = self.handle.get_status()
        self.ended = status != GenerationStatus.RUNNING
        if status == GenerationStatus.IGNORED:
            yield Failure("The engine ran out of KV cache for this request. Raise --cache_size.")
        elif self.task.sampling.best_of > 1:
            yield from self._best_beams() if self.ended else ()
        else:
            ids: list[int] = []
            logprobs: list[float] = []
            while self.handle.can_read():
                for output in self.handle.read().values():
                    ids += output.generated_ids
                    logprobs += output.generated_log_probs if self.task.sampling.logprobs else ()
            self.written += len(ids)
            if ids or self.ended:
                yield Tokens(ids, logprobs, genai.finish_reason(self.task, self.written, ids) if self.ended else None)

    def _best_beams(self) -> Iterator[Tokens]:
        beams = sorted(self.handle.read_all(), key=lambda beam: -beam.score)
        for choice, beam in zip(range(self.task.choices), itertools.cycle(beams)):
            ids = beam.generated_ids
            logprobs = beam.generated_log_probs if self.task.sampling.logprobs else ()
            yield Tokens(ids, logprobs, genai.finish_reason(self.task, len(ids), ids), choice)


class Batching:
    def __init__(self, model: ModelSettings, device: str, context_length: int | None) -> None:
        scheduler = genai.scheduler_config(model.scheduler)
        properties = tuning.properties(model, device)
        self._speculation = genai.add_speculation(properties, model.draft, device)
        block = _GPU_BLOCK if devices.may_use_gpu(device) else _CPU_BLOCK
        if not scheduler.cache_size:
            tokens = cache.cache_tokens(model.path, device, context_length, properties.get("KV_CACHE_PRECISION"))
            scheduler.num_kv_blocks = tokens // block
        self.pipeline = ContinuousBatchingPipeline(tuning.model_path(model, device), scheduler, device, properties)
        self._grammars = CompiledGrammars(self.pipeline.get_tokenizer())
        self._running: dict[int, _Running] = {}
        self._request_ids = itertools.count()
        self.limits = Limits(
            device,
            "batching",
            vocabulary_size=model_shape(model.path).get("vocab_size"),
            max_running=scheduler.max_num_seqs,
            cache_tokens=self._count_blocks() * block,
            kept_tokens=scheduler.cache_eviction_config.get_max_cache_size() if scheduler.use_cache_eviction else None,
            max_prompt=None if scheduler.dynamic_split_fuse else scheduler.max_num_batched_tokens,
            max_prompt_flag="--max_num_batched_tokens",
            speculation=self._speculation,
        )

    def serve(self, link: Link) -> None:
        while True:
            if self._running:
                link.poll()
            else:
                link.wait_for_work()
            # A cancelled job holds its cache for one more step, so new jobs sit that step out.
            if not self._cancel(link):
                self._start(link)
            self._step_until_report(link)
            outputs = [(job, output) for job, running in self._running.items() for output in running.read()]
            self._running = {job: running for job, running in self._running.items() if not running.ended}
            link.send(*outputs, cache_use=self.pipeline.get_metrics().cache_usage / 100 if self._running else 0.0)

    def _step_until_report(self, link: Link) -> None:
        """Quick steps share a report, because waking the server and its clients takes a core from the engine.

        A first token, an ending and a message from the server never wait.
        """
        due = time.monotonic() + _REPORT_SECONDS
        while self.pipeline.has_non_finished_requests():
            self.pipeline.step()
            can_wait = self._running and all(running.is_mid_reply for running in self._running.values())
            if not can_wait or time.monotonic() >= due or link.has_message():
                return

    def _cancel(self, link: Link) -> bool:
        jobs = link.cancelled & self._running.keys()
        link.cancelled.clear()
        for job in jobs:
            self._running.pop(job).handle.cancel()
        return bool(jobs)

    def _start(self, link: Link) -> None:
        while link.started:
            job, task = link.take()
            assert isinstance(task, Generate)
            try:
                self._running[job] = _Running(task, self._add(task))
            except RuntimeError as error:
                link.send((job, Failure(f"The engine refused this request: {cause(error)}")))

    def _add(self, task: Generate) -> GenerationHandle:
        self._grammars.make_room(task.grammar)
        config = genai.generation_config(task, self._speculation)
        return self.pipeline.add_request(next(self._request_ids), genai.input_ids(task.prompt), config)

    def _count_blocks(self) -> int:
        """The engine tells only the share of its cache in use, so see what share one block is."""
        trial = self._add(genai.TRIAL)
        while trial.get_status() == GenerationStatus.RUNNING:
            self.pipeline.step()
        return round(100 / float(self.pipeline.get_metrics().max_cache_usage))
