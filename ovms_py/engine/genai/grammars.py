"""The engine's own tokenizer and XGrammar, outside the serving pipeline. Python reaches XGrammar only by generating."""

import tempfile
import time
from pathlib import Path

import numpy
import openvino
import openvino.opset13 as op
import openvino_genai as genai

from ovms_py.engine.genai import vocabulary
from ovms_py.engine.genai.gguf.store import vocabulary_graphs
from ovms_py.model_files.code_page import path_for_genai
from ovms_py.model_files.folder import ModelFolder
from ovms_py.model_files.layout import is_split_export, tokenizer_graph

_TRIAL_TOKENS = 16  # Some grammars compile at once, and then take seconds for each token.
_BEARABLE_SECONDS = 1e-6  # for one token, times the size of the vocabulary


def load_tokenizer(model: Path) -> genai.Tokenizer:
    """The engine's own, for what runs outside a pipeline. Raises RuntimeError."""
    if (folder := ModelFolder(model)).why_converted or (folder.lacks_openvino_tokenizer and not is_split_export(model)):
        encoder, decoder = (vocabulary_graphs(model) if folder.is_gguf else vocabulary.graphs_of(folder)).values()
        return genai.Tokenizer(*_serialised(encoder), *_serialised(decoder))
    if not is_split_export(model):
        return genai.Tokenizer(path_for_genai(model))
    # GenAI finds a tokenizer only under its usual name. From memory, it takes one only together with a detokenizer.
    _, unused = vocabulary.graphs([b"?"], {}).values()
    return genai.Tokenizer(*_read(tokenizer_graph(model)), *_serialised(unused))


class BlankModel:
    """A pipeline with a real model's vocabulary, on which a grammar's cost depends, and no weights."""

    def __init__(self, tokenizer: genai.Tokenizer, *, padding: int = 0) -> None:
        size = max(tokenizer.get_vocab().values()) + 1 + padding
        xml, self._weights = _serialised(_graph(size))
        options = {"ATTENTION_BACKEND": "SDPA", "INFERENCE_NUM_THREADS": 1}
        self._pipeline = genai.LLMPipeline(xml, self._weights, tokenizer, "CPU", **options)
        self._bearable_seconds = _TRIAL_TOKENS * _BEARABLE_SECONDS * size
        self._end_token = size - 1  # of tokens that tie, the last is the last to be chosen
        self.follow('{"type": "structural_tag", "format": {"type": "any_text"}}')  # sorts the vocabulary

    def follows_quickly(self, grammar: str) -> bool:
        """Whether a shared step can bear its cost for each token. Only the first run includes the compiling."""
        return any(self.follow(grammar) < self._bearable_seconds for _ in range(2))

    def follow(self, grammar: str) -> float:
        """The CPU time that it took. Raises RuntimeError."""
        started = time.process_time()
        config = genai.GenerationConfig(
            max_new_tokens=_TRIAL_TOKENS,
            eos_token_id=self._end_token,
            stop_token_ids={self._end_token},
            structured_output_config=genai.StructuredOutputConfig(structural_tags_config=grammar),
        )
        self._pipeline.generate(openvino.Tensor(numpy.zeros((1, 1), numpy.int64)), config)
        return time.process_time() - started


class CompiledGrammars:
    """Bounds the engine's cache, which keeps every grammar that it has compiled, at about 1 MB each."""

    def __init__(self, tokenizer: genai.Tokenizer, *, keep: int = 64) -> None:
        """`tokenizer` is the pipeline's own."""
        self._tokenizer, self._keep = tokenizer, keep
        self._hashes: set[int] = set()

    def make_room(self, grammar: str | None) -> None:
        """Call it before the pipeline gets `grammar`. Running requests keep theirs."""
        if not grammar or hash(grammar) in self._hashes:
            return
        if len(self._hashes) >= self._keep:
            # The cache belongs to the tokenizer, which starts a new one for a model with another number of logits.
            BlankModel(self._tokenizer, padding=1)
            self._hashes.clear()
        self._hashes.add(hash(grammar))


def _read(graph: Path) -> tuple[str, openvino.Tensor]:
    return graph.read_text(encoding="utf-8"), openvino.Tensor(numpy.fromfile(graph.with_suffix(".bin"), numpy.uint8))


def _serialised(graph: openvino.Model) -> tuple[str, openvino.Tensor]:
    with tempfile.TemporaryDirectory() as folder:
        openvino.save_model(graph, file := Path(folder, "blank.xml"), compress_to_fp16=False)
        return _read(file)


def _graph(size: int) -> openvino.Model:
    inputs = [
        op.parameter([-1, -1], numpy.int64, name=name) for name in ("input_ids", "attention_mask", "position_ids")
    ]
    inputs.append(op.parameter([-1], numpy.int32, name="beam_idx"))
    for node in inputs:
        node.output(0).set_names({node.friendly_name})
    logits = op.broadcast(numpy.float32(0), op.concat([op.shape_of(inputs[0]), numpy.array([size])], 0))
    logits.output(0).set_names({"logits"})
    return openvino.Model([op.result(logits)], inputs)
