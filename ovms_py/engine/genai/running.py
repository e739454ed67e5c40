"""A request that is in the engine, and what it has written since the last report."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from openvino_genai import GenerationStatus
from openvino_genai.py_openvino_genai import GenerationHandle

from ovms_py.engine.genai import configs
from ovms_py.engine.genai.intake import Run
from ovms_py.engine.protocol import Failure, Generate, Tokens


@dataclass(eq=False)
class Running:
    run: Run
    handle: GenerationHandle
    is_abandoned: bool = False
    is_recorded: bool = False  # in the ledger, which follows the report of its first token
    ended: bool = False
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def is_running(self) -> bool:
        return bool(self.handle.get_status() == GenerationStatus.RUNNING)

    @property
    def is_mid_reply(self) -> bool:
        return self.run.written > 0 and self.is_running

    @property
    def rest(self) -> Generate | None:
        """What a job that writes one token at a time has left to do after this run."""
        whole, reply = self.run.whole, self.run.reply
        goes_on = whole and 0 < len(reply) < whole.max_tokens and reply[-1] not in whole.sampling.stop_token_ids
        return whole.continued(reply) if whole and goes_on else None

    def collect(self) -> None:
        while self.handle.can_read():
            for output in self.handle.read().values():
                self.add(output.generated_ids, output.generated_log_probs)

    def add(self, ids: list[int], logprobs: list[float]) -> None:
        self.run.extend(ids)
        self.ids += ids
        self.logprobs += logprobs

    def read(self) -> Iterator[Tokens | Failure]:
        task = self.run.task
        self.ended = not self.is_running
        if self.handle.get_status() == GenerationStatus.IGNORED:
            yield Failure("The engine ran out of KV cache for this request. Raise --cache_size.")
        elif task.sampling.best_of > 1:
            yield from self._best_beams() if self.ended else ()
        else:
            self.collect()
            ids, logprobs, self.ids, self.logprobs = self.ids, self.logprobs, [], []
            if self.run.is_reply and (ids or self.ended):
                finish = configs.finish_reason(task, self.run.written, ids) if self.ended and not self.rest else None
                yield Tokens(ids, logprobs if task.sampling.logprobs else [], finish, cached=self.run.cached)

    def _best_beams(self) -> Iterator[Tokens]:
        task = self.run.task
        beams = sorted(self.handle.read_all(), key=lambda beam: -beam.score)
        for choice, beam in zip(range(task.choices), itertools.cycle(beams)):
            ids = beam.generated_ids
            logprobs = beam.generated_log_probs if task.sampling.logprobs else ()
            yield Tokens(ids, logprobs, configs.finish_reason(task, len(ids), ids), choice, self.run.cached)
