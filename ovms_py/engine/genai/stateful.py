"""The stateful back end, which an NPU needs: one job at a time."""

from collections.abc import Sequence

from openvino_genai import LLMPipeline, StreamerBase, StreamingStatus, VLMPipeline

from ovms_py.engine.genai import configs
from ovms_py.engine.genai.grammars import CompiledGrammars
from ovms_py.engine.genai.load_plan import LoadPlan
from ovms_py.engine.link import Link, cause
from ovms_py.engine.protocol import Failure, Generate, Tokens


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
    def __init__(self, plan: LoadPlan) -> None:
        self.limits = plan.limits
        self._input = plan.prompt_input()
        pipeline = LLMPipeline if plan.prompt_form == "ids" else VLMPipeline
        self._pipeline = pipeline(plan.graph_folder(), plan.device, **plan.pipeline_options())
        self._grammars = CompiledGrammars(self._pipeline.get_tokenizer())
        self._generate(configs.WARMUP, None)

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
                self._generate(configs.WARMUP, None)  # raises in turn if the pipeline itself is broken
            else:
                link.send((job, Tokens((), finish=configs.finish_reason(task, relay.ids))))

    def _generate(self, task: Generate, relay: _Relay | None) -> None:
        self._grammars.make_room(task.grammar)
        config = configs.generation_config(task, self.limits.speculation)
        self._pipeline.generate(*self._input.arguments(task), config, relay)
