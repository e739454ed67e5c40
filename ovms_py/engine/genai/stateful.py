"""The stateful pipeline, which an NPU needs: one job at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from openvino_genai import LLMPipeline, StreamerBase, StreamingStatus, VLMPipeline

from ovms_py.engine.genai import configs, devices, tuning, vision
from ovms_py.engine.genai.blank_model import CompiledGrammars
from ovms_py.engine.genai.model_files import model_shape
from ovms_py.engine.genai.restrictions import restricted, under_prefix_cache
from ovms_py.engine.link import Link, cause
from ovms_py.engine.protocol import NPU_PROMPT, Failure, Generate, Limits, Tokens
from ovms_py.settings import ModelSettings

_NPU_RESPONSE = 128  # the pipeline's default for MIN_RESPONSE_LEN


class _Relay(StreamerBase):  # type: ignore[misc]
    """The pipeline calls back after each token, which is the only chance to send it or hear of a cancellation."""

    def __init__(self, link: Link, job: int) -> None:
        super().__init__()
        self.ids: list[int] = []
        self._link, self._job = link, job

    def write(self, token: Sequence[int] | int) -> StreamingStatus:
        ids = list(token) if isinstance(token, Sequence) else [token]
        self.ids += ids
        self._link.send((self._job, Tokens(ids)))
        self._link.poll()
        return StreamingStatus.CANCEL if self._job in self._link.cancelled else StreamingStatus.RUNNING

    def end(self) -> None:
        pass


class Stateful:
    def __init__(self, model: ModelSettings, device: str) -> None:
        properties = tuning.properties(model, device)
        self._speculation = configs.add_speculation(properties, model.draft, device)
        max_prompt = max_total = None
        if devices.is_npu(device):
            max_prompt = properties["MAX_PROMPT_LEN"] = int(properties.get("MAX_PROMPT_LEN", NPU_PROMPT))
            response = properties["MIN_RESPONSE_LEN"] = int(properties.get("MIN_RESPONSE_LEN", _NPU_RESPONSE))
            max_total = max_prompt + response
        else:
            max_prompt = int(properties.pop("MAX_PROMPT_LEN", 0)) or None
            if not self._speculation:
                properties.setdefault("ATTENTION_BACKEND", "SDPA")  # or LLMPipeline batches behind the scenes
        self._feed = vision.feed(model, device, properties, stateful=True)
        pipeline = VLMPipeline if vision.sees(model) else LLMPipeline
        self._pipeline = pipeline(tuning.model_path(model, device, stateful=True), device, **properties)
        self._grammars = CompiledGrammars(self._pipeline.get_tokenizer())
        self._generate(configs.TRIAL, None)
        limits = Limits(
            device,
            "stateful",
            vocabulary_size=model_shape(model.path).get("vocab_size"),
            max_prompt=max_prompt,
            max_prompt_flag="--max_prompt_len",
            max_total=max_total,
            speculation=self._speculation,
        )
        self.limits = restricted(limits, model.draft)
        if _caches_prefixes(properties):
            self.limits = under_prefix_cache(replace(self.limits, speculation=None), takes_salts=False)
            self.limits = replace(self.limits, speculation=self._speculation)

    def serve(self, link: Link) -> None:
        while True:
            link.wait_for_work()
            job, task = link.take()
            assert isinstance(task, Generate)
            relay = _Relay(link, job)
            try:
                self._generate(task, relay)
            except RuntimeError as error:
                link.send((job, Failure(f"The engine failed on this request: {cause(error)}")))
                self._generate(configs.TRIAL, None)  # raises in turn if the pipeline itself is broken
            else:
                link.send((job, Tokens((), finish=configs.finish_reason(task, len(relay.ids), relay.ids))))

    def _generate(self, task: Generate, relay: _Relay | None) -> None:
        self._grammars.make_room(task.grammar)
        config = configs.generation_config(task, self._speculation)
        self._pipeline.generate(*self._feed.arguments(task), config, relay)


def _caches_prefixes(properties: Mapping[str, Any]) -> bool:
    """Otherwise the pipeline forgets each request when it ends."""
    on_npu = str(properties.get("NPUW_LLM_ENABLE_PREFIX_CACHING", False)).upper() not in ("FALSE", "NO", "0")
    return on_npu or properties.get("ATTENTION_BACKEND", "SDPA") != "SDPA"
