"""Embedding and reranking models.

Their graphs run on OpenVINO's runtime, as in OVMS. GenAI's pipelines for them take no token ids, give no hidden states
to pool, and load a changed graph only from a copy on disk.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy
import openvino

from ovms_py.engine.genai.grammars import load_tokenizer
from ovms_py.engine.genai.load_plan import LoadPlan
from ovms_py.engine.genai.scoring.embedding_head import EmbeddingHead, sigmoid
from ovms_py.engine.genai.scoring.tensor_files import Tensor
from ovms_py.engine.link import Link, cause
from ovms_py.engine.protocol import BATCH, Embed, Failure, Limits, Rerank, Scores, Task
from ovms_py.errors import SetupError
from ovms_py.model_files.sentence_modules import OVMS_POOLING, Mode
from ovms_py.settings import ModelSettings

logger = logging.getLogger(__name__)

_Rows = Sequence[Sequence[int]]

_USUAL_FIXED_LENGTH = 1024  # tokens
_WITHOUT_A_SCORING_HEAD = ("ForCausalLM", "Model", "ForMaskedLM")
_POOLED = "sentence_embedding"  # the output of a graph that was exported with its sentence-transformers modules


class _Graph:
    """A compiled model that takes rows of token ids. `length` fixes its shape to one row, as an NPU requires."""

    def __init__(
        self, graph: openvino.Model, device: str, properties: Mapping[str, Any], length: int | None = None
    ) -> None:
        if length:
            graph.reshape({port.any_name: [1, length] for port in graph.inputs})
        self._length, self._names = length, {name for port in graph.inputs for name in port.names}
        self._request = openvino.Core().compile_model(graph, device, dict(properties)).create_infer_request()

    def run(self, output: str | int, rows: _Rows, token_types: _Rows = (), pad: int = 0) -> Tensor:
        """Pads on the right, so that no token's position changes. The result is valid until the next call."""
        shape = len(rows), self._length or max(map(len, rows))

        def padded(rows: _Rows, filler: int = 0) -> Any:
            table = numpy.full(shape, filler, numpy.int64)
            for line, row in zip(table, rows, strict=False):
                line[: len(row)] = row
            return table

        inputs = {
            "input_ids": padded(rows, pad),
            "attention_mask": padded([[1] * len(row) for row in rows]),
            "token_type_ids": padded(token_types),
            "position_ids": padded([range(len(row)) for row in rows]),
            "beam_idx": numpy.zeros(len(rows), numpy.int32),
        }
        if "beam_idx" in self._names:
            self._request.reset_state()
        outputs = self._request.infer({name: inputs[name] for name in self._names & inputs.keys()}, share_outputs=True)
        return numpy.asarray(outputs[output], numpy.float32)


class _Scorer(ABC):
    limits: Limits
    _together: int  # how many texts the graph gets at once

    @abstractmethod
    def score(self, task: Task) -> Scores: ...

    def serve(self, link: Link) -> None:
        while True:
            link.wait_for_work()
            job, task = link.take()
            try:
                link.send((job, self.score(task)))
            except RuntimeError as error:
                link.send((job, Failure(f"The engine failed on this request: {cause(error)}")))

    def complete(self, tasks: Iterable[Task]) -> list[Scores]:
        return [self.score(task) for task in tasks]

    def _batches(self, rows: _Rows) -> Iterator[slice]:
        return (slice(at, at + self._together) for at in range(0, len(rows), self._together))


class Embedder(_Scorer):
    def __init__(self, plan: LoadPlan) -> None:
        model, device, context_length = plan.load.settings, plan.device, plan.load.context_length
        modules, graph = plan.load.folder.sentence_modules, _read(plan)
        is_pooled = any(_POOLED in port.names for port in graph.outputs) and not (model.pooling or modules.pooling)
        self._output: str | int = _POOLED if is_pooled else 0
        on_npu, fixed = device == "NPU", None
        self._together = 1 if on_npu else BATCH
        try:
            properties = _for_any_length(context_length or _USUAL_FIXED_LENGTH) if on_npu else {}
            self._graph = _Graph(graph, device, properties | dict(plan.properties))
            (states,) = self._states([[5, 6]])
            if on_npu and numpy.isnan(states).any():  # the plugin reads memory that it has not written
                raise RuntimeError("its states are NaN")
            width = states.shape[-1]
        except RuntimeError as error:
            if not on_npu:
                raise
            # The NPU's plugin adapts only the architectures that it knows.
            fixed = _fixed_length(model, context_length)
            logger.info("%s pads each text to %d tokens, since without that: %s", model.name, fixed, cause(error))
            self._graph = _Graph(_read(plan), device, plan.properties, fixed)
            width = self._states([[5, 6]])[0].shape[-1]
        if model.pooling:
            modes: Sequence[Mode] = [OVMS_POOLING[model.pooling]]
        elif modules.pooling:
            modes = modules.pooling.modes
        else:
            modes = [] if is_pooled else ["lasttoken" if self._is_causal(fixed or context_length) else "cls"]
        self.head = EmbeddingHead(modules, modes, width, normalize=model.normalize)
        logger.info("%s: pooling %s", model.name, ", ".join(modes) or "is part of its graph")
        self.limits = replace(plan.limits, max_prompt=fixed)

    def score(self, task: Task) -> Scores:
        assert isinstance(task, Embed)
        states = (each for batch in self._batches(task.ids) for each in self._states(task.ids[batch]))
        return Scores([self.head(each, task.unpooled).tolist() for each in states])

    def _states(self, rows: _Rows) -> list[Tensor]:
        output = self._graph.run(self._output, rows)
        return [each if each.ndim == 1 else each[: len(row)] for each, row in zip(output, rows, strict=True)]

    def _is_causal(self, length: int | None) -> bool:
        """Whether a token's state is blind to what follows. No name tells: some decoders are retrained as encoders."""
        first, second = (self._states([row[:length]])[0].copy() for row in ([5, 6, 7, 8], [5, 200, 201, 202]))
        change = numpy.linalg.norm(first - second, axis=1)
        return bool(change[0] <= 1e-3 * change[-1])


