"""The batching back end, for CPUs and GPUs: all running jobs share each step."""

import time

from ovms_py.engine.genai import safe_settings
from ovms_py.engine.genai.batch import Batch
from ovms_py.engine.link import Link
from ovms_py.engine.protocol import Generate, Task
from ovms_py.settings import ModelSettings

_REPORT_SECONDS = 0.1


class Batching:
    def __init__(self, model: ModelSettings, device: str, context_length: int | None) -> None:
        self._model, self._device = safe_settings.for_batching(model, device), device
        self._context_length = context_length
        self.batch = Batch(self._model, device, context_length)
        self.limits = self.batch.limits
        if self.batch.uses_aliases and not self.batch.aliases_agree():
            self._stop_speculating("its speculated tokens could not be kept out of the prefix cache")
            self.limits = self.batch.limits

    def serve(self, link: Link) -> None:
        while True:
            if self.batch.has_jobs:
                link.poll()
            else:
                link.wait_for_work()
            while link.cancelled:
                self.batch.cancel(link.cancelled.pop())
            self._start(link)
            self._step_until_report(link)
            link.send(*self.batch.read(), cache_use=self.batch.cache_use)

    def _start(self, link: Link) -> None:
        while link.started:
            if self.batch.uses_aliases and _penalises_prompt(next(iter(link.started.values()))):
                if self.batch.has_jobs:
                    return
                self._stop_speculating(
                    "a request has a repetition penalty, which needs --enable_prefix_caching false to go with it"
                )
            job, task = link.take()
            assert isinstance(task, Generate)
            self.batch.start(job, task)

    def _step_until_report(self, link: Link) -> None:
        """Quick steps share a report, because waking the server and its clients takes a core from the engine.

        A first token, an ending and a message from the server never wait.
        """
        due = time.monotonic() + _REPORT_SECONDS
        self.batch.step()
        while self.batch.is_steady and time.monotonic() < due and not link.has_message():
            self.batch.step()

    def _stop_speculating(self, reason: str) -> None:
        del self.batch  # first, so that the weights are in memory once
        self._model = safe_settings.without_speculation(self._model, self._device, reason)
        self.batch = Batch(self._model, self._device, self._context_length)


def _penalises_prompt(task: Task) -> bool:
    """That penalty looks up each token of the prompt, and an alias would end the worker."""
    return isinstance(task, Generate) and task.sampling.repetition_penalty not in (None, 1)
