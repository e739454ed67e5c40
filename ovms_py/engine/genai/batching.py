"""The batching back end, for CPUs and GPUs: all running jobs share each step."""

import time

from ovms_py.engine.genai import safe_settings
from ovms_py.engine.genai.batch import Batch
from ovms_py.engine.link import Link
from ovms_py.engine.protocol import Generate
from ovms_py.settings import ModelSettings

_REPORT_SECONDS = 0.1


class Batching:
    def __init__(self, model: ModelSettings, device: str, context_length: int | None) -> None:
        model = safe_settings.for_batching(model, device)
        self.batch = Batch(model, device, context_length)
        if self.batch.hides_replies and not self.batch.reads_negative_ids:
            del self.batch  # first, so that the weights are in memory once
            reason = "its speculated tokens could not be kept out of the prefix cache"
            self.batch = Batch(safe_settings.without_speculation(model, device, reason), device, context_length)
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