class Reranker(_Scorer):
    def __init__(self, plan: LoadPlan) -> None:
        model, device, context_length = plan.load.settings, plan.device, plan.load.context_length
        config, graph = plan.load.folder.config, _read(plan)
        writes_text = len(graph.output(0).partial_shape) == 3
        self._answers = _no_and_yes(model, config) if writes_text else None
        if not writes_text and (architecture := _headless(config)):
            raise SetupError(
                f"{model.path} was converted from a {architecture}, which has no scoring head, so its scores are "
                "random. Pull a reranker that is published for sequence classification in its place."
            )
        # A classifier on a decoder scores the last token that is not its config's padding, whatever the mask says.
        can_pad = type(config.get("pad_token_id")) is int and config["pad_token_id"] >= 0
        self._pad: int = config["pad_token_id"] if can_pad else 0
        fixed = _fixed_length(model, context_length) if device == "NPU" else None
        if fixed and graph.get_variables():
            raise SetupError(
                f"{model.path} is exported as a stateful language model, which an NPU cannot rerank with. "
                "Use a CPU or a GPU, or a reranker that is published for sequence classification."
            )
        if fixed and not can_pad:
            raise SetupError(
                f"{model.name} cannot run on an NPU, which needs its texts padded: its config.json names no "
                "padding token, so padding would change its scores. Use a CPU or a GPU."
            )
        # A language model's logits take gigabytes for a batch.
        self._together = BATCH if can_pad and not (fixed or writes_text) else 1
        self._graph = _Graph(graph, device, plan.properties, fixed)
        self.score(Rerank([[5, 6]], [[0, 0]]))
        self.limits = replace(plan.limits, max_prompt=fixed)

    def score(self, task: Task) -> Scores:
        assert isinstance(task, Rerank)
        scores = []
        for batch in self._batches(task.ids):
            output = self._graph.run(0, task.ids[batch], task.token_types[batch], self._pad)
            for logits, row in zip(output, task.ids[batch], strict=True):
                scores.append([_relevance(logits[: len(row)][-1, self._answers] if self._answers else logits)])
        return Scores(scores)


def _read(plan: LoadPlan) -> openvino.Model:
    return openvino.Core().read_model(plan.load.folder.graph_file, config=dict(plan.load.settings.plugin_config))


def _for_any_length(most: int) -> dict[str, Any]:
    """Has the NPU's plugin itself adapt an embedder to texts of up to `most` tokens."""
    return {
        "NPU_USE_NPUW": "YES",
        "NPUW_LLM": "YES",
        "NPUW_TEXT_EMBED": "YES",
        "NPUW_LLM_SHARED_HEAD": "NO",
        "NPUW_LLM_BATCH_DIM": "0",
        "NPUW_LLM_SEQ_LEN_DIM": "2",
        "NPUW_LLM_MAX_PROMPT_LEN": str(most),
        "NPUW_LLM_MIN_RESPONSE_LEN": str(most),
    }


def _fixed_length(model: ModelSettings, context_length: int | None) -> int:
    """Every text costs as much as one of this length, so a long context is used only if it is asked for."""
    return min(filter(None, (context_length, model.max_context or _USUAL_FIXED_LENGTH)))


def _relevance(logits: Tensor) -> float:
    """The probability of the only label, or of the second of several."""
    logits = logits.astype(numpy.float64)  # in 32 bits, the best documents would tie at 1
    return float(sigmoid(logits[0]) if len(logits) == 1 else numpy.exp(logits[1] - numpy.logaddexp.reduce(logits)))


def _no_and_yes(model: ModelSettings, config: Mapping[str, Any]) -> list[int]:
    if config.get("model_type") != "qwen3":
        raise SetupError(f"{model.path} holds a language model, and only those of Qwen3 are served as rerankers.")
    tokenizer = load_tokenizer(model.path)
    return [int(tokenizer.encode(word, add_special_tokens=False).input_ids.data[0, 0]) for word in ("no", "yes")]


def _headless(config: Mapping[str, Any]) -> str | None:
    """The exported config still names the class that the weights were trained in."""
    names = config.get("architectures")
    if not (isinstance(names, list) and names) or "AutoModelForSequenceClassification" in str(config.get("auto_map")):
        return None
    return str(names[0]) if str(names[0]).endswith(_WITHOUT_A_SCORING_HEAD) else None
